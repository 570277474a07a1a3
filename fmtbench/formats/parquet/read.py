"""Reads shards with pyarrow, a group of rows at a time."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fmtbench.core.columns import Array, Columns, merge, objects, offsets_of, split_by_part, take
from fmtbench.core.schema import Field, Fields
from fmtbench.formats.base import StreamReader, column_of
from fmtbench.formats.parquet.columns import header_bytes, is_image, is_numbers
from fmtbench.storage.handles import Handles

MOST_GROUP_BYTES = 2 << 30


class RowGroups:
    """Gives any rows of a file, and keeps the last few groups that it has decoded."""

    def __init__(
        self,
        source: Any,
        decode: Callable[[pa.Table], Columns],
        columns: Sequence[str] | None = None,
        kept_bytes: int = 0,
    ) -> None:
        self.file, self._decode, self._columns = parquet.ParquetFile(source), decode, columns
        groups = [*map(self.file.metadata.row_group, range(self.file.num_row_groups))]
        largest = max((group.total_byte_size for group in groups), default=0)
        if largest > MOST_GROUP_BYTES:
            raise ValueError(f"a group of rows claims {largest:,} bytes, and the limit is 2 GiB")
        self._starts = offsets_of([group.num_rows for group in groups])
        self._kept: Handles[Columns] = Handles(max(1, kept_bytes // max(1, largest)))
        self._lock = threading.Lock()

    def group(self, number: int) -> Columns:
        with self._lock:
            # The loader's workers are the threads.
            table = self.file.read_row_group(number, self._columns, use_threads=False)
        return self._decode(table)

    def __call__(self, rows: Array) -> Columns:
        pieces = (
            (to, take(self._kept.get(number, partial(self.group, number)), own))
            for number, to, own in split_by_part(self._starts, rows)
        )
        return merge(len(rows), pieces)


def _stored(field: Field, array: pa.Array) -> Array:
    if not is_numbers(field):
        files = array.field("bytes") if is_image(field) else array.cast(pa.binary())
        skipped = header_bytes(field)
        return column_of(field, [memoryview(file)[skipped:] for file in files.to_pylist()])
    flat, edges = array, np.arange(len(array) + 1)
    while pa.types.is_list(flat.type):
        flat, edges = flat.values, flat.offsets.to_numpy()[edges]
    numbers: Array = flat.to_numpy(zero_copy_only=False)
    if field.dense:
        return numbers.reshape(len(array), *(field.shape or ()))
    return objects([each.tobytes() for each in np.split(numbers, edges[1:-1])])


def _columns(fields: Fields, table: pa.Table) -> Columns:
    return {name: _stored(field, table[name].combine_chunks()) for name, field in fields.items()}


class Reader(StreamReader[RowGroups]):
    needs_paths = False

    def open(self, part: str) -> RowGroups:
        return RowGroups(self.seekable(part), partial(_columns, self.fields))

    def read_part(self, handle: RowGroups, rows: Array) -> Columns:
        return handle(rows)
