"""HDF5: a file for each shard, with a contiguous dataset for each field."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from fmtbench.core.columns import Array, Columns, objects, offsets_of, runs
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import Part
from fmtbench.core.schema import Fields
from fmtbench.formats.base import Format, LibraryReader
from fmtbench.formats.spool import SpooledWriter


def _dataset_name(name: str, fields: Fields) -> str:
    # Caffe and most torch code look for `data` and `label`.
    return "data" if name == "image" and "data" not in fields else name


class Hdf5Writer(SpooledWriter):
    def finish(self) -> None:
        file_name = f"{self.stem}.h5"
        # Through a Python file, a full disk is an OSError. HDF5's own driver may crash on one.
        with open(self.folder / file_name, "w+b") as stream, h5py.File(stream, "w") as file:
            for name, spool in self.spools.items():
                stored, offsets = _dataset_name(name, self.fields), offsets_of(spool.lengths)
                dataset = file.create_dataset(stored, (offsets[-1], *spool.row_shape), spool.dtype)
                for rows, slab in spool.slabs():
                    dataset[rows] = slab
                if not self.fields[name].dense:
                    file[f"{stored}.offsets"] = offsets
                starts = dataset.id.get_offset() + offsets[:-1] * spool.row_bytes
                self.written.place(name, file_name, starts, spool.lengths * spool.row_bytes)
        self.written.parts.append(Part(file_name, self.count))


def open_file(source: Path | BinaryIO) -> Any:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, True)  # NFS often has no locks.
    access.set_sieve_buf_size(0)  # Or each small sample would cost a read of 64 kB.
    if not isinstance(source, Path):
        access.set_fileobj_driver(h5py.h5fd.fileobj_driver, source)
    return h5py.File(h5py.h5f.open(os.fsencode(str(source)), h5py.h5f.ACC_RDONLY, access), "r")


class Hdf5Reader(LibraryReader[dict[str, Any]]):
    needs_paths = False

    def open(self, part: str) -> dict[str, Any]:
        size = next(file.size for file in self.manifest.files if file.name == part)
        file = open_file(self.store.seekable(part, size))
        arrays = {}
        for name, field in self.fields.items():
            stored = _dataset_name(name, self.fields)
            arrays[name] = file[stored][:] if is_inline(field) else file[stored]
            if not field.dense:
                arrays[f"{name}.offsets"] = file[f"{stored}.offsets"][:]
        return arrays

    def read_part(self, handle: dict[str, Any], rows: Array) -> Columns:
        # Slices take h5py's fast path, and a list of rows does not.
        spans = [(int(rows[first]), int(rows[last - 1]) + 1) for first, last in runs(rows)]
        columns = {}
        for name, field in self.fields.items():
            array = handle[name]
            if is_inline(field):
                columns[name] = array[rows]
            elif field.dense:
                pieces = [array[start:stop] for start, stop in spans]
                columns[name] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            else:
                values = []
                for start, stop in spans:
                    edges = handle[f"{name}.offsets"][start : stop + 1]
                    flat = array[int(edges[0]) : int(edges[-1])]
                    values += [v.tobytes() for v in np.split(flat, edges[1:-1] - edges[0])]
                columns[name] = objects(values)
        return columns


FORMAT = Format(Hdf5Writer, Hdf5Reader)
