"""The system calls that Python does not offer."""

import ctypes
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p
from mmap import PAGESIZE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_void_p
_libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
_libc.munmap.argtypes = [c_void_p, c_size_t]
_libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
_libc.mincore.argtypes = [c_void_p, c_size_t, c_void_p]
munmap, madvise = _libc.munmap, _libc.madvise

MAP_FIXED, _MFD_CLOEXEC = 0x10, 1
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _failure() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mmap(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == c_void_p(-1).value:
        raise _failure()
    return mapped


def mincore(address: int, pages: int) -> bytes:
    vector = ctypes.create_string_buffer(pages)
    if _libc.mincore(address, pages * PAGESIZE, vector):
        raise _failure()
    return vector.raw


def memfd_create(name: str) -> int | None:
    """None where the system has no such call. Some builds of Python lack it, though libc has it."""
    if not hasattr(_libc, "memfd_create"):
        return None
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise _failure()
    return descriptor


def exchange(first: os.PathLike[str], second: os.PathLike[str]) -> bool:
    """Swap two paths in one step. False where the system or the filesystem cannot."""
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return hasattr(_libc, "renameat2") and _libc.renameat2(*paths, _RENAME_EXCHANGE) == 0
