"""A count of the bytes that come over the network, which the kernel does not keep for us."""

import mmap
import os
import threading
from collections.abc import Callable

import numpy as np

from fmtbench.storage.handles import Handles


class Meter:
    """Bytes received by this process and its forks, which each add to a place of their own."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> Callable[[], int]:
        """Count afresh, apart from the process that this one was forked from. Returns `total`."""
        self._counts = np.frombuffer(mmap.mmap(-1, 8 * 4096), np.int64)
        self._locks: Handles[threading.Lock] = Handles()
        return self.total

    def add(self, count: int) -> None:
        with self._locks.get(None, threading.Lock):
            self._counts[os.getpid() % len(self._counts)] += count

    def total(self) -> int:
        return int(self._counts.sum())


received = Meter()
