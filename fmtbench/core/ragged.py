"""Strings of bytes of unequal lengths, in one array that processes can share."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fmtbench.core.columns import Array


class Ragged(NamedTuple):
    data: Array
    offsets: Array
    lengths: Array

    def views(self) -> list[memoryview]:
        spans = map(slice, self.offsets.tolist(), (self.offsets + self.lengths).tolist())
        return [*map(self.data.data.__getitem__, spans)]

    def write(self, values: Iterable[Any]) -> None:
        for view, value in zip(self.views(), values, strict=True):
            view[:] = value
