"""Memory for batches, which is lent and used again.

The kernel takes longer to supply new pages than the loader takes to fill them. So a large array
comes from a pool of slots. A slot returns when the last array or tensor that views it is gone,
and never sooner.
"""

import ctypes
import itertools
import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fmtbench.core import forks, libc
from fmtbench.core.errors import StorageError, cause
from fmtbench.core.units import show_bytes

# malloc recycles anything smaller by itself.
LEAST_BYTES = 64 << 10
# A caller who holds more than this many arrays of a pool gets ordinary memory for the rest.
MOST_SLOTS = 64
# A free slot that this many requests have passed over is given up.
_IDLE_REQUESTS = 256
# From this size on a private slot asks for huge pages, as numpy's arrays do.
_HUGE_BYTES = 4 << 20
# What another process is doing with a shared slot. That process writes it in the slot's last byte.
RETURNED, BORROWED, RETIRED = range(3)

_numbers = itertools.count()
_local = threading.local()


def anonymous_file() -> int:
    """Shared memory with no name. None can be left behind, and the size of /dev/shm is no limit."""
    if (descriptor := libc.memfd_create("fmtbench")) is not None:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Slot:
    """Whole pages: private ones, or those of a file that other processes can map."""

    def __init__(self, size: int, descriptor: int | None = None) -> None:
        self.size, self.descriptor, self.number = size, descriptor, next(_numbers)
        # Called in reverse when the slot goes. It must hold nothing that refers to the slot.
        self.cleanups = ExitStack()
        # Not malloc's, since CUDA may keep locked pages out of a fork, which would reuse that heap.
        # Nor Python's mmap, which would keep a descriptor open for each.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANON if descriptor is None else mmap.MAP_SHARED
        protection, file = (
            mmap.PROT_READ | mmap.PROT_WRITE,
            -1 if descriptor is None else descriptor,
        )
        self.address = address = libc.mmap(None, size, protection, flags, file)
        self.cleanups.callback(libc.munmap, address, size)
        if descriptor is None and size >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
            libc.madvise(address, size, mmap.MADV_HUGEPAGE)
        weakref.finalize(self, self.cleanups.close).atexit = False
        self.state = ctypes.c_uint8.from_address(self.address + size - 1)
        self.lease: Callable[[], Lease | None] = lambda: None
        self.last_request = 0
        _slots[self.number] = self

    @classmethod
    def new(cls, nbytes: int, shared: bool) -> "Slot":
        # Sizes go in steps of an eighth, so that batches that differ a little share slots.
        step = max(mmap.PAGESIZE, 1 << max(0, nbytes.bit_length() - 4))
        size = (nbytes // step + 1) * step
        if not shared:
            slot = cls(size)
        else:
            descriptor = _sized_file(size)
            slot = cls(size, descriptor)
            slot.cleanups.callback(os.close, descriptor)
            _shareable[slot.number] = slot
        slot.state.value = RETURNED
        return slot

    def lend(self, nbytes: int) -> NDArray[np.uint8]:
        lease = Lease(self, nbytes)
        self.lease = weakref.ref(lease)
        return np.asarray(lease)


# Every slot of this process, and the shared ones that it made itself.
_slots: "weakref.WeakValueDictionary[int, Slot]" = weakref.WeakValueDictionary()
_shareable: "weakref.WeakValueDictionary[int, Slot]" = weakref.WeakValueDictionary()


def _sized_file(size: int) -> int:
    try:
        descriptor = anonymous_file()
        os.ftruncate(descriptor, size)
    except OSError as error:
        raise StorageError(
            f"Cannot get {show_bytes(size)} of shared memory: {cause(error)}. Raise the limit "
            "with ulimit, or pass executor='thread'."
        ) from error
    return descriptor


def slot_at(address: int, shareable: bool = False) -> Slot | None:
    """The slot that holds this address, of any pool."""
    for reference in (_shareable if shareable else _slots).valuerefs():
        if (slot := reference()) and 0 <= address - slot.address < slot.size:
            return slot
    return None


class Lease:
    """The base of every array that views a slot, so it lives exactly as long as they do."""

    def __init__(self, slot: Slot, nbytes: int) -> None:
        self.slot = slot
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (slot.address, False),
        }


class Pool:
    """Safe across threads. A fork or a pickled copy starts empty."""

    def __init__(self, shared: bool = False) -> None:
        self.shared = shared
        self.reset_after_fork()
        forks.reset_in_forks(self)

    def reset_after_fork(self) -> None:
        self._lock, self._requests = threading.Lock(), 0
        self._slots: list[Slot] = []

    def clear(self) -> None:
        """Slots that are lent stay valid, and are freed in place of being returned."""
        self._slots = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self.shared,)

    def lend(self, nbytes: int, insist: bool = False) -> NDArray[np.uint8]:
        """With `insist` it is a slot, however small it is and however many are lent."""
        if nbytes < LEAST_BYTES and not insist:
            return np.empty(nbytes, np.uint8)
        with self._lock:
            self._requests += 1
            slot = self._free_slot(nbytes)
            if slot is None:
                if len(self._slots) >= MOST_SLOTS and not insist:
                    return np.empty(nbytes, np.uint8)
                self._slots.append(slot := Slot.new(nbytes, self.shared))
            slot.last_request = self._requests
            return slot.lend(nbytes)

    def _free_slot(self, nbytes: int) -> Slot | None:
        """The one that was used last, which the processor may still have in its cache."""
        best = None
        for slot in list(self._slots):
            if slot.state.value == BORROWED or slot.lease() is not None:
                continue
            if slot.state.value == RETIRED or self._requests - slot.last_request > _IDLE_REQUESTS:
                self._slots = [each for each in self._slots if each is not slot]
            elif nbytes < slot.size <= 4 * max(nbytes, mmap.PAGESIZE) and (
                best is None or slot.last_request > best.last_request
            ):
                best = slot
        return best


@contextmanager
def lent_by(pool: Pool | None) -> Iterator[None]:
    """Within this block, and in this thread, `empty` draws on the pool."""
    before, _local.pool = getattr(_local, "pool", None), pool
    try:
        yield
    finally:
        _local.pool = before


def empty(shape: tuple[int, ...], dtype: DTypeLike, otherwise: Pool | None = None) -> NDArray[Any]:
    """As `np.empty`, from this thread's pool, or else from `otherwise`."""
    pool, dtype = getattr(_local, "pool", None) or otherwise, np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if pool is None or nbytes < LEAST_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pool.lend(nbytes))


def gather(buffer: NDArray[Any], starts: NDArray[Any], length: int) -> NDArray[Any]:
    """Rows from anywhere in a buffer, copied into one array."""
    windows = np.ndarray((len(buffer) - length + 1, length), np.uint8, buffer, 0, (1, 1))
    if len(starts) * length < LEAST_BYTES or not buffer.flags.writeable:
        small: NDArray[Any] = windows[starts]
        return small
    import torch

    # numpy cannot gather from such windows into given memory. In the main thread torch also
    # spreads the copy over the cores, since one cannot fill the memory bus.
    rows = empty((len(starts), length), np.uint8)
    in_main = threading.current_thread() is threading.main_thread()
    with forks.openmp_guard() if in_main else forks.single_threaded():
        source, chosen = torch.from_numpy(windows), torch.from_numpy(starts)
        torch.index_select(source, 0, chosen, out=torch.from_numpy(rows))
    return rows
