"""Where fetched samples wait for their batches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fmtbench.core import buffers
from fmtbench.core.columns import Array, Columns, as_objects, objects, offsets_of, stack
from fmtbench.core.ragged import Ragged
from fmtbench.core.schema import Fields

# The shape and the dtype of one value.
Layout = tuple[tuple[int, ...], str]

_NONE = -1


class Rows(NamedTuple):
    """Some samples of a ring, for a worker to write or to read.

    Values of a known layout lie in `dense`, which workers share, so only `slots` has to travel.
    Bytes of known lengths lie in `ragged`, which they share too. Any others are objects, and
    travel in `loose`.
    """

    dense: Columns
    slots: Array
    loose: Columns
    ragged: dict[str, Ragged]

    def write(self, columns: Columns) -> Columns:
        """Returns the columns that have no place in `dense`."""
        rest = dict(columns)
        for name, ragged in self.ragged.items():
            ragged.write(rest.pop(name))
        for name, target in self.dense.items():
            if self.ragged and rest[name].dtype == object:  # Views, which the dataset has lent.
                rest[name] = np.stack([*rest[name]])
            if (target.shape[1:], target.dtype) == (rest[name].shape[1:], rest[name].dtype):
                target[self.slots] = rest.pop(name)
        return rest

    def read(self, fields: Fields, copy: bool) -> Columns:
        """Without `copy`, images are views of the ring, for a caller that only reads them."""
        columns = dict(self.loose)
        for name, ragged in self.ragged.items():
            lent = not copy and (fields[name].kind, fields[name].encoding) == ("image", "raw")
            values: list[Any] = ragged.views() if lent else [*map(bytes, ragged.views())]
            if name in self.loose:  # Some had no room.
                each = zip(values, self.loose[name], strict=True)
                values = [value if own is None else own for value, own in each]
            columns[name] = objects(values)
        for name, source in self.dense.items():
            if name in self.loose:  # Some values were not of the expected layout.
                pairs = zip(self.slots, self.loose[name], strict=True)
                arrays = (source[slot] if own is None else own for slot, own in pairs)
                columns[name] = stack(arrays, len(self.slots))
            elif copy or fields[name].kind != "image":
                rows = buffers.empty((len(self.slots), *source.shape[1:]), source.dtype)
                # In the default mode numpy would gather into a temporary array first.
                columns[name] = source.take(self.slots, 0, rows, "clip")
            else:
                columns[name] = objects([source[slot] for slot in self.slots.tolist()])
        return columns


class _Arena:
    """One field's bytes. They go round one array in the order of fetching, as they leave too."""

    def __init__(self, lengths: Array, span: int, shared: bool, earlier: "_Arena | None") -> None:
        """Any `span` positions in a row will fit."""
        self._lengths, self._ends = lengths.astype(np.int64), offsets_of(lengths)
        self._size = max(1, int((self._ends[span:] - self._ends[: len(self._ends) - span]).max()))
        # A value that begins near the end runs on past it.
        needed = self._size + int(lengths.max())
        kept = earlier is not None and needed <= len(earlier.data) <= 2 * needed
        self.data: Array = (
            earlier.data
            if earlier and kept
            else _column(needed + needed // 32, ((), "uint8"), shared)
        )

    def has_room(self, oldest: int, last: int) -> bool:
        return bool(self._ends[last + 1] - self._ends[oldest] <= self._size)

    def at(self, positions: Array) -> Ragged:
        return Ragged(self.data, self._ends[positions] % self._size, self._lengths[positions])


class Ring:
    """Gives each sample a slot from before it is fetched until its last batch is made.

    The slot that was freed last is filled first. Memory that is never needed is thus never
    touched, which under a block shuffle is over a third of it.
    """

    def __init__(self) -> None:
        self._made_for: object = None
        self._size = 0
        self._dense: Columns = {}
        self._arenas: dict[str, _Arena] = {}

    def begin(self, count: int, size: int, layouts: Mapping[str, Layout], shared: bool) -> None:
        """Empty, for `count` positions, with the last pass's memory if that will do."""
        if size > self._size or (layouts, shared) != self._made_for:
            self._size, self._made_for = size, (layouts, shared)
            self._dense = {n: _column(size, each, shared) for n, each in layouts.items()}
            self._arenas = {}
        self._loose: Columns = {}
        self._slots, self._oldest = np.full(count, _NONE, np.int32), 0
        self._free, self._uses = np.arange(self._size), np.zeros(self._size, np.int64)
        self.held = 0

    def lay_out(self, lengths: Columns, span: int, shared: bool) -> None:
        """After `begin`: room for `span` positions of each field whose lengths are known."""
        earlier = self._arenas
        self._arenas = {n: _Arena(own, span, shared, earlier.get(n)) for n, own in lengths.items()}

    def has_room(self, positions: Array) -> bool:
        return all(arena.has_room(self._oldest, positions[-1]) for arena in self._arenas.values())

    def end(self) -> None:
        """Let go of values that are objects of their own."""
        self._loose = {}

    def reserve(self, positions: Array, uses: Array) -> Rows:
        """`uses` is how many batches will take each, or -1 for as many as like until it is old."""
        slots = self._free[self.held : self.held + len(positions)].copy()
        self._slots[positions], self._uses[slots] = slots, uses
        self.held += len(slots)
        arenas = self._arenas if self.has_room(positions) else {}
        return Rows(self._dense, slots, {}, {n: arena.at(positions) for n, arena in arenas.items()})

    def add(self, positions: Array, rest: Columns) -> None:
        """What `Rows.write` returned."""
        for name, column in rest.items():
            if name not in self._loose:
                self._loose[name] = np.empty(self._size, object)
            self._loose[name][self._slots[positions]] = as_objects(column)

    def rows(self, positions: Array) -> Rows:
        slots = self._slots[positions]
        loose = {name: column[slots] for name, column in self._loose.items()}
        return Rows(
            self._dense, slots, loose, {n: a.at(positions) for n, a in self._arenas.items()}
        )

    def release(self, positions: Array) -> None:
        """After a batch of these has been made."""
        slots = self._slots[positions]
        self._uses[slots] -= 1
        self._free_up(positions[self._uses[slots] == 0])

    def expire(self, oldest: int) -> None:
        """Once no batch will take a position before this, whatever uses it has left."""
        if oldest > self._oldest:
            self._free_up(
                self._oldest + np.flatnonzero(self._slots[self._oldest : oldest] != _NONE)
            )
            self._oldest = oldest

    def _free_up(self, positions: Array) -> None:
        slots = self._slots[positions]
        self.held -= len(slots)
        self._free[self.held : self.held + len(slots)] = slots
        self._slots[positions] = _NONE
        for column in self._loose.values():
            column[slots] = None


def _column(size: int, layout: Layout, shared: bool) -> Array:
    column = np.empty((size, *layout[0]), layout[1])
    if not shared:
        return column
    return np.ndarray(column.shape, column.dtype, buffers.Pool(True).lend(column.nbytes, True))
