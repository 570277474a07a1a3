"""Many files mapped side by side, so that one gather can take a batch from all of them."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence

import numpy as np

from fmtbench.core.columns import offsets_of
from fmtbench.storage import libc

# Keeps well inside the kernel's default of 65,530 mappings in a process.
MAX_FILES = 16_000
# Files that start on a huge-page boundary can be mapped with huge pages.
_ALIGNMENT = 2 << 20


class Mapping:
    """Reserves addresses for every file at once and maps each on first use, holding none open."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._mapped: set[int] = set()
        starts = offsets_of([-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes])
        total = int(starts[-1]) + _ALIGNMENT
        self._address = libc.mmap(None, total, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)
        self.starts = starts + -self._address % _ALIGNMENT
        memory = (ctypes.c_uint8 * total).from_address(self._address)
        # Every view refers to `memory`, so the files stay mapped for as long as one is in use.
        weakref.finalize(memory, libc.munmap, self._address, total).atexit = False
        self.bytes = np.frombuffer(memoryview(memory), np.uint8)
        self.bytes.flags.writeable = False

    def include(self, file: int, path: str) -> None:
        if file in self._mapped:
            return
        address, size = self._address + int(self.starts[file]), self._sizes[file]
        descriptor = os.open(path, os.O_RDONLY)
        try:
            libc.mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | libc.MAP_FIXED, descriptor)
        finally:
            os.close(descriptor)
        libc.madvise(address, size, mmap.MADV_RANDOM)
        self._mapped.add(file)
