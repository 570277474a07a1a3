"""Finding the boxes in another tool's dataset."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from shlex import quote
from typing import Any, NamedTuple

import numpy as np

from fmtbench.core.columns import Array, offsets_of
from fmtbench.formats.scanning import Refusal
from fmtbench.formats.survey import NUMBERS, PICTURES, Column, classified
from fmtbench.images.boxes import MOST_SHARE
from fmtbench.images.headers import size_of
from fmtbench.sources.roles import box_headings, suggests
from fmtbench.sources.samples.boxes import Boxes, corners_of

# In --fields, these ask for boxes: as two corners, or as a corner and a size.
BOX_FIELDS = ("boxes", "xywh")
_SIZED = 256

# The values of a column in its first so many samples, or in all.
Values = Callable[[str, int | None], Sequence[Any]]


class Found(NamedTuple):
    boxes: Boxes
    # One column or four, and that of their classes if they have one.
    columns: list[str]
    labels: str | None
    notes: list[str]


def parent_of(name: str) -> str:
    return name.rpartition("/")[0]


def _own(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _columns(columns: Mapping[str, Column], asked: Mapping[str, str]) -> tuple[list[str], Any]:
    """With whether they end in a size, which is None where only the numbers can tell."""
    for field in (field for field in BOX_FIELDS if field in asked):
        return [asked[field]], field == "xywh"
    free = [n for n, c in columns.items() if c.holds == NUMBERS and n not in asked.values()]
    for name in (name for name in free if suggests(_own(name), "boxes")):
        if (columns[name].shape or (4,))[-1] == 4:
            return [name], None
    if headed := box_headings([*map(_own, free)]):
        return [free[place] for place in headed[0]], headed[1]
    return [], None


def find_boxes(
    columns: Mapping[str, Column], image: str, asked: Mapping[str, str], values: Values
) -> Found | None:
    """None also where the order of the numbers is in doubt, as it is for shares of the image."""
    names, sized = _columns(columns, asked)
    if not names:
        return None
    named = bool(asked.keys() & BOX_FIELDS)
    read = zip(*([classified(value)[1] for value in values(n, None)] for n in names), strict=True)
    try:
        each = [np.stack(row, -1).reshape(-1, 4) if row[1:] else _fours(row[0]) for row in read]
    except ValueError:
        if named:
            raise Refusal(f"{names[0]} is not four numbers for each box", "Name another.") from None
        return None
    numbers, edges = np.concatenate(each).astype(np.float32), offsets_of([*map(len, each)])
    if not named and np.nanmax(numbers, initial=0) <= MOST_SHARE:
        return None
    if sized is None:
        sizes = _sizes(columns[image], lambda: values(image, _SIZED))
        if (sized := _ends_in_size(numbers, edges, sizes)) is None:
            return None
    corners = corners_of(numbers, sized)
    if (corners[:, 2:] < corners[:, :2]).any() and not sized:
        raise Refusal(
            f"a box of {names[0]} ends before it begins",
            f"If each is a corner and a size, give --fields {quote(f'xywh={names[0]}')}.",
        )
    labels, ids = _labels(columns, names, edges, asked, values)
    boxes = Boxes.of(edges, corners, ids)
    layout = "a corner and a size" if sized else "two corners"
    notes = [f"Its boxes come from {', '.join(names)}, read as {layout}."]
    if empty := len(corners) - len(boxes.corners):
        notes.append(f"Left out: box of no size ({empty:,}).")
    return Found(boxes, names, labels, notes)


def advice_on(names: Iterable[str]) -> list[str]:
    """For columns that were not taken as boxes, and may be."""
    return [
        f"If {name} holds boxes in pixels, pass --fields {quote(f'boxes={name}')} for two corners, "
        f"or {quote(f'xywh={name}')} for a corner and a size."
        for name in names
        if suggests(_own(name), "boxes")
    ]


def _fours(value: Array) -> Array:
    if value.size and (value.ndim > 2 or value.shape[-1:] != (4,)):
        raise ValueError
    return value.reshape(-1, 4)


def _sizes(image: Column, files: Callable[[], Sequence[Any]]) -> list[tuple[int, ...]]:
    """The height and the width of the first images."""
    sizes = []
    with suppress(Exception):  # Decoding reports a bad picture, with the cause.
        for value in files():
            shape = size_of(value) if image.holds == PICTURES else classified(value)[1].shape
            sizes.append(shape[1:] if len(shape) == 3 and shape[0] in (1, 3) else shape[:2])
    return sizes


def _ends_in_size(numbers: Array, edges: Array, sizes: list[tuple[int, ...]]) -> bool | None:
    """Corners would be out of order, or else sizes would reach out of their images."""
    if (numbers[:, 2:] < numbers[:, :2]).any():
        return True
    for start, stop, size in zip(edges, edges[1:], sizes, strict=False):
        ends = corners_of(numbers[start:stop], sized=True)[:, 2:]
        # Annotations overshoot a little, and a photograph may lie on its side.
        if (ends > 1.1 * max(size)).any():
            return False
    return None


def _labels(
    columns: Mapping[str, Column],
    names: list[str],
    edges: Array,
    asked: Mapping[str, str],
    values: Values,
) -> tuple[str | None, Array | None]:
    """The column beside the boxes that has a class for each."""
    beside = (n for n in columns if parent_of(n) == parent_of(names[0]) and n not in asked.values())
    likely = (name for name in beside if suggests(_own(name), "labels"))
    for name in [asked["labels"]] if "labels" in asked else likely:
        if columns[name].holds == NUMBERS and columns[name].shape != ():
            each = [classified(value)[1].ravel() for value in values(name, None)]
            if np.array_equal(offsets_of([*map(len, each)]), edges):
                return name, np.concatenate(each).astype(np.int64)
    return None, None
