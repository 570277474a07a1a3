"""Empty, fill and inspect the page cache, without root."""

import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from fmtbench.core import libc
from fmtbench.core.errors import UnsupportedError


def files_under(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (os.path.join(parent, name) for name in names)


def evict(paths: Iterable[str]) -> float | None:
    """Drop these files from the cache, and return the `cached_share` that is left.

    Pages that some process has mapped stay.
    """
    if not hasattr(os, "posix_fadvise"):
        raise UnsupportedError("this system cannot evict cached files; use --page-cache warm")
    return _share(paths, _evict)


def cached_share(paths: Iterable[str]) -> float | None:
    """The share of these files that is cached, or None where the kernel will not tell."""
    return _share(paths, _cached_pages)


def load(paths: Iterable[str]) -> None:
    scratch = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(scratch):
                pass


def _share(paths: Iterable[str], count: Callable[[int], tuple[int, int]]) -> float | None:
    cached, total, known = 0, 0, True
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            # mincore claims that every page is cached to those who neither own nor may write.
            owner = os.geteuid() in (0, os.fstat(file.fileno()).st_uid)
            known = known and (owner or os.access(path, os.W_OK))
            found, pages = count(file.fileno())
        cached, total = cached + found, total + pages
    return cached / max(total, 1) if known else None


def _evict(descriptor: int) -> tuple[int, int]:
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    cached, pages = _cached_pages(descriptor)
    if not cached:
        return cached, pages
    # Dirty pages stay until they are written. Syncing every file regardless would be slow.
    with suppress(OSError):
        os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    return _cached_pages(descriptor)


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
