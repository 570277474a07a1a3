"""A folder of an object store, read as a disk is."""

import io
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import DatasetError, Error, StorageError
from fmtbench.core.manifest import damaged
from fmtbench.core.urls import Url
from fmtbench.storage import engine
from fmtbench.storage.files import STREAM_BUFFER, Disk
from fmtbench.storage.handles import Handles
from fmtbench.storage.ranges import Ranged, Span

T = TypeVar("T")
R = TypeVar("R")

# Requests under way in one process. At 20 ms each, these make 3,200 a second.
REQUESTS = 64
# A longer range is split, since a store gives each connection only so much.
REQUEST_BYTES = 32 << 20
# obstore retries a request by itself, but not every answer that breaks off.
_ATTEMPTS = 3


class Meter:
    """Bytes received by this process and its forks, which each add to a place of their own."""

    def __init__(self) -> None:
        self.detach()

    def detach(self) -> None:
        """Count afresh, apart from the process that this one was forked from."""
        self._counts = np.frombuffer(mmap.mmap(-1, 8 * 4096), np.int64)
        self._locks: Handles[threading.Lock] = Handles()

    def add(self, count: int) -> None:
        with self._locks.get(None, threading.Lock):
            self._counts[os.getpid() % len(self._counts)] += count

    def total(self) -> int:
        return int(self._counts.sum())


received = Meter()


class NoSuchObjectError(StorageError):
    pass


class Bucket(Disk):
    """Paths are relative to its URL."""

    # Stores keep objects in parts of 5 to 8 MB, and some read a whole one for each end of a range.
    block_bytes = 24 << 20

    def __init__(self, url: Url) -> None:
        engine.require_obstore(f"Using {url}")
        self.url, self.local, self._witness = url, False, None
        self._stores: Handles[Any] = Handles()
        self._pools: Handles[ThreadPoolExecutor] = Handles()
        # The tag that each object must still have, from a listing or from its first read.
        self.tags: dict[str, str | None] = {}

    @property
    def forkable(self) -> bool:
        return engine.is_unused()

    @property
    def store(self) -> Any:
        return self._stores.get(None, lambda: engine.store_at(self.url))

    def name_of(self, path: Path | str) -> str:
        return self.url / str(path)

    def check_unreplaced(self) -> None:
        """Each answer is checked, by its tag."""

    @contextmanager
    def watching(self, since_last: bool = False) -> Iterator[None]:
        yield

    @contextmanager
    def failing(self, name: Path | str, doing: str = "read") -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            kind = NoSuchObjectError if isinstance(error, FileNotFoundError) else StorageError
            raise kind(
                f"Cannot {doing} {self.name_of(name)}: {engine.reason_of(error)}. "
                "Check the URL, the endpoint and the credentials."
            ) from None

    def each(self, action: Callable[[T], R], items: Sequence[T]) -> list[R]:
        if len(items) <= 1:
            return [action(item) for item in items]
        pool = self._pools.get(None, lambda: ThreadPoolExecutor(REQUESTS, "fmtbench-bucket"))
        return list(pool.map(action, items))

    def close(self) -> None:
        self._pools.clear()

    def _get(self, name: str, span: tuple[int, int] | None = None) -> Any:
        answer = self.store.get(name, options={"range": span} if span else None)
        tag = _tag(answer.meta)
        if tag and tag != (self.tags.setdefault(name, tag) or tag):
            raise DatasetError(
                f"{self.name_of(name)} was replaced while it was open. Open it again."
            )
        return answer

    def fetch(self, name: str, span: tuple[int, int] | None = None, size: int | None = None) -> Any:
        """A buffer of the object or a span of it. `size` is what the whole must have."""
        with self.failing(name):
            for _ in range(_ATTEMPTS):
                answer = self._get(name, span)
                if size not in (None, found := answer.meta["size"]):
                    raise damaged(self.name_of(name), f"it has {found:,} bytes, not {size:,}")
                with suppress(Exception):
                    if len(data := answer.bytes()) == (span[1] - span[0] if span else found):
                        received.add(len(data))
                        return data
            raise EOFError("short body")

    def read(self, path: str) -> bytes:
        name = path.removeprefix("./")
        data = bytes(self.fetch(name))
        self.tags.pop(name, None)  # There may be millions of these, each read whole.
        return data

    def open(self, path: Path) -> BinaryIO:
        def chunks() -> Iterator[Any]:
            with self.failing(path):
                for chunk in self._get(str(path)).stream(STREAM_BUFFER):
                    received.add(len(chunk))
                    yield chunk

        return io.BufferedReader(_Stream(chunks()), STREAM_BUFFER)

    def ranged(self, paths: Sequence[str], sizes: Sequence[int]) -> Ranged:
        return _RangedObjects(self, paths, sizes)

    def listing(self) -> dict[str, tuple[int, str | None]]:
        """The size and the tag of every object. obstore asks for them a page at a time."""

        def attempt() -> dict[str, tuple[int, str | None]]:
            with self.failing("", "list"):
                found = (each for page in self.store.list() for each in page)
                return {each["path"]: (each["size"], _tag(each)) for each in found}

        for _ in range(_ATTEMPTS - 1):
            with suppress(StorageError):
                return attempt()
        return attempt()

    def put(self, name: str, content: Path | bytes) -> None:
        with self.failing(name, "write"):
            self.store.put(name, content)

    def put_files(self, folder: Path, names: Sequence[str]) -> None:
        self.each(lambda name: self.put(name, folder / name), names)

    def delete(self, names: Sequence[str]) -> None:
        with self.failing("", "delete from"):
            self.store.delete(list(names))


def _tag(metadata: Any) -> str | None:
    return (metadata["e_tag"] or "").strip('"') or None


class _Stream(io.RawIOBase):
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
    """A request for each read, for a library that wants a file."""

    def __init__(self, bucket: Bucket, name: str, size: int) -> None:
        self._bucket, self._name, self._size, self._at = bucket, name, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, target: Any) -> int:
        start, self._at = self._at, max(self._at, min(self._at + len(target), self._size))
        if self._at > start:
            data = self._bucket.fetch(self._name, (start, self._at), self._size)
            memoryview(target)[: self._at - start] = data
        return self._at - start


class _RangedObjects(Ranged):
    # A request takes about as long as this many bytes do, even from a store nearby.
    merge_gap = 64 << 10
    disk: Bucket

    def __init__(self, bucket: Bucket, names: Sequence[str], sizes: Sequence[int]) -> None:
        self.disk, self._names, self._sizes = bucket, names, sizes

    def _joined(self, spans: list[Span]) -> Array:
        requests = [
            (file, offset + done, min(REQUEST_BYTES, length - done))
            for file, offset, length in spans
            for done in range(0, length, REQUEST_BYTES)
        ]
        pieces = self.disk.each(self._fetch, requests)
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])

    def _fetch(self, span: Span) -> Array:
        file, offset, length = span
        data = self.disk.fetch(self._names[file], (offset, offset + length), self._sizes[file])
        return np.frombuffer(data, np.uint8)

    def close(self) -> None:
        self.disk.close()
