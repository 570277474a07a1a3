"""Empty, fill and inspect the page cache, without root."""

import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fmtbench.core.errors import UnsupportedError
from fmtbench.storage import libc


def files_under(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (os.path.join(parent, name) for name in names)


def evict(paths: Iterable[str]) -> None:
    """Drop these files from the cache. Pages that some process has mapped stay."""
    if not hasattr(os, "posix_fadvise"):
        raise UnsupportedError("this system cannot evict cached files; use --page-cache warm")
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if _cached_pages(file.fileno())[0]:
                # Dirty pages stay until they are written. Syncing every file would be slow.
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(paths: Iterable[str]) -> None:
    scratch = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(scratch):
                pass


def cached_share(paths: Iterable[str]) -> float | None:
    """The share of these files that is cached, or None where the kernel will not tell."""
    cached = total = 0
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            # mincore claims that every page is cached to those who neither own nor may write.
            owner = os.geteuid() in (0, os.fstat(file.fileno()).st_uid)
            if not owner and not os.access(path, os.W_OK):
                return None
            found, pages = _cached_pages(file.fileno())
        cached, total = cached + found, total + pages
    return cached / max(total, 1)


def _cached_pages(descriptor: int) -> tuple[int, int]:
    size = os.fstat(descriptor).st_size
    if size == 0:
        return 0, 0
    pages = -(-size // mmap.PAGESIZE)
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)
    try:
        flags = np.frombuffer(libc.mincore(address, size, pages), np.uint8)
    finally:
        libc.munmap(address, size)
    return int(np.count_nonzero(flags & 1)), pages
