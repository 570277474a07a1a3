"""Reads shards with h5py."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from fmtbench.core.columns import Array, runs
from fmtbench.formats.arrays import ArrayReader
from fmtbench.formats.hdf5 import dataset_name


def open_file(source: Path | BinaryIO) -> Any:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, True)  # NFS often has no locks.
    access.set_sieve_buf_size(0)  # Or each small sample would cost a read of 64 kB.
    if not isinstance(source, Path):
        access.set_fileobj_driver(h5py.h5fd.fileobj_driver, source)
    return h5py.File(h5py.h5f.open(os.fsencode(str(source)), h5py.h5f.ACC_RDONLY, access), "r")


class Reader(ArrayReader):
    edges = ".offsets"

    def arrays(self, part: str) -> Callable[[str, str], Any]:
        file = open_file(self.seekable(part))
        return lambda name, suffix: file[dataset_name(name, self.fields) + suffix]

    @staticmethod
    def take(array: Any, rows: Array) -> Array:
        # Slices take h5py's fast path, and a list of rows does not.
        pieces = [array[int(rows[first]) : int(rows[last - 1]) + 1] for first, last in runs(rows)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
