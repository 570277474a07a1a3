"""labelme: a JSON file of shapes for each image."""

import math
from pathlib import Path
from typing import Any

from fmtbench.core.errors import SourceError
from fmtbench.sources.annotations.each import around
from fmtbench.sources.files.lines import first_bytes, json_in
from fmtbench.sources.samples.collector import Collector

# It may hold a copy of its image.
MOST_BYTES = 256 << 20


def is_annotation(path: Path) -> bool:
    return b'"shapes"' in first_bytes(path)


def read_shapes(charset: str | None, found: Collector, row: int, path: Path) -> None:
    document = json_in(path, MOST_BYTES, charset)
    try:
        found.state_size(row, document.get("imageHeight"), document.get("imageWidth"))
        for place, shape in enumerate(document["shapes"], 1):
            kind = str(shape.get("shape_type") or "polygon")
            if kind != "rectangle":
                found.not_carried[f"shapes of the type {kind:.20}"] += 1
            if kind not in ("point", "points", "line", "linestrip"):
                found.box(row, f"{path}, shape {place}", str(shape["label"]), _box(kind, shape))
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise SourceError(
            f"{path}: its shapes are not labelme's, with a label and points."
        ) from None


def _box(kind: str, shape: dict[str, Any]) -> list[float]:
    """A rectangle's corners come in the order in which they were drawn."""
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if kind != "circle":
        return around(points)
    (x, y), radius = points[0], math.dist(*points)
    return [x - radius, y - radius, x + radius, y + radius]
