"""Values that lie anywhere in one array of bytes, such as a ring or a mapped file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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


@dataclass(frozen=True)
class Scattered:
    """In place of a column of uint8 images of one shape, which have not been gathered."""

    data: Array
    offsets: Array
    shape: tuple[int, ...]

    def __getitem__(self, rows: int | slice) -> Array:
        if isinstance(rows, slice):
            return np.stack([self[row] for row in range(len(self.offsets))[rows]])
        return np.ndarray(self.shape, np.uint8, self.data, self.offsets[rows])
