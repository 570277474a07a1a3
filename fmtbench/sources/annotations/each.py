"""Boxes from a file for each image, as VOC, YOLO and labelme have them."""

import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.sources.samples.boxes import UNSTATED
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.table import Table

# An image's key, or None if it is missing, and its own file.
Pair = tuple[str | None, Path]
# Adds the objects of one file to this row.
ReadOne = Callable[[Collector, int, Path], None]


def annotated_images(
    found: Collector, pairs: Iterable[Pair], read: ReadOne, size: tuple[int, int] = UNSTATED
) -> Table:
    files, bare = [], 0
    for key, path in pairs:
        row = found.image(key or path.name, size)
        if key is None:
            found.fail(row, str(path), f"there is no image named {path.stem!r}")
        elif not os.path.lexists(path):
            bare += 1
            continue
        else:
            try:
                read(found, row, path)
            except SourceError as error:
                found.fail(row, key, str(error).rstrip("."))
        files.append(str(path))
    table = found.table()
    table.described_by = Strings.of(files)
    if bare:
        table.notes.append(f"Kept with no objects: {counted(bare, 'image')} with no file of them.")
    return table


def around(points: Iterable[Iterable[float]]) -> list[float]:
    """The box of a polygon."""
    across, down = zip(*points, strict=True)
    return [min(across), min(down), max(across), max(down)]


def around_turned(x: float, y: float, width: float, height: float, degrees: float) -> list[float]:
    """The corner and the size of the box around a rectangle that is turned about its centre."""
    cos, sin = (round(abs(each(math.radians(degrees))), 12) for each in (math.cos, math.sin))
    across, down = width * cos + height * sin, width * sin + height * cos
    return [x + (width - across) / 2, y + (height - down) / 2, across, down]
