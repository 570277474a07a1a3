"""Python files over requests, for libraries that want a file.

obstore's own reader has no `readinto`, which h5py calls, and does not show each answer's tag and
size, by which a replaced object is noticed.
"""

import io
import os
from collections.abc import Callable, Iterator
from typing import Any


class ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[Any]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(target), len(self._rest))
        target[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


class SeekableObject(io.RawIOBase):
    """Each read is a call of `fetch(start, stop)`."""

    def __init__(self, fetch: Callable[[int, int], Any], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, target: Any) -> int:
        start, self._at = self._at, max(self._at, min(self._at + len(target), self._size))
        if self._at > start:
            memoryview(target)[: self._at - start] = self._fetch(start, self._at)
        return self._at - start
