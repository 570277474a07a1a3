"""What the direct reader needs of any storage: byte ranges, merged into few requests."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import numpy as np

from fmtbench.core.columns import Array, offsets_of
from fmtbench.storage.gather import gather

# A file's number, an offset in it, and a length.
Span = tuple[int, int, int]


class Ranged(ABC):
    """Reads ranges of a fixed set of files. Safe across threads, forks and pickling."""

    # Ranges this close are read as one. Tar headers and LMDB's padding share pages with samples.
    merge_gap = 8192

    def read_rows(self, ranges: Array, length: int) -> Array:
        """Ranges of one length, as the rows of a new uint8 array, which may be read-only."""
        with self._watching():
            if mapped := self._mapped(ranges):
                return gather(*mapped, length)
            buffer, starts = self._read(ranges)
            # A block with nothing between its samples has arrived as the rows already.
            if np.array_equal(starts, np.arange(0, len(buffer), length)):
                return buffer.reshape(-1, length)
            return gather(buffer, starts, length)

    def read_bytes(self, ranges: Array) -> list[bytes]:
        with self._watching():
            return [*map(bytes, self._views(ranges))]

    def read_views(self, ranges: Array) -> list[memoryview]:
        """With no copy, so they may be of a mapped file."""
        # Their pages are touched only later, so what matters is any read since the last call.
        with self._watching(since_last=True):
            return self._views(ranges)

    def _views(self, ranges: Array) -> list[memoryview]:
        buffer, starts = self._mapped(ranges) or self._read(ranges)
        spans = map(slice, starts.tolist(), (starts + ranges["length"]).tolist())
        return [*map(buffer.data.__getitem__, spans)]

    def _watching(self, since_last: bool = False) -> AbstractContextManager[None]:
        """Surrounds each read, for a storage that learns from them whether it is cached."""
        return nullcontext()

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
