"""The objects in each image of a source. Flat arrays cost forked workers no memory to read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fmtbench.core.coco import CategoryIds, merged_ids
from fmtbench.core.columns import Array, Columns, offsets_of, take
from fmtbench.images.orientation import STORED, UPRIGHT, drawn_on, upright_boxes, upright_size

# In place of the height and the width that an annotation gives its image: none is given, its
# numbers are shares of the image, or its format says that they are shares of the upright image.
UNSTATED, SHARES, UPRIGHT_SHARES = (0, 0), (-2, -2), (-1, -1)
ARRAYS = ("edges", "corners", "labels", "sizes")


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
    # What else is known of each box, by the name of its field.
    extras: Columns = field(default_factory=dict, kw_only=True)
    category_ids: CategoryIds = field(default_factory=dict, kw_only=True)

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
        shared = (name for name in parts[0].extras if all(name in part.extras for part in parts))
        extras = {name: np.concatenate([part.extras[name] for part in parts]) for name in shared}
        ids = merged_ids(part.category_ids for part in parts)
        corners, labels, sizes = map(np.concatenate, rest)
        return cls(offsets_of(counts), corners, labels, sizes, extras=extras, category_ids=ids)

    def take(self, indices: Array) -> "Boxes":
        starts = self.edges[:-1][indices]
        counts = self.edges[1:][indices] - starts
        edges = offsets_of(counts)
        rows = np.arange(edges[-1]) + np.repeat(starts - edges[:-1], counts)
        own = self.corners[rows], self.labels[rows], self.sizes[indices]
        return Boxes(edges, *own, extras=take(self.extras, rows), category_ids=self.category_ids)

    def arrays(self) -> Columns:
        return {name: getattr(self, name) for name in ARRAYS} | self.extras

    def extras_of(self, index: int) -> Columns:
        return take(self.extras, slice(*self.edges[index : index + 2]))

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
