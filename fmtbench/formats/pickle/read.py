"""Reads whole batches with an unpickler that runs no code."""

from fmtbench.core.columns import Array, Columns, objects, take
from fmtbench.formats.base import StreamReader
from fmtbench.formats.pickle import unpickle


class Reader(StreamReader[Columns]):
    needs_paths = False

    def open(self, part: str) -> Columns:
        with self.store.open(part) as file:
            batch = unpickle.load(file)
        return {n: batch[n] if f.dense else objects(batch[n]) for n, f in self.fields.items()}

    def read_part(self, handle: Columns, rows: Array) -> Columns:
        return take(handle, rows)
