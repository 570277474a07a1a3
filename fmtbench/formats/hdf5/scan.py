"""HDF5 files, with their datasets at any depth."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py

from fmtbench.core.columns import Array
from fmtbench.formats.arrays import ArrayScanner, chunk_ranges
from fmtbench.formats.hdf5.read import Reader, open_file


class Scanner(ArrayScanner):
    reader = Reader

    def arrays(self, path: Path) -> dict[str, Any]:
        found: dict[str, Any] = {}
        open_file(path).visititems(found.__setitem__)
        arrays = {name: each for name, each in found.items() if isinstance(each, h5py.Dataset)}
        for name in (name for name, array in arrays.items() if array.external or array.is_virtual):
            raise ValueError(
                f"its {name} takes its bytes from another file, which could be any or none"
            )
        return arrays

    def locate(self, path: Path, array: Any, numbers: Mapping[Path, int]) -> Array | None:
        if array.id.get_type() != h5py.h5t.py_create(array.dtype):
            return None
        if array.chunks is None:
            offset = array.id.get_offset() if array.id.get_storage_size() else None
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
