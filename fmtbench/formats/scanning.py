"""The contract for reading files that another tool wrote, and a start for files of records."""

import io
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from fmtbench.core import forks
from fmtbench.core.columns import Array
from fmtbench.formats.survey import ColumnBuilder, Piece, ScanResult
from fmtbench.storage.base import STREAM_BUFFER
from fmtbench.storage.files import MAX_FILE_BYTES

# The name that a sample's own key has among its values.
KEY = "__key__"

Record = dict[str, Any]
# The wanted names, each with its dtype, which is empty for the bytes of a file.
Wanted = Mapping[str, str]
# Gives the values of ascending rows, by name.
Rows = Callable[[Array], Mapping[str, Sequence[Any] | Array]]


class Refusal(ValueError):
    """Why a file that is not damaged cannot be read, and the way out. The caller knows the file."""

    def __init__(self, reason: str, way_out: str) -> None:
        super().__init__(reason, way_out)
        self.reason, self.way_out = reason, way_out

    def __str__(self) -> str:
        return self.reason


class Cursor:
    """A place in a file that its library reads only from the start. Going back starts again."""

    def __init__(self, start: Callable[[], Iterator[Record]]) -> None:
        self._start = start
        self._lock = threading.Lock()
        self._record: Record | None = None
        self._row = -1
        # A framework's iterator crashes or hangs if it is destroyed in a fork.
        forks.keep_in_forks(self)

    def __call__(self, rows: Array) -> list[Record]:
        with self._lock:
            return [self._at(row) for row in rows.tolist()]

    def _at(self, row: int) -> Record:
        if row < self._row or self._record is None:
            self._records, self._row = self._start(), -1
        while self._row < row:
            self._record = None  # Should the read fail, the next one starts afresh.
            self._record = next(self._records, None)
            if self._record is None:
                raise EOFError("it ends before its last sample")
            self._row += 1
        assert self._record is not None
        return self._record


class Scanner(ABC):
    # Whether its library reads a file only from the start.
    streams: ClassVar[bool] = True
    # Whether --fields may name its entries by a pattern. See `grouping`.
    takes_patterns: ClassVar[bool] = False
    # What --fields says.
    asked: Mapping[str, str] = {}
    # For reading: whether the scan of every file found it so. See `ScanResult`.
    in_order = False

    @abstractmethod
    def scan(self, path: Path, numbers: Mapping[Path, int]) -> ScanResult:
        """`numbers` has the number of each of `files`, for ranges."""

    @abstractmethod
    def open(self, path: Path, wanted: Wanted, library: bool) -> Rows:
        """Without `library`, by whatever means need nothing more to be installed."""

    def files(self, path: Path) -> list[Path]:
        return [path]

    def with_siblings(self, path: Path) -> list[Path]:
        """The whole dataset that its own library would open by this one name."""
        return [path]

    def chunks(self, path: Path) -> str | None:
        """How its largest array is cut, in words."""
        return None

    def parse(self, piece: str, data: bytes) -> Record:
        raise NotImplementedError


class RecordScanner(Scanner):
    """A file of samples one after another."""

    @abstractmethod
    def samples(self, path: Path) -> Iterator[tuple[str | None, list[Piece]]]:
        """The key of each, if it has one, and its pieces."""

    def scan(self, path: Path, numbers: Mapping[Path, int]) -> ScanResult:
        return self.surveyed(self.samples(path), numbers[path])

    def surveyed(self, samples: Iterable[tuple[str | None, list[Piece]]], file: int) -> ScanResult:
        builders, count = defaultdict[str, ColumnBuilder](ColumnBuilder), 0
        for key, pieces in samples:
            count, seen = count + 1, set[str]()
            if key is not None:
                builders[KEY].add(key)
            for piece in pieces:
                for name, value in self.parse(piece.name, piece.data).items():
                    # A second value spoils the column, or it would pass for the next sample's.
                    builders[name].add(None if name in seen else value, piece._replace(file=file))
                    seen.add(name)
        return ScanResult({name: each.column() for name, each in builders.items()}, count)

    def records(self, path: Path) -> Iterator[Record]:
        for _, pieces in self.samples(path):
            yield {n: v for p in pieces for n, v in self.parse(p.name, p.data).items()}

    def library_records(self, path: Path, wanted: Wanted) -> Iterator[Record]:
        return self.records(path)

    def open(self, path: Path, wanted: Wanted, library: bool) -> Rows:
        cursor = Cursor(
            lambda: self.library_records(path, wanted) if library else self.records(path)
        )
        return lambda rows: by_name(cursor(rows), wanted)


def by_name(records: Sequence[Record], wanted: Wanted) -> dict[str, list[Any]]:
    return {name: [record[name] for record in records] for name in wanted}


def read_exactly(file: BinaryIO, size: int) -> bytes:
    """In steps, so that a false size costs no more memory than the file has to give."""
    if not 0 <= size <= MAX_FILE_BYTES:
        raise ValueError(f"a record claims {size:,} bytes, and the limit is 1 GiB")
    data = io.BytesIO()
    while data.tell() < size:
        if not data.write(file.read(min(size - data.tell(), 16 * STREAM_BUFFER))):
            raise ValueError("it is truncated")
    return data.getvalue()
