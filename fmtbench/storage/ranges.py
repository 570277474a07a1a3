"""What the direct reader needs of any storage: byte ranges, merged into few requests."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Self

import numpy as np

from fmtbench.core.columns import Array, offsets_of
from fmtbench.storage.gather import gather

if TYPE_CHECKING:
    from fmtbench.storage.files import Disk

# A file's number, an offset in it, and the memory to fill from there.
Span = tuple[int, int, memoryview]


class Ranged(ABC):
    """Reads ranges of a fixed set of files. Safe across threads, forks and pickling."""

    disk: "Disk"
    # Ranges this close are read as one. Tar headers and LMDB's padding share pages with samples.
    merge_gap = 8192

    def read_rows(self, ranges: Array, length: int) -> Array:
        """Ranges of one length, as the rows of a new uint8 array."""
        with self.disk.watching():
            buffer, starts = self._read(ranges)
            # A block with nothing between its samples has arrived as the rows already.
            if buffer.flags.owndata and np.array_equal(starts, np.arange(0, len(buffer), length)):
                return buffer.reshape(-1, length)
            return gather(buffer, starts, length)

    def read_bytes(self, ranges: Array) -> list[bytes]:
        with self.disk.watching():
            buffer, starts = self._read(ranges)
            view, stops = buffer.data, starts + ranges["length"]
            spans = zip(starts.tolist(), stops.tolist(), strict=True)
            return [view[start:stop].tobytes() for start, stop in spans]

    def _read(self, ranges: Array) -> tuple[Array, Array]:
        """A buffer, and where each range starts in it."""
        order = np.lexsort((ranges["offset"], ranges["file"]))
        files, offsets = ranges["file"][order].astype(np.int64), ranges["offset"][order]
        ends = offsets + ranges["length"][order]
        opens_span = np.ones(len(order), bool)
        opens_span[1:] = (files[1:] != files[:-1]) | (offsets[1:] - ends[:-1] > self.merge_gap)
        firsts, span_of = np.flatnonzero(opens_span), np.cumsum(opens_span) - 1
        places = offsets_of(np.maximum.reduceat(ends, firsts) - offsets[firsts])
        buffer = np.empty(places[-1], np.uint8)
        starts = np.empty(len(order), np.int64)
        starts[order] = places[span_of] + offsets - offsets[firsts][span_of]
        view, edges = buffer.data, places.tolist()
        targets = map(view.__getitem__, map(slice, edges, edges[1:]))
        self._fill([*zip(files[firsts].tolist(), offsets[firsts].tolist(), targets, strict=True)])
        return buffer, starts

    def reading_ahead(self) -> Self:
        return self

    @abstractmethod
    def _fill(self, spans: list[Span]) -> None:
        """The spans ascend. Ask for all before waiting for any."""

    @abstractmethod
    def close(self) -> None: ...
