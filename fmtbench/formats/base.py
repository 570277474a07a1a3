"""The contract of a format.

A format stores two kinds of column: dense numbers (`Field.dense`) and byte strings. It knows
nothing of images. Readers must be safe to share between threads, to fork and to pickle, which
they are if they keep what they open in `Handles`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from fmtbench.core.columns import Array, Columns, merge, offsets_of, split_by_part
from fmtbench.core.errors import DatasetError, Error, UnsupportedError, cause
from fmtbench.core.index import RANGE
from fmtbench.core.manifest import Manifest, Part
from fmtbench.core.schema import Field, Fields
from fmtbench.formats.arrangement import Arrangement
from fmtbench.storage.base import Store
from fmtbench.storage.handles import LIMIT, Handles

Handle = TypeVar("Handle")

# How many parts a loader streams side by side. It shapes the order, so workers cannot change it.
STREAMS = 8


@dataclass
class Written:
    """What a writer made of one shard, and where in it each value lies."""

    parts: list[Part] = field(default_factory=list)
    # Files that the library needs beside the parts.
    companions: list[str] = field(default_factory=list)
    # For each field, runs of consecutive samples: (file name, offsets, lengths). None at all if
    # values do not lie in the files as they are, and only the library can read them.
    places: dict[str, list[tuple[str, Array, Array]]] = field(default_factory=dict)

    def place(self, name: str, file: str, offsets: Any, lengths: Any) -> None:
        run = np.broadcast_arrays(np.asarray(offsets, np.int64), np.asarray(lengths, np.int64))
        self.places.setdefault(name, []).append((file, run[0], run[1]))

    def ranges(self, name: str, files: Sequence[str]) -> Array:
        numbers = {file: number for number, file in enumerate(files)}
        pieces = []
        for file, offsets, lengths in self.places[name]:
            piece = np.empty(len(offsets), RANGE)
            piece["file"], piece["offset"], piece["length"] = numbers[file], offsets, lengths
            pieces.append(piece)
        return np.concatenate(pieces)


class Writer(ABC):
    """Writes one shard into `folder`, under names that begin with `stem`."""

    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        self.folder = folder
        self.stem = stem
        self.fields = fields
        self.count = 0
        self.written = Written()

    def add(self, columns: Columns) -> None:
        self.append(columns)
        self.count += len(next(iter(columns.values())))

    @abstractmethod
    def append(self, columns: Columns) -> None:
        """Store samples, of which the first is number `self.count` of this shard."""

    @abstractmethod
    def finish(self) -> None:
        """Complete the files and `self.written`."""

    @abstractmethod
    def close(self) -> None:
        """Let go of what is open. Called after `finish`, or instead of it."""


class Reader(ABC):
    # Whether the work holds the GIL, so that only processes can share it.
    holds_gil = True
    # Library readers decode with Pillow, as their users would.
    fast_decoding = False
    # Whether neighbouring samples are cheaper to read together.
    contiguous: ClassVar[bool] = True
    # Options that suit some storages and not others. The benchmark tries each.
    variants: ClassVar[Sequence[Mapping[str, Any]]] = ({},)

    store: Store
    # For a reader that can only stream: the first sample of each stream, then the end.
    streams: Array | None = None

    @property
    def forkable(self) -> bool:
        """Whether a fork made just now could read."""
        return self.store.forkable

    @abstractmethod
    def read(self, indices: Array) -> Columns:
        """The stored values of these samples, in this order, in arrays that the caller owns."""

    def borrow(self, indices: Array) -> Columns:
        """As `read`, but raw pictures may be views of mapped files, which must not be written."""
        return self.read(indices)

    def reading_ahead(self) -> Self:
        return self

    def close(self) -> None:  # noqa: B027
        """Let go of open files. A later read opens them again."""


class LibraryReader(Reader, Generic[Handle]):
    """Reads each part of a dataset with the format's own library."""

    open_parts: ClassVar[int] = LIMIT
    # Whether the library takes only paths, so that it must use `path` and cannot read a bucket.
    needs_paths: ClassVar[bool] = True

    def __init__(self, store: Store, manifest: Manifest) -> None:
        if self.needs_paths and store.folder is None:
            raise UnsupportedError(
                f"The library of {manifest.format} cannot read from a bucket. "
                "Use the direct reader."
            )
        self.store = store
        self.fields, self.manifest = manifest.fields, manifest
        self.starts = offsets_of([part.count for part in manifest.parts])
        self._handles: Handles[Handle] = Handles(self.open_parts)

    def path(self, part: str) -> Path:
        return Path(self.store.name_of(part))

    @abstractmethod
    def open(self, part: str) -> Handle: ...

    @abstractmethod
    def read_part(self, handle: Handle, rows: Array) -> Columns:
        """`rows` ascend, and may repeat."""

    def read(self, indices: Array) -> Columns:
        pieces = split_by_part(self.starts, indices)
        return merge(len(indices), ((to, self._read(part, rows)) for part, to, rows in pieces))

    def _read(self, part: int, rows: Array) -> Columns:
        name = self.manifest.parts[part].name

        def opened() -> Handle:
            self.store.check_unreplaced()
            return self.open(name)

        try:
            return self.read_part(self._handles.get(part, opened), rows)
        except Error:
            raise
        except Exception as error:  # Each library has its own ways to fail.
            raise DatasetError(
                f"Cannot read {self.store.name_of(name)}: {cause(error)}. If its storage is "
                "sound, the file is damaged: restore it, or convert again with --overwrite."
            ) from error

    def close(self) -> None:
        self._handles.clear()


class StreamReader(LibraryReader[Handle]):
    """For a library that reads a part only from its start. It is quick in ascending order alone."""

    # A handle may hold its whole part in memory.
    open_parts = 2 * STREAMS

    def __init__(self, store: Store, manifest: Manifest) -> None:
        super().__init__(store, manifest)
        self.streams = self.starts


@dataclass(frozen=True)
class Format:
    # Called as `Writer` is, and with any of the conversion's options for this format.
    writer: Callable[..., Writer]
    reader: type[LibraryReader[Any]]
    # About how much disk a value of a given size takes.
    footprint: Callable[[float], float] = float
    # Refuses fields that the format cannot hold.
    check: Callable[[Fields], None] = lambda fields: None
    # Of the fields whose numbers it does not store as they are delivered.
    arrangements: Callable[[Fields], Mapping[str, Arrangement]] = lambda fields: {}


def dense_column(field: Field, values: Sequence[Any]) -> Array:
    """A column from the bare bytes of each value."""
    flat = np.frombuffer(bytearray().join(values), field.dtype)
    return flat.reshape(len(values), *(field.shape or ()))
