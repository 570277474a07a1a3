"""The contract of a kind of storage."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import numpy as np

from fmtbench.core import forks
from fmtbench.core.buffers import gather
from fmtbench.core.columns import Array, offsets_of
from fmtbench.core.errors import StorageError
from fmtbench.core.index import IndexFile
from fmtbench.core.manifest import File, Manifest
from fmtbench.core.units import show_bytes
from fmtbench.core.urls import Place

T = TypeVar("T")
R = TypeVar("R")
# A file's number, an offset in it, and a length.
Span = tuple[int, int, int]

STREAM_BUFFER = 1 << 20


class Meter:
    """A count of the bytes that come over the network, which the kernel does not keep for us.

    It is of this process and its forks, which each add to a place of their own.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> Callable[[], int]:
        """Count afresh, apart from the process that this one was forked from. Returns `total`."""
        self._counts = np.frombuffer(mmap.mmap(-1, 8 * 4096), np.int64)
        self._lock = forks.Lock()
        return self.total

    def add(self, count: int) -> None:
        with self._lock:
            self._counts[os.getpid() % len(self._counts)] += count

    def total(self) -> int:
        return int(self._counts.sum())


class Store(ABC):
    """A folder on some storage. The names of files start from it."""

    place: Place
    # For code that can only use a path of the operating system. None where there is no such path.
    folder: Path | None = None
    # A read of this size comes near the storage's whole bandwidth.
    block_bytes = 1 << 20
    # How many large files are worth reading at once, if not one for each core.
    transfers: int | None = None
    # Counts the bytes read, where the kernel does not.
    meter: Meter | None = None
    # Goes up when a file of the open dataset turns out to have been touched since it was opened.
    changes = 0

    @property
    def local(self) -> bool:
        """Whether it is known to be this machine's own, and so quick and reliable."""
        return False

    @property
    def takes_hints(self) -> bool:
        """Whether telling the kernel what will be read starts those reads."""
        return False

    @property
    def warm(self) -> bool:
        """Whether its last reads came from the page cache."""
        return False

    @property
    def forkable(self) -> bool:
        """Whether a fork made just now could use it."""
        return True

    @abstractmethod
    def describe(self) -> str:
        """What kind of storage it is, for a report."""

    def name_of(self, name: str) -> str:
        """For messages."""
        return str(self.place / name)

    def datasets(self, search: bool = True) -> Sequence[Place]:
        """The converted datasets at it or, with `search`, under it. A bucket is taken for one."""
        return [self.place]

    @abstractmethod
    def manifest(self) -> Manifest: ...

    @abstractmethod
    def open_dataset(self) -> tuple[Manifest, IndexFile]:
        """Checks that every file is there, and from then on notices if the dataset is replaced."""

    def watch(self, files: Sequence[File]) -> None:  # noqa: B027
        """For a dataset with no manifest: notice from now on if one of these is replaced."""

    def locate(self, names: Sequence[str]) -> None:  # noqa: B027
        """These files tell what storage it is on, since a link may lead out of the folder."""

    def check_unreplaced(self, name: str | None = None) -> None:  # noqa: B027
        """Called as a file is opened: new pixels under the old index would pass for right."""

    def modified(self) -> object:
        """Differs once the open dataset has been written again, where that is cheap to see."""
        return None

    def was_rewritten(self) -> bool:
        """Whether a writer came by since `open_dataset` began, which explains any failure."""
        return False

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """For reading from start to end. A missing file may be a FileNotFoundError."""

    @abstractmethod
    def ranged(self, names: Sequence[str], sizes: Sequence[int]) -> "Ranged": ...

    @abstractmethod
    def seekable(self, name: str, size: int) -> Any:
        """For a library that takes either a Path or a file that can seek."""

    @abstractmethod
    def zarr_store(self) -> Any:
        """The same files, as the zarr library reads them."""

    @abstractmethod
    def each(self, action: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Do something that opens files, many at once where that is quicker."""

    def watching(self, since_last: bool = False) -> AbstractContextManager[None]:
        """Surrounds reads, so that `warm` can learn from them."""
        return nullcontext()

    def require_writable(self) -> None:  # noqa: B027
        """Refuses a kind of storage that can only be read."""

    def free_bytes(self) -> float:
        return math.inf

    def require_space(self, needed: float, purpose: str, advice: str, name: object = None) -> None:
        if needed > (free := self.free_bytes()):
            raise StorageError(
                f"{name or self.place} has {show_bytes(free)} of free space, and {purpose} needs "
                f"about {show_bytes(needed)}. Free some{advice}."
            )

    @abstractmethod
    def put_files(self, source: Path, names: Sequence[str]) -> None:
        """Copy these files from a local folder."""


class Ranged(ABC):
    """Reads ranges of a fixed set of files. Safe across threads, forks and pickling."""

    # Ranges this close are read as one. Tar headers and LMDB's padding share pages with samples.
    merge_gap = 8192

    def __init__(self, store: Store, names: Sequence[str], sizes: Sequence[int]) -> None:
        self._store, self._names, self._sizes = store, names, sizes

    def read_rows(self, ranges: Array, length: int) -> Array:
        """Ranges of one length, as the rows of a new uint8 array, which may be read-only."""
        with self._store.watching():
            if mapped := self._mapped(ranges):
                return gather(*mapped, length)
            buffer, starts = self._read(ranges)
            # A block with nothing between its samples has arrived as the rows already.
            if np.array_equal(starts, np.arange(0, len(buffer), length)):
                return buffer.reshape(-1, length)
            return gather(buffer, starts, length)

    def read_bytes(self, ranges: Array) -> list[bytes]:
        with self._store.watching():
            return [*map(bytes, self._views(ranges))]

    def read_views(self, ranges: Array) -> list[memoryview]:
        """With no copy, so they may be of a mapped file."""
        # Their pages are touched only later, so what matters is any read since the last call.
        with self._store.watching(since_last=True):
            return self._views(ranges)

    def mapped(self, ranges: Array) -> tuple[Array, Array] | None:
        """A buffer, and where each range starts in it, if they are in memory already."""
        with self._store.watching(since_last=True):
            return self._mapped(ranges)

    def _views(self, ranges: Array) -> list[memoryview]:
        buffer, starts = self._mapped(ranges) or self._read(ranges)
        spans = map(slice, starts.tolist(), (starts + ranges["length"]).tolist())
        return [*map(buffer.data.__getitem__, spans)]

    def _mapped(self, ranges: Array) -> tuple[Array, Array] | None:
        """As `_read`, if they are in memory already."""
        return None

    def _read(self, ranges: Array) -> tuple[Array, Array]:
        """A buffer, and where each range starts in it."""
        order = np.lexsort((ranges["offset"], ranges["file"]))
        files, offsets = ranges["file"][order].astype(np.int64), ranges["offset"][order]
        ends = offsets + ranges["length"][order]
        opens_span = np.ones(len(order), bool)
        opens_span[1:] = (files[1:] != files[:-1]) | (offsets[1:] - ends[:-1] > self.merge_gap)
        firsts, span_of = np.flatnonzero(opens_span), np.cumsum(opens_span) - 1
        lengths = np.maximum.reduceat(ends, firsts) - offsets[firsts]
        starts = np.empty(len(order), np.int64)
        starts[order] = (offsets_of(lengths)[:-1] - offsets[firsts])[span_of] + offsets
        spans = zip(files[firsts].tolist(), offsets[firsts].tolist(), lengths.tolist(), strict=True)
        return self._joined([*spans]), starts

    def reading_ahead(self) -> Self:
        return self

    @abstractmethod
    def _joined(self, spans: list[Span]) -> Array:
        """The bytes of ascending spans, end to end. Ask for all before waiting for any."""

    @abstractmethod
    def close(self) -> None: ...
