"""CVAT's own XML, for images."""

import os
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from fmtbench.core.errors import SourceError
from fmtbench.sources.annotations.each import around, around_turned
from fmtbench.sources.annotations.voc import parsed
from fmtbench.sources.files.lines import first_bytes
from fmtbench.sources.options import Request
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.labels import positions
from fmtbench.sources.samples.table import Table

MOST_BYTES = 256 << 20


def is_cvat(path: Path) -> bool:
    return b"<annotations>" in (start := first_bytes(path)) and b"<meta>" in start


def _box(shape: Element) -> list[float]:
    if shape.tag == "polygon":
        return around(map(float, point.split(",")) for point in shape.attrib["points"].split(";"))
    left, top, right, bottom = (float(shape.attrib[side]) for side in ("xtl", "ytl", "xbr", "ybr"))
    degrees = float(shape.get("rotation", 0))
    x, y, width, height = around_turned(left, top, right - left, bottom - top, degrees)
    return [x, y, x + width, y + height]


def read_cvat(path: Path, request: Request, subset: str | None = None) -> Table:
    """A project's images lie in a folder for each subset."""
    document = parsed(path, request.charset, "annotations", MOST_BYTES)
    if document.find("track") is not None:
        raise SourceError(f"{path} has the tracks of a video. Export it as CVAT for images.")
    root = Path(os.path.abspath(request.root or path.parent))
    names = [each.text or "" for each in document.iterfind("meta//labels/label/name")]
    found, tags = Collector(str(path), root, names, request.classes), list[list[str]]()
    for image in document.iterfind("image"):
        name, own = image.get("name", ""), image.get("subset", "")
        if subset in (None, own):
            keys = (f"images/{own}/{name}".replace("//", "/"), f"images/{name}", name)
            row = found.image(next((key for key in keys if os.path.isfile(root / key)), name))
            found.state_size(row, image.get("height"), image.get("width"))
            tags.append([tag.get("label", "") for tag in image.iterfind("tag")])
            for shape in image:
                _add(found, row, f"{path}, image {name}", shape)
    table = found.table()
    # Images that each have a tag, and no objects, were sorted into classes.
    if table.boxes and not len(table.boxes.corners) and all(len(own) == 1 for own in tags):
        classes = [*dict.fromkeys([*names, *(tag for [tag] in tags)])]
        table = table.without("boxes", "labels")
        table.kinds["label"], table.classes, table.notes = "array", classes, []
        table.values["label"] = positions([tag for [tag] in tags], classes).astype(np.int64)
    table.described_by = [str(path)]
    return table


def _add(found: Collector, row: int, where: str, shape: Element) -> None:
    if shape.tag != "box":
        found.not_carried[f"shapes of the type {shape.tag:.20}"] += 1
    if shape.tag in ("box", "polygon"):
        try:
            found.box(row, where, shape.get("label", ""), _box(shape))
        except (KeyError, ValueError):
            found.fail(row, where, f"its {shape.tag} lacks some of its numbers")
