"""LMDB: a database for each shard, with a record for each sample and field."""

import math
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from fmtbench.core import forks
from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.manifest import Manifest, Part
from fmtbench.core.schema import Fields
from fmtbench.formats.base import Format, LibraryReader, Writer, dense_column
from fmtbench.formats.btree import PAGE_HEADER, walk
from fmtbench.storage.base import Store

# The engine whose files every py-lmdb and liblmdb 0.9 can open.
ENGINE = 0


def _keys(name: str, rows: list[int] | range) -> list[bytes]:
    prefix = name.encode()
    return [b"%s/%09d" % (prefix, row) for row in rows]


class LmdbWriter(Writer):
    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self._name = f"{stem}.lmdb"
        self._environment = lmdb.open(
            str(folder / self._name), lock=False, sync=False, lib_version=ENGINE
        )

    def append(self, columns: Columns) -> None:
        while True:
            try:
                return self._commit(columns)
            except lmdb.MapFullError:
                self._environment.set_mapsize(4 * self._environment.info()["map_size"])

    def _commit(self, columns: Columns) -> None:
        with self._environment.begin(write=True) as transaction:
            transaction.cursor().putmulti(self.records(columns))

    def records(self, columns: Columns) -> Iterator[tuple[bytes, bytes]]:
        for name, column in columns.items():
            keys = _keys(name, range(self.count, self.count + len(column)))
            values = column if column.dtype == object else (row.tobytes() for row in column)
            yield from zip(keys, values, strict=True)

    def finish(self) -> None:
        self.close()
        self.place(f"{self._name}/data.mdb")
        self.written.parts.append(Part(self._name, self.count))

    def place(self, file: str) -> None:
        places = {name: np.empty((2, self.count), np.int64) for name in self.fields}
        for key, offset, length in walk(self.folder / file):
            name, row = key.decode().split("/")
            places[name][:, int(row)] = offset, length
        for name, (offsets, lengths) in places.items():
            self.written.place(name, file, offsets, lengths)

    def close(self) -> None:
        self._environment.close()


class _Environments:
    """A process may open a database only once, so its readers share one environment.

    A fork closes them, which waits for any read that was under way. So reads postpone forks.
    """

    def __init__(self) -> None:
        self._open: weakref.WeakValueDictionary[tuple[int, int], Any]
        self._open = weakref.WeakValueDictionary()
        self._lock = forks.Lock()
        forks.reset_in_forks(self)

    def reset_after_fork(self) -> None:
        for environment in list(self._open.values()):
            environment.close()
        self._open.clear()

    def get(self, file: Path, readahead: bool) -> Any:
        status = os.stat(file)
        identity = (status.st_dev, status.st_ino)
        with forks.postponed(), self._lock:
            environment = self._open.get(identity)
            if environment is None:
                environment = self._open[identity] = lmdb.open(
                    str(file), subdir=False, readonly=True, lock=False, readahead=readahead
                )
            return environment


environments = _Environments()


class LmdbReader(LibraryReader[Any]):
    variants = ({"readahead": True}, {"readahead": False})

    def __init__(self, store: Store, manifest: Manifest, readahead: bool = True) -> None:
        super().__init__(store, manifest)
        self._readahead = readahead

    def open(self, part: str) -> Any:
        return environments.get(self.path(part) / "data.mdb", self._readahead)

    def read_part(self, handle: Any, rows: Array) -> Columns:
        columns = {}
        with forks.postponed(), handle.begin(buffers=True) as transaction:
            for name, field in self.fields.items():
                values = [transaction.get(key) for key in _keys(name, rows.tolist())]
                columns[name] = (
                    dense_column(field, values) if field.dense else objects([*map(bytes, values)])
                )
        return columns


def _footprint(size: float) -> float:
    """A value of over half a page takes whole pages."""
    if size < mmap.PAGESIZE / 2:
        return size + 32
    return math.ceil((size + PAGE_HEADER) / mmap.PAGESIZE) * mmap.PAGESIZE


FORMAT = Format(LmdbWriter, LmdbReader, _footprint)
