"""Empty, fill and inspect the page cache, without root."""

import errno
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from fmtbench.core import libc
from fmtbench.core.columns import spread
from fmtbench.core.errors import UnsupportedError
from fmtbench.storage.mounts import mount_of

# Another client of a trial may evict a page between our reading it and looking for it.
_PROBES = 5
_SAMPLED_PAGES = 32


def files_under(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (os.path.join(parent, name) for name in names)


def evict(paths: Iterable[str]) -> float | None:
    """Drop these files from the cache, and return the `cached_share` that is left.

    Pages that some process has mapped stay.
    """
    if not hasattr(os, "posix_fadvise"):
        raise UnsupportedError("this system cannot evict cached files; use --page-cache warm")
    paths = [*paths]
    for path in _one_on_each_device(paths):
        # What a FUSE mount does not put in the page cache, it asks its server for.
        mount = mount_of(path)
        if mount.own_cache or not (mount.local or mount.fuse or stays_cached(path)):
            raise UnsupportedError(
                f"{mount.filesystem} caches outside the page cache, so a trial on it cannot be "
                "shown to be cold; use --page-cache warm"
            )
    return _share(paths, _evict)


def cached_share(paths: Iterable[str], roughly: bool = False) -> float | None:
    """The share of these files that is cached, or None where the kernel will not tell.

    `roughly` asks about a few pages of each. To ask about all takes 15 ms for each gigabyte.
    """
    paths = [*paths]
    share = _share(paths, partial(_cached_pages, roughly=True) if roughly else _cached_pages)
    mounts = ((path, mount_of(path)) for path in _one_on_each_device(paths))
    known = all(m.local or (not m.own_cache and stays_cached(path)) for path, m in mounts)
    return share if known else None


def stays_cached(path: Path | str) -> bool:
    """Whether a page that was read is still in the page cache when its file is opened again.

    It is not on a FUSE mount that lacks `keep_cache` or has `direct_io`, or under another cache.
    """
    for _ in range(_PROBES):
        with open(path, "rb", buffering=0) as file:
            file.read(1)
        with open(path, "rb", buffering=0) as file:
            if _cached_pages(file.fileno())[0]:
                return True
    return False


def is_bypassed(path: str) -> bool:
    """Whether reads of this file never use the page cache. FUSE then refuses a shared mapping."""
    try:
        with open(path, "rb", buffering=0) as file:
            libc.munmap(libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno()), 1)
    except OSError as error:
        return error.errno == errno.ENODEV
    return False


def _one_on_each_device(paths: Iterable[str]) -> Iterable[str]:
    statuses = ((path, os.stat(path)) for path in paths)
    return {status.st_dev: path for path, status in statuses if status.st_size}.values()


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


def _cached_pages(descriptor: int, roughly: bool = False) -> tuple[int, int]:
    size = os.fstat(descriptor).st_size
    if size == 0:
        return 0, 0
    pages = -(-size // mmap.PAGESIZE)
    try:
        # Private, since FUSE's `direct_io` refuses a shared mapping.
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return 0, pages  # What cannot be mapped at all is not in the page cache.
    firsts = spread(pages, _SAMPLED_PAGES).tolist() if roughly else [0]
    try:
        found = [
            libc.mincore(address + at * mmap.PAGESIZE, 1 if roughly else pages) for at in firsts
        ]
    finally:
        libc.munmap(address, size)
    flags = np.frombuffer(b"".join(found), np.uint8)
    return int(np.count_nonzero(flags & 1)) * pages // len(flags), pages
