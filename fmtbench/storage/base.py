"""The contract of a kind of storage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from fmtbench.core.errors import StorageError
from fmtbench.core.index import IndexFile
from fmtbench.core.manifest import Manifest
from fmtbench.core.units import show_bytes
from fmtbench.core.urls import Place
from fmtbench.storage.meter import Meter
from fmtbench.storage.ranges import Ranged

T = TypeVar("T")
R = TypeVar("R")

STREAM_BUFFER = 1 << 20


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

    @property
    def local(self) -> bool:
        """Whether it is known to be this machine's own, and so quick and reliable."""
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

    def check_unreplaced(self) -> None:  # noqa: B027
        """Called before a file is used: new pixels under the old index would pass for right."""

    def modified(self) -> object:
        """Differs once the open dataset has been written again, where that is cheap to see."""
        return None

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """For reading from start to end. A missing file may be a FileNotFoundError."""

    @abstractmethod
    def ranged(self, names: Sequence[str], sizes: Sequence[int]) -> Ranged: ...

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
