"""A JPEG that is decoded only once it is known how much of it is wanted."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fmtbench.core.columns import Array
from fmtbench.images.geometry import Part


@dataclass
class Uses:
    count: int = 0


class File(NamedTuple):
    """For a GPU's decoder. `decode` pickles, and has the last word on a file that it refuses."""

    data: bytes
    decode: Callable[[bytes], Array]


class Encoded:
    """It keeps what it has decoded, so that several views of it cost one decoding."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        decode: Callable[[Part], Array],
        file: Callable[[], File | None] = lambda: None,
    ) -> None:
        """`file` gives None unless a plain decoding to RGB gives its pixels."""
        self.shape, self._decode, self._file = shape, decode, file
        # The least that any decoding must give, since more views may be wanted later.
        self.rows, self.reduction = 0, 8
        self.uses = Uses()
        self._decoded: tuple[Array, int, int] | None = None

    @cached_property
    def file(self) -> File | None:
        return self._file()

    def expect(self, rows: int, reduction: int) -> None:
        self.rows, self.reduction = max(self.rows, rows), min(self.reduction, reduction)

    def pixels(self, rows: int, reduction: int) -> tuple[Array, int]:
        """H x W x C, right in its first `rows` rows, and by how much it has been shrunk."""
        self.uses.count += 1
        self.expect(rows, reduction)
        if self._decoded and (self._decoded[1] < rows or self._decoded[2] > reduction):
            self._decoded, self.rows, self.reduction = None, self.shape[0], 1
        if self._decoded is None:
            pixels = self._decode(Part((0, 0, self.rows, self.shape[1]), self.reduction))
            shrunk = self.reduction if pixels.shape != self.shape else 1
            self._decoded = pixels, self.rows, shrunk
        return self._decoded[0], self._decoded[2]

    def whole(self) -> Array:
        return self.pixels(self.shape[0], 1)[0]


def one_by_one(column: Iterable[Any]) -> Iterator[Any]:
    """The column keeps no pixels, so each decoding reuses the memory of the one before."""
    return (copy.copy(value) if type(value) is Encoded else value for value in column)
