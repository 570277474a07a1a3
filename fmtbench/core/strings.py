"""Many strings in two arrays. Unlike a list, it costs forked workers no memory to read."""

import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import overload

import numpy as np

from fmtbench.core.columns import Array, offsets_of


class Strings(Sequence[str]):
    def __init__(self, text: bytes, offsets: Array) -> None:
        self.text = text
        self.offsets = offsets

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Strings":
        builder = StringsBuilder()
        for string in strings:
            builder.append(string)
        return builder.build()

    def take(self, indices: Array) -> "Strings":
        starts, stops = self.offsets[:-1][indices], self.offsets[1:][indices]
        pieces = map(self.text.__getitem__, map(slice, starts.tolist(), stops.tolist()))
        return Strings(b"".join(pieces), offsets_of(stops - starts))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self.offsets) - 1)[index]
        start, stop = self.offsets.item(index), self.offsets.item(index + 1)
        return self.text[start:stop].decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        for start, stop in pairwise(self.offsets.data):
            yield self.text[start:stop].decode("utf-8", "surrogateescape")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        shown = [*map(repr, self[:3]), *(["..."] if len(self) > 3 else [])]
        return f"[{', '.join(shown)}]"


class StringsBuilder:
    def __init__(self, empty: int = 0) -> None:
        """It begins with this many empty strings."""
        self._text, self._offsets = bytearray(), array("q", [0]) * (1 + empty)

    def append(self, string: str) -> None:
        # File names need not be valid UTF-8.
        self._text += string.encode("utf-8", "surrogateescape")
        self._offsets.append(len(self._text))

    def build(self) -> Strings:
        return Strings(bytes(self._text), np.array(self._offsets, np.int64))
