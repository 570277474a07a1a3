"""The contract of a format.

A format is a package that defines `FORMAT`, a `Format`, and has three modules:

    write.py  `Writer` writes a shard, and says where the bytes of each value lie.
    read.py   `Reader` reads such shards with the format's own library.
    scan.py   `Scanner` indexes and reads files that another tool wrote. See `scanning`.

A format stores two kinds of column: dense numbers (`Field.dense`) and byte strings. It knows
nothing of images. Readers must be safe to share between threads, to fork and to pickle, which
they are if they keep what they open in `Handles`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Generic, Self, TypeVar, cast

import numpy as np

from fmtbench import formats
from fmtbench.core.columns import Array, Columns, merge, objects, offsets_of, split_by_part
from fmtbench.core.errors import DatasetError, Error, UnsupportedError, blame_machine, cause
from fmtbench.core.index import ranges_of
from fmtbench.core.manifest import Manifest, Part
from fmtbench.core.schema import Field, Fields
from fmtbench.formats.layout import Layout
from fmtbench.formats.scanning import Cursor, Scanner
from fmtbench.storage.base import STREAM_BUFFER, Store
from fmtbench.storage.handles import LIMIT, Handles, OpenFiles

Handle = TypeVar("Handle")

# How many parts a loader streams side by side. It shapes the order, so workers cannot change it.
STREAMS = 8


class Writer(ABC):
    """Writes one shard into `folder`, under names that begin with `stem`."""

    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        self.folder = folder
        self.stem = stem
        self.fields = fields
        self.count = 0
        self.parts: list[Part] = []
        # Files that the library needs beside the parts.
        self.companions: list[str] = []
        # For each field, runs of consecutive samples: (file name, offsets, lengths). None at all if
        # values do not lie in the files as they are, and only the library can read them.
        self.places: dict[str, list[tuple[str, Any, Any]]] = {}

    def place(self, name: str, file: str, offsets: Any, lengths: Any) -> None:
        self.places.setdefault(name, []).append((file, offsets, lengths))

    def ranges(self, name: str, files: Sequence[str]) -> Array:
        numbers = {file: number for number, file in enumerate(files)}
        return np.concatenate([ranges_of(numbers[file], *run) for file, *run in self.places[name]])

    @staticmethod
    def footprint(size: float) -> float:
        """About how much disk a value of this size takes."""
        return size

    @staticmethod  # noqa: B027
    def check(fields: Fields) -> None:
        """Refuses fields that the format cannot hold."""

    def add(self, columns: Columns) -> None:
        self.append(columns)
        self.count += len(next(iter(columns.values())))

    @abstractmethod
    def append(self, columns: Columns) -> None:
        """Store samples, of which the first is number `self.count` of this shard."""

    def finish(self) -> None:  # noqa: B027
        """Complete the files, `parts` and `places`."""

    def close(self) -> None:  # noqa: B027
        """Let go of what is open. Called after `finish`, or instead of it."""


class FileWriter(Writer):
    """Writes a shard as one file, a sample at a time."""

    suffix: ClassVar[str]

    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self.name = stem + self.suffix
        self.file = open(folder / self.name, "wb", buffering=STREAM_BUFFER)  # noqa: SIM115

    @staticmethod
    def footprint(size: float) -> float:
        return size + 40

    @abstractmethod
    def write(self, row: int, sample: dict[str, Any]) -> dict[str, tuple[int, int]]:
        """Returns the offset and the length of each value, but for any that are inline."""

    def append(self, columns: Columns) -> None:
        samples = enumerate(zip(*columns.values(), strict=True), self.count)
        spans = [self.write(row, dict(zip(columns, each, strict=True))) for row, each in samples]
        for name in spans[0]:
            self.place(name, self.name, *np.transpose([each[name] for each in spans]))

    def finish(self) -> None:
        self.file.close()
        self.parts.append(Part(self.name, self.count))

    def close(self) -> None:
        self.file.close()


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
    # The fields that look like coordinates, and that cutting their images would leave behind.
    unmovable: Sequence[str] = ()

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

    def in_place(self, indices: Array) -> Columns:
        """As `read`, but raw images of uint8 may be `Scattered`."""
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

    def __init__(self, store: Store, manifest: Manifest, use_framework: bool = True) -> None:
        if self.needs_paths and store.folder is None:
            raise UnsupportedError(
                f"The library of {manifest.format} cannot read from a bucket. "
                "Use the direct reader."
            )
        self.store = store
        self.fields, self.manifest = manifest.fields, manifest
        self.starts = offsets_of([part.count for part in manifest.parts])
        self._handles: Handles[Handle] = OpenFiles(self.open_parts)
        package = formats.load(manifest.format).framework if use_framework else None
        self._has_framework = bool(package and formats.framework(package))

    @property
    def forkable(self) -> bool:
        # A framework's thread pools do not survive a fork.
        return self.store.forkable and not self._has_framework

    def path(self, part: str) -> Path:
        return Path(self.store.name_of(part))

    def seekable(self, part: str) -> Any:
        size = next(file.size for file in self.manifest.files if file.name == part)
        return self.store.seekable(part, size)

    @abstractmethod
    def open(self, part: str) -> Handle: ...

    @abstractmethod
    def read_part(self, handle: Handle, rows: Array) -> Columns:
        """`rows` ascend, and may repeat."""

    def read(self, indices: Array) -> Columns:
        pieces = split_by_part(self.starts, indices)
        columns = merge(len(indices), ((to, self._read(part, rows)) for part, to, rows in pieces))
        # A library may open its files again by their paths, long after `open`.
        self.store.check_unreplaced()
        return columns

    def _read(self, part: int, rows: Array) -> Columns:
        name = self.manifest.parts[part].name

        def opened() -> Handle:
            self.store.check_unreplaced(name)
            return self.open(name)

        try:
            return self.read_part(self._handles.get(part, opened), rows)
        except Error:
            raise
        except Exception as error:  # Each library has its own ways to fail.
            blame_machine(error, f"read {self.store.name_of(name)}")
            self.store.check_unreplaced(name)
            raise DatasetError(
                f"Cannot read {self.store.name_of(name)}: {cause(error)}. If its storage is "
                "sound, the file is damaged: restore it, or convert again with --overwrite."
            ) from error

    def close(self) -> None:
        self._handles.clear()


class StreamReader(LibraryReader[Handle]):
    """For a library that reads a part only from its start. It is quick in ascending order alone."""

    # A handle may hold its whole part in memory, or decoded chunks of it.
    open_parts = 2 * STREAMS

    def __init__(self, store: Store, manifest: Manifest, use_framework: bool = True) -> None:
        super().__init__(store, manifest, use_framework)
        self.streams = self.starts


class RecordReader(StreamReader[Cursor]):
    """For a library that gives one sample after another, as a dict by the names of the fields."""

    @abstractmethod
    def stored(self, field: Field, value: Any) -> Any:
        """The bytes that the writer was given, from the library's value."""

    def read_part(self, handle: Cursor, rows: Array) -> Columns:
        records = handle(rows)
        return {
            name: column_of(field, [self.stored(field, record[name]) for record in records])
            for name, field in self.fields.items()
        }


@dataclass(frozen=True)
class Format:
    """What is known of a format without importing its library, and the way to the rest."""

    name: str
    # What its writer takes by keyword: settings of a conversion, or the source's `classes`.
    options: tuple[str, ...] = ()
    # Of the fields whose numbers it does not store as they are delivered.
    layouts: Callable[[Fields], Mapping[str, Layout]] = lambda fields: {}
    # The framework that its library reader needs, which fmtbench does not depend on.
    framework: str | None = None
    # The extra of fmtbench that installs its library, if that is optional.
    extra: str | None = None
    # Whether its arrays may be cut into chunks, whose shape its scanner then tells.
    chunked: bool = field(default=False, kw_only=True)

    # The rest tells its files from others. With no signature or marker, it needs no scanner.
    # True of the first bytes of a file. Where several formats match, the highest priority wins.
    signature: Callable[[bytes], object] = lambda head: False
    priority: int = 0
    # Looks further into a file that begins with no format's signature.
    begins_later: Callable[[BinaryIO], bool] = lambda file: False
    # With which a whole file may be compressed.
    compressions: tuple[str, ...] = ()
    # A folder that holds any marker is one part. One that holds `inner_file` stands for that file.
    markers: tuple[str, ...] = ()
    inner_file: str | None = None
    # Files beside the parts that have the signature, and no samples.
    metadata_files: tuple[str, ...] = ()
    # Whether a file of it that is named like another format's shard only describes that.
    describes_others: bool = False
    # Whether a file with no signature is as a writer leaves a shard that got no samples.
    is_empty_shard: Callable[[Path], bool] = lambda path: False

    @property
    def writer(self) -> type[Writer]:
        return cast(type[Writer], self._module("write").Writer)

    @property
    def reader(self) -> type[LibraryReader[Any]]:
        return cast(type[LibraryReader[Any]], self._module("read").Reader)

    @property
    def scanner(self) -> Scanner:
        return cast(Scanner, self._module("scan").Scanner())

    def _module(self, name: str) -> Any:
        try:
            return import_module(f"fmtbench.formats.{self.name}.{name}")
        except ImportError as error:
            if self.extra is None:
                raise
            raise UnsupportedError(
                f"The format {self.name} needs {error.name}. "
                f"Install fmtbench with its extra: .[{self.extra}]"
            ) from error


def column_of(field: Field, values: Sequence[Any]) -> Array:
    """A column from the stored bytes of each value."""
    if not field.dense:
        return objects([*map(bytes, values)])
    flat = np.frombuffer(bytearray().join(values), field.dtype)
    return flat.reshape(len(values), *(field.shape or ()))
