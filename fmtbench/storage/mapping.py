"""Many files mapped side by side, so that one gather can take a batch from all of them."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence

import numpy as np

from fmtbench.core import libc
from fmtbench.core.buffers import anonymous_file
from fmtbench.core.columns import offsets_of

# Keeps well inside the kernel's default of 65,530 mappings in a process.
MAX_FILES = 16_000
# Files that start on a huge-page boundary can be mapped with huge pages.
_ALIGNMENT = 2 << 20
_IOV_MAX = 1024


class Mapping:
    """Reserves addresses for every file at once and maps each on first use, holding none open."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._tails: dict[int, memoryview] = {}
        self._sink = anonymous_file()
        weakref.finalize(self, os.close, self._sink)
        starts = offsets_of([-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes])
        total = int(starts[-1]) + _ALIGNMENT
        self._address = libc.mmap(None, total, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)
        self.starts = starts + -self._address % _ALIGNMENT
        memory = (ctypes.c_uint8 * total).from_address(self._address)
        # Every view refers to `memory`, so the files stay mapped for as long as one is in use.
        weakref.finalize(memory, libc.munmap, self._address, total).atexit = False
        # For reading only, though not marked so, because torch has no read-only tensors.
        self.bytes = np.frombuffer(memoryview(memory), np.uint8)

    def is_sound(self, files: set[int]) -> bool:
        """Whether these files are mapped and still have their last pages.

        Touching a page that truncation took away raises SIGBUS, but the kernel only reports an
        error when it is asked to copy from one. That is ten times as quick as a stat of each.
        """
        try:
            tails = [self._tails[file] for file in files]
            return all(
                os.pwritev(self._sink, part := tails[first : first + _IOV_MAX], 0) == len(part)
                for first in range(0, len(tails), _IOV_MAX)
            )
        except (KeyError, OSError):
            return False

    def include(self, file: int, path: str) -> None:
        if file in self._tails:
            return
        address, size = self._address + int(self.starts[file]), self._sizes[file]
        descriptor = os.open(path, os.O_RDONLY)
        try:
            libc.mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | libc.MAP_FIXED, descriptor)
        finally:
            os.close(descriptor)
        libc.madvise(address, size, mmap.MADV_RANDOM)
        end = int(self.starts[file]) + size
        self._tails[file] = self.bytes[end - 1 : end].data
