"""Boxes, as x1, y1, x2, y2 in pixels, kept on their objects when a picture is cut or resized."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fmtbench.core import listed
from fmtbench.core.columns import Array, Columns, objects, offsets_of
from fmtbench.core.schema import Fields, name_of, object_names
from fmtbench.images.geometry import View, fitted
from fmtbench.images.headers import stored_size
from fmtbench.images.orientation import upright_size

# In pixels. Rounding can leave this much of a box that only touches the edge of a crop.
SLIVER = 1e-4
# Tools round, so a share of an image may be a little over 1. A number past this is in pixels.
MOST_SHARE = 1.01


def _along(axis: int, view: View) -> tuple[float, float, float, float]:
    """The scale and the shift of a coordinate, and between which ends the picture then lies."""
    start, length, size = view.box[axis], view.box[axis + 2], view.size[axis]
    margin = (view.canvas[axis] - size) // 2 if view.canvas else 0
    return size / length, margin - start * size / length, margin, margin + size


def moved(boxes: Sequence[Array] | Array, views: Sequence[View]) -> tuple[Array, Array]:
    """The boxes of all samples end to end, each through its sample's view, and which are left."""
    rules = np.array([(_along(1, view), _along(0, view)) for view in views])
    each = np.repeat(rules, [*map(len, boxes)], 0)
    scale, shift, low, high = each.transpose(2, 0, 1)[:, :, None]
    corners = np.concatenate([*boxes]).reshape(-1, 2, 2) * scale + shift
    corners = np.minimum(np.maximum(np.sort(corners, 1), low), high).astype(np.float32)
    return corners.reshape(-1, 4), np.all(corners[:, 1] - corners[:, 0] > SLIVER, axis=1)


def moved_objects(columns: Columns, fields: Fields, views: Sequence[View]) -> Columns:
    """The columns of objects alone, less those that were cropped away."""
    boxes, *others = (name for name in object_names(fields) if name in columns)
    corners, kept = moved(columns[boxes], views)
    edges = offsets_of(kept)[offsets_of([*map(len, columns[boxes])])].tolist()
    whole = {boxes: corners[kept]} | {n: np.concatenate([*columns[n]])[kept] for n in others}
    return {
        name: objects([values[start:stop] for start, stop in pairwise(edges)])
        for name, values in whole.items()
    }


def stored_values(sample: dict[str, Any], fields: Fields) -> dict[str, bytes]:
    """Of the listed fields of a source's sample. Boxes are for the image once it is resized."""
    values = {name: sample[name] for name, field in fields.items() if field.listed}
    image = name_of("image", fields)
    if name_of("boxes", fields) and image and (resize := fields[image].resize):
        size = upright_size(*stored_size(sample[image]))
        columns = {n: objects([listed.unpack(value, fields[n])]) for n, value in values.items()}
        changed = moved_objects(columns, fields, [fitted(resize, *size)])
        values |= {name: column[0] for name, column in changed.items()}
    return {name: listed.pack(value, fields[name]) for name, value in values.items()}
