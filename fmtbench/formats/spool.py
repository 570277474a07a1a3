"""A waiting place for writers that must know an array's length before they can lay it out."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fmtbench.core.columns import Array, Columns
from fmtbench.core.schema import Field, Fields
from fmtbench.formats.base import Writer

SLAB_BYTES = 16 << 20


class Spool:
    """The values of one field, end to end in a file that has no name."""

    def __init__(self, folder: Path, field: Field) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.dtype = np.dtype(field.dtype if field.dense else np.uint8)
        # A row is a sample of a dense field, and a byte of any other.
        self.row_shape = (field.shape or ()) if field.dense else ()
        self.row_bytes = field.nbytes if field.dense else 1
        self._lengths: list[Array] = []

    def append(self, column: Array) -> None:
        if column.dtype == object:
            self.file.writelines(column)
            self._lengths.append(np.fromiter(map(len, column), np.int64))
        else:
            self.file.write(np.ascontiguousarray(column).data)
            self._lengths.append(np.ones(len(column), np.int64))

    @property
    def lengths(self) -> Array:
        """Of each sample, in rows."""
        return np.concatenate(self._lengths)

    def read(self, start: int, stop: int) -> Array:
        rows = np.empty((stop - start, *self.row_shape), self.dtype)
        self.file.seek(start * self.row_bytes)
        self.file.readinto(rows.data)
        return rows

    def slabs(self) -> Iterator[tuple[slice, Array]]:
        total, step = int(self.lengths.sum()), max(1, SLAB_BYTES // self.row_bytes)
        for start in range(0, total, step):
            stop = min(start + step, total)
            yield slice(start, stop), self.read(start, stop)


class SpooledWriter(Writer):
    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self.spools = {name: Spool(folder, field) for name, field in fields.items()}

    def append(self, columns: Columns) -> None:
        for name, spool in self.spools.items():
            spool.append(columns[name])

    def close(self) -> None:
        for spool in self.spools.values():
            spool.file.close()
