"""HDF5 files, with their datasets at any depth."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py

from fmtbench.core.columns import Array
from fmtbench.formats.arrays import ArrayScanner, chunk_ranges
from fmtbench.formats.hdf5.read import Reader
from fmtbench.formats.hdf5.tree import Tree
from fmtbench.sources.roles import role_of


class Scanner(ArrayScanner):
    reader = Reader

    def arrays(self, path: Path) -> Tree:
        return Tree(path)

    def attributes(self, arrays: Any, name: str) -> Mapping[str, Any]:
        found: Mapping[str, Any] = arrays.file[os.fsencode(name or "/")].attrs
        return found

    def unread(self, arrays: Any) -> list[str]:
        return list(arrays.strays)

    def repeated(self, arrays: Any) -> list[str]:
        """A second name is kept only if it tells what the first does not."""
        roles: dict[int, set[str | None]] = {}
        repeats = []
        for name, address in arrays.addresses.items():
            if role_of(name) in roles.get(address, ()):
                repeats.append(name)
            roles.setdefault(address, {None}).add(role_of(name))
        return repeats

    def offset_of(self, array: Any) -> int | None:
        if array.dtype.kind == "O" or array.id.get_type() != h5py.h5t.py_create(array.dtype):
            return None
        offset: int | None = array.id.get_offset() if array.id.get_storage_size() else None
        return offset

    def locate(self, path: Path, array: Any, numbers: Mapping[Path, int]) -> Array | None:
        if array.id.get_type() != h5py.h5t.py_create(array.dtype):
            return None
        if array.chunks is None:
            offset = self.offset_of(array)
            places = {} if offset is None else {0: (numbers[path], offset)}
            return chunk_ranges(array, len(array), places)
        filtered = array.id.get_create_plist().get_nfilters()
        # With a block of the user's in front, versions of HDF5 differ on where offsets start.
        if filtered or array.chunks[1:] != array.shape[1:] or array.file.userblock_size:
            return None
        chunks: list[Any] = []
        array.id.chunk_iter(chunks.append)
        rows = array.chunks[0]
        places = {
            each.chunk_offset[0] // rows: (numbers[path], each.byte_offset) for each in chunks
        }
        return chunk_ranges(array, rows, places)
