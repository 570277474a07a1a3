"""Unconverted files: one for each sample and field."""

from fmtbench.core.columns import Array, Columns, objects, take
from fmtbench.formats.base import Reader
from fmtbench.sources.table import Table
from fmtbench.storage.base import Store


class FolderLibraryReader(Reader):
    """One file after another, as a torch Dataset reads them."""

    contiguous = False

    def __init__(self, table: Table, store: Store) -> None:
        self.store = store
        self._table = table

    def read(self, indices: Array) -> Columns:
        columns = take(self._table.values, indices)
        for name, paths in self._table.paths.items():
            columns[name] = objects(self.read_files([paths[index] for index in indices.tolist()]))
        return columns

    def read_files(self, paths: list[str]) -> list[bytes]:
        return [self.store.read(path) for path in paths]


class FolderDirectReader(FolderLibraryReader):
    """Many files at once, unless they are cached."""

    fast_decoding = True

    def read_files(self, paths: list[str]) -> list[bytes]:
        with self.store.watching():
            return self.store.each(self.store.read, paths)
