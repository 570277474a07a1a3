"""Unconverted files: one for each sample and field."""

from fmtbench.core.columns import Array, Columns, objects, take
from fmtbench.formats.base import Reader
from fmtbench.sources.table import Table
from fmtbench.storage.files import Disk


class FolderLibraryReader(Reader):
    """One file after another, as a torch Dataset reads them."""

    contiguous = False

    def __init__(self, table: Table, disk: Disk) -> None:
        self.disk = disk
        self._table = table

    def read(self, indices: Array) -> Columns:
        columns = take(self._table.values, indices)
        for name in self._table.paths:
            paths = [self._table.path(name, index) for index in indices.tolist()]
            columns[name] = objects(self.read_files(paths))
        return columns

    def read_files(self, paths: list[str]) -> list[bytes]:
        return [self.disk.read(path) for path in paths]


class FolderDirectReader(FolderLibraryReader):
    """Many files at once, unless they are cached."""

    fast_decoding = True

    def read_files(self, paths: list[str]) -> list[bytes]:
        with self.disk.watching():
            return self.disk.each(self.disk.read, paths)
