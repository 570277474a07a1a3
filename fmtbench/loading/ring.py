"""Where fetched samples wait for their batches."""

from collections.abc import Iterable

import numpy as np

from fmtbench.core.columns import Array, Columns, put, take

_NONE = -1


class Ring:
    """Holds samples by their position in the fetch order, any `span` positions in a row.

    The slot that was freed last is filled first. Memory that is never needed is thus never
    touched, which under a block shuffle is over a third of it.
    """

    def __init__(self) -> None:
        self._span = 0
        self._columns: Columns = {}
        # Its memory stays at this many samples, once it has held them.
        self.most_held = 0

    def begin(self, span: int, varying: Iterable[str]) -> None:
        """Empty, with the last pass's memory if that is enough. New pages are slow to come."""
        if span > self._span:
            self._span, self._columns, self.most_held = span, {}, 0
        self._columns |= {name: np.empty(self._span, object) for name in varying}
        # By a position's remainder: its slot, and how many more batches take it.
        self._slots, self._uses = np.full(self._span, _NONE), np.zeros(self._span, np.int64)
        self._free, self._held = np.arange(self._span), 0

    def end(self) -> None:
        """Let go of values that are objects of their own."""
        self._columns = {n: c for n, c in self._columns.items() if c.dtype != object}

    def add(self, positions: Array, columns: Columns, uses: Array) -> None:
        """They displace those that are `span` earlier, whatever uses those have left."""
        places = positions % self._span
        self._release(places[self._slots[places] != _NONE])
        slots = self._free[self._held : self._held + len(places)]
        self._held += len(places)
        self.most_held = max(self.most_held, self._held)
        self._slots[places], self._uses[places] = slots, uses
        put(self._columns, self._span, slots, columns)

    def take(self, positions: Array) -> Columns:
        places = positions % self._span
        columns = take(self._columns, self._slots[places])
        self._uses[places] -= 1
        self._release(places[self._uses[places] == 0])
        return columns

    def _release(self, places: Array) -> None:
        self._held -= len(places)
        self._free[self._held : self._held + len(places)] = self._slots[places]
        self._slots[places] = _NONE
