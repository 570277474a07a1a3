"""The objects in each image of a source. Flat arrays cost forked workers no memory to read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fmtbench.core.columns import Array, offsets_of
from fmtbench.images.boxes import upright_boxes

# In place of the height and the width that an annotation gives its image: none is given, or its
# numbers are shares of the upright image.
UNSTATED, SHARES = (0, 0), (-1, -1)


@dataclass(frozen=True)
class Boxes:
    # Where each image's boxes begin, and then the end.
    edges: Array
    # x1, y1, x2, y2 as they were annotated, and the class of each.
    corners: Array
    labels: Array
    sizes: Array

    @classmethod
    def joined(cls, parts: Sequence["Boxes"]) -> "Boxes":
        counts = np.concatenate([np.diff(part.edges) for part in parts])
        rest = ([getattr(part, name) for part in parts] for name in ("corners", "labels", "sizes"))
        return cls(offsets_of(counts), *map(np.concatenate, rest))

    def take(self, indices: Array) -> "Boxes":
        starts = self.edges[:-1][indices]
        counts = self.edges[1:][indices] - starts
        edges = offsets_of(counts)
        rows = np.arange(edges[-1]) + np.repeat(starts - edges[:-1], counts)
        return Boxes(edges, self.corners[rows], self.labels[rows], self.sizes[indices])

    def placed(self, index: int, height: int, width: int, orientation: int) -> tuple[Array, Array]:
        """An image's boxes and labels once it is upright, from how its pixels are stored."""
        rows, stated = slice(*self.edges[index : index + 2]), (*self.sizes[index].tolist(),)
        boxes, shown = self.corners[rows], (width, height) if orientation >= 5 else (height, width)
        if stated == SHARES:
            boxes = boxes * (shown[::-1] * 2)
        elif stated in (UNSTATED, (height, width)):
            boxes = upright_boxes(boxes, height, width, orientation)
        elif stated != shown:
            raise ValueError(
                f"it is {width} pixels wide and {height} high, and its annotation says "
                f"{stated[1]} and {stated[0]}"
            )
        boxes = np.minimum(np.maximum(boxes, 0), shown[::-1] * 2).astype(np.float32)
        if not (inside := boxes[:, 2:] > boxes[:, :2]).all():
            outside = self.corners[rows][inside.all(1).argmin()]
            raise ValueError(f"its box {outside.round(3).tolist()} lies outside it")
        return boxes, self.labels[rows]
