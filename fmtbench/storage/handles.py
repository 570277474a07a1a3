"""Open files, kept for the next read but never beyond a limit, a fork or a pickling."""

import io
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from fmtbench.core import forks

T = TypeVar("T")

# Well under the usual limit of 1,024 descriptors, even with a few datasets open.
LIMIT = 128


class KeptFile(io.FileIO):
    """Closes with no warning when its last reference goes."""

    def __del__(self) -> None:
        self.close()


class Handles(Generic[T]):
    """A handle closes when its last reference goes, so eviction never closes one in use."""

    def __init__(self, limit: int = LIMIT) -> None:
        self._limit = limit
        self.clear()
        forks.reset_in_forks(self)

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._open: OrderedDict[Hashable, T] = OrderedDict()

    reset_after_fork = clear

    def get(self, key: Hashable, opener: Callable[[], T]) -> T:
        with self._lock:
            if key in self._open:
                self._open.move_to_end(key)
                return self._open[key]
        # Outside the lock: on a file server, opening takes round trips.
        handle = opener()
        with self._lock:
            handle = self._open.setdefault(key, handle)
            if len(self._open) > self._limit:
                self._open.popitem(last=False)
        return handle

    def __contains__(self, key: Hashable) -> bool:
        return key in self._open

    def __reduce__(self) -> tuple[Any, ...]:
        return Handles, (self._limit,)
