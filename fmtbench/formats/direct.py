"""The direct reader: one for every format, since the index says where the bytes are."""

from pathlib import Path

import numpy as np

from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.index import is_inline, read_columns
from fmtbench.core.manifest import Manifest
from fmtbench.formats.base import Reader
from fmtbench.storage.files import Disk, RangedFiles


class DirectReader(Reader):
    holds_gil = False
    fast_decoding = True

    def __init__(self, folder: Path, manifest: Manifest, disk: Disk) -> None:
        self.disk = disk
        self._index = read_columns(folder, manifest, list(manifest.fields))
        self._ranged = {n: f for n, f in manifest.fields.items() if not is_inline(f)}
        paths = [str(folder / file.name) for file in manifest.files]
        self._files = RangedFiles(disk, paths, [file.size for file in manifest.files])

    def read(self, indices: Array) -> Columns:
        columns = {name: np.take(column, indices, 0) for name, column in self._index.items()}
        for name, field in self._ranged.items():
            if field.dense:
                rows = self._files.read_rows(columns[name], field.nbytes)
                columns[name] = rows.view(field.dtype).reshape(len(indices), *(field.shape or ()))
            else:
                columns[name] = objects(self._files.read_bytes(columns[name]))
        return columns

    def close(self) -> None:
        self._files.close()
