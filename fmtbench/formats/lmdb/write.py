"""Writes a shard with py-lmdb, and finds its values by walking the tree."""

import math
import mmap
from collections.abc import Iterator
from pathlib import Path

import lmdb
import numpy as np

from fmtbench.core.columns import Columns
from fmtbench.core.manifest import Part
from fmtbench.core.schema import Fields
from fmtbench.formats import base
from fmtbench.formats.lmdb import DATA, keys_of
from fmtbench.formats.lmdb.btree import PAGE_HEADER, walk

# The engine whose files every py-lmdb and liblmdb 0.9 can open.
ENGINE = 0


class Writer(base.Writer):
    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self._name = f"{stem}.lmdb"
        self._environment = lmdb.open(
            str(folder / self._name), lock=False, sync=False, lib_version=ENGINE
        )

    @staticmethod
    def footprint(size: float) -> float:
        """A value of over half a page takes whole pages."""
        if size < mmap.PAGESIZE / 2:
            return size + 32
        return math.ceil((size + PAGE_HEADER) / mmap.PAGESIZE) * mmap.PAGESIZE

    def append(self, columns: Columns) -> None:
        while True:
            try:
                with self._environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(self.records(columns))
                return
            except lmdb.MapFullError:
                self._environment.set_mapsize(4 * self._environment.info()["map_size"])

    def records(self, columns: Columns) -> Iterator[tuple[bytes, bytes]]:
        for name, column in columns.items():
            keys = keys_of(name, range(self.count, self.count + len(column)))
            values = column if column.dtype == object else (row.tobytes() for row in column)
            yield from zip(keys, values, strict=True)

    def finish(self) -> None:
        self.close()
        self.locate(f"{self._name}/{DATA}")
        self.parts.append(Part(self._name, self.count))

    def locate(self, file: str) -> None:
        places = {name: np.empty((2, self.count), np.int64) for name in self.fields}
        for key, offset, length in walk(self.folder / file):
            name, row = key.decode().split("/")
            places[name][:, int(row)] = offset, length
        for name, (offsets, lengths) in places.items():
            self.place(name, file, offsets, lengths)

    def close(self) -> None:
        self._environment.close()
