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
        self._expected: Part | None = None
        self.uses = Uses()
        self._decoded: tuple[Array, Part] | None = None

    @cached_property
    def file(self) -> File | None:
        return self._file()

    def all_of_it(self, reduction: int = 1) -> Part:
        return Part((0, 0, *self.shape[:2]), reduction)

    def expect(self, part: Part) -> Part:
        self._expected = self._expected.joined(part) if self._expected else part
        return self._expected

    def pixels(self, part: Part) -> tuple[Array, int]:
        """H x W x C, right only within the part, and by how much it has been shrunk."""
        self.uses.count += 1
        if self._decoded and self._decoded[1].joined(part) != self._decoded[1]:
            self._decoded, part = None, self.all_of_it()
        if self._decoded is None:
            pixels = self._decode(part := self.expect(part))
            self._decoded = pixels, Part(part.box, 1) if pixels.shape == self.shape else part
        return self._decoded[0], self._decoded[1].reduction

    def whole(self) -> Array:
        return self.pixels(self.all_of_it())[0]


def one_by_one(column: Iterable[Any]) -> Iterator[Any]:
    """The column keeps no pixels, so each decoding reuses the memory of the one before."""
    return (copy.copy(value) if type(value) is Encoded else value for value in column)
