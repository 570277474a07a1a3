"""The objects in each image of a source. Flat arrays cost forked workers no memory to read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, offsets_of
from fmtbench.images.orientation import STORED, UPRIGHT, drawn_on, upright_boxes, upright_size

# In place of the height and the width that an annotation gives its image: none is given, its
# numbers are shares of the image, or its format says that they are shares of the upright image.
UNSTATED, SHARES, UPRIGHT_SHARES = (0, 0), (-2, -2), (-1, -1)


def corners_of(numbers: Array, sized: bool) -> Array:
    """K x 4. With `sized`, the numbers are a corner, a width and a height."""
    return np.hstack([numbers[:, :2], numbers[:, :2] + numbers[:, 2:]]) if sized else numbers


@dataclass(frozen=True)
class Boxes:
    # Where each image's boxes begin, and then the end.
    edges: Array
    # x1, y1, x2, y2 as they were annotated, and the class of each.
    corners: Array
    labels: Array
    sizes: Array

    @classmethod
    def of(cls, edges: Array, corners: Array, labels: Array | None = None) -> "Boxes":
        """In pixels of images of no stated size, less the boxes that have no size themselves."""
        kept: Any = (corners[:, 2:] > corners[:, :2]).all(1)
        labels = np.zeros(len(corners), np.int64) if labels is None else labels
        sizes = np.full((len(edges) - 1, 2), UNSTATED)
        return cls(offsets_of(kept)[edges], corners[kept].astype(np.float32), labels[kept], sizes)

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

    def placed(
        self, index: int, stored: tuple[int, int, int], given: str | None, where: str
    ) -> tuple[Array, Array]:
        """An image's boxes and labels once it is upright. `stored` is its `stored_size`."""
        rows, stated = slice(*self.edges[index : index + 2]), (*self.sizes[index].tolist(),)
        boxes, (height, width, turn) = self.corners[rows], stored
        sizes = {STORED: (height, width), UPRIGHT: upright_size(*stored)}
        if min(stated) > 0 and stated not in sizes.values():
            raise ValueError(
                f"it is {width} pixels wide and {height} high, and its annotation says "
                f"{stated[1]} and {stated[0]}"
            )
        way = UPRIGHT
        if turn != 1 and len(boxes):
            doubt = f"{where} has orientation {turn}, and no size tells how its boxes were drawn"
            way = drawn_on(given, _fitting(boxes, stated, sizes), doubt)
        if stated in (SHARES, UPRIGHT_SHARES):
            boxes = boxes * (sizes[way][::-1] * 2)
        if way == STORED:
            boxes = upright_boxes(boxes, *stored)
        boxes = np.minimum(np.maximum(boxes, 0), sizes[UPRIGHT][::-1] * 2).astype(np.float32)
        if not (inside := boxes[:, 2:] > boxes[:, :2]).all():
            outside = self.corners[rows][inside.all(1).argmin()]
            raise ValueError(f"its box {outside.round(3).tolist()} lies outside it")
        return boxes, self.labels[rows]


def _fitting(boxes: Array, stated: tuple[int, ...], sizes: dict[str, tuple[int, int]]) -> list[str]:
    if stated == UPRIGHT_SHARES:
        return [UPRIGHT]
    named = [way for way, size in sizes.items() if size == stated]
    # Some tools state the stored size, and show the upright picture to draw on.
    inside = [way for way, size in sizes.items() if (boxes[:, 2:] <= np.add(size[::-1], 1)).all()]
    return [way for way in named if way in inside or not inside]
