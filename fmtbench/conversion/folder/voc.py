"""XML in a copy. VOC's coordinates follow their image, and any others are refused."""

import os
import re
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from fmtbench.conversion.folder.scales import Scale, Scales
from fmtbench.conversion.folder.settings import UntrueError
from fmtbench.sources.lists.numbers import looks_numeric
from fmtbench.sources.roles import names_places

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# Of a person's `point`, and of the polygons that some tools add.
_POINT = re.compile(r"[xy]\d*")


def xml_document(key: str, text: str, scales: Scales) -> str:
    if "<!ENTITY" in text:
        raise UntrueError("it defines entities, which could be of any size")
    try:
        document = ElementTree.XML(text)
    except ElementTree.ParseError as error:
        raise UntrueError(f"it is not valid XML: {error}") from None
    followed: Sequence[Element] = ()
    if document.tag == "annotation":
        sides = [document.find(f"size/{side}") for side in ("height", "width")]
        stated = [_number(side) if side is not None and _has_number(side) else 0 for side in sides]
        # Its own name comes first, since `filename` often dates from before a renaming.
        names = (os.path.splitext(os.path.basename(key))[0], document.findtext("filename") or "")
        scale = next(filter(None, (scales.stated(key, name, stated) for name in names)), None)
        if scale is None or scale.is_one:
            return text
        for side, new in zip(sides, scale.size(stated) or (), strict=False):
            assert side is not None
            side.text = str(new)
        followed = _follow(document, scale)
    for element in {*document.iter()} - {*followed}:
        for name, value in (*element.items(), (element.tag, element.text or "")):
            if names_places(name) and re.search(r"\d\d|[2-9]", value):
                raise UntrueError(f"its {name!r:.60} looks like coordinates, in an unknown layout")
    if document.tag != "annotation":
        return text
    start, end = text.index("<annotation"), len(text.rstrip())
    return text[:start] + ElementTree.tostring(document, "unicode") + text[end:]


def _follow(document: Element, scale: Scale) -> list[Element]:
    """Returns the elements that it has moved. Whole numbers stay whole, for `int(text)`."""
    moved = []
    for box in document.iter("bndbox"):
        corners = [each for name in _CORNERS for each in box.findall(name) if _has_number(each)]
        if len(corners) == len(_CORNERS):
            numbers, whole = [*map(_number, corners)], all(map(_is_whole, corners))
            # VOC counts pixels from 1.
            new = scale.corners(numbers, least=1) if whole else scale.box(numbers, False)
            for corner, value in zip(corners, new, strict=True):
                corner.text = str(value)
            moved += corners
    for point in (
        each for each in document.iter() if _POINT.fullmatch(each.tag) and _has_number(each)
    ):
        value = scale.along("xy".index(point.tag[0]), _number(point))
        point.text = str(round(value) if _is_whole(point) else value)
        moved.append(point)
    if not scale.is_even and any(_number(e) for e in document.iter("rotation") if _has_number(e)):
        raise UntrueError("a rotated box that is stretched is no box (use --fit shorter)")
    return moved


def _has_number(element: Element) -> bool:
    return looks_numeric((element.text or "").strip())


def _number(element: Element) -> float:
    return float(element.text or "")


def _is_whole(element: Element) -> bool:
    return (element.text or "").strip().lstrip("-").isdecimal()
