"""JSON in a copy. COCO's coordinates follow their images, and so do those in JSON Lines."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from fmtbench.conversion.folder import run_lengths
from fmtbench.conversion.folder.scales import Scale, Scales
from fmtbench.conversion.folder.settings import UntrueError
from fmtbench.images.boxes import MOST_SHARE
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.roles import names_places

# Those that are laid out as COCO's are.
_BOX = re.compile(r"(.*_)?b?box(es)?")
# With x, y and a visibility for each point.
_KEYPOINTS = re.compile(r"keypoints|.*_kpts")
_SIDES = (("height", "width"), ("image_height", "image_width"), ("imageHeight", "imageWidth"))


def json_document(key: str, text: str, scales: Scales) -> str:
    try:
        document = json.loads(text)
    except ValueError:
        return json_lines(key, text, scales)
    records = _Records(key, scales)
    if is_coco(document):
        records.coco(document["images"], document["annotations"])
    else:
        own = scales.find(key, os.path.splitext(os.path.basename(key))[0])
        records.plain(document, own)
    return json.dumps(document, ensure_ascii=text.isascii()) if records.changed else text


def json_lines(key: str, text: str, scales: Scales) -> str:
    lines = text.split("\n")
    for number, line in enumerate(lines):
        try:
            record = json.loads(line) if line.strip() else None
        except ValueError:
            raise UntrueError("it is not valid JSON") from None
        records = _Records(key, scales)
        if isinstance(record, dict) and (name := picture_in(record)):
            if (scale := scales.find(key, name, _sides(record)[1])) and not scale.is_one:
                records.size(record, scale)
                records.annotation(record, scale, whole=True)
        else:
            records.plain(record, None)
        if records.changed:
            lines[number] = json.dumps(record, ensure_ascii=line.isascii()) + "\r" * line.endswith(
                "\r"
            )
    return "\n".join(lines)


class _Records:
    """Changes records in place."""

    def __init__(self, key: str, scales: Scales) -> None:
        self._key, self._scales, self.changed = key, scales, False

    def coco(self, images: list[Any], annotations: list[Any]) -> None:
        by_id: dict[str, Scale | None] = {}
        for image in images:
            scale = self._scales.stated(self._key, image["file_name"], _sides(image)[1])
            if by_id.setdefault(str(image["id"]), scale) != scale:
                raise UntrueError(f"two images have the id {image['id']!r:.80}")
            if scale and not scale.is_one:
                self.size(image, scale)
                self.annotation(image, scale)
        for each in annotations:
            scale = by_id.get(str(each.get("image_id"))) if isinstance(each, dict) else None
            if scale and not scale.is_one:
                self.annotation(each, scale)

    def plain(self, value: Any, scale: Scale | None) -> None:
        """Of a layout that is not known. Only the sizes of images follow."""
        if isinstance(value, dict):
            if (name := picture_in(value)) and _sides(value)[0]:
                scale = self._scales.find(self._key, name)
            if scale:
                self.size(value, scale)
            for name, inner in value.items():
                self._require_no_places(name, inner)
                self.plain(
                    inner, self._scales.find(self._key, name) if named_as_file(name) else scale
                )
        for inner in value if isinstance(value, list) else ():
            self.plain(inner, scale)

    def _holds_pixels(self, value: Any) -> bool:
        most = 0 if self._scales.settings.cuts else MOST_SHARE
        return any(abs(number) > most for number in _numbers(value))

    def _require_no_places(self, name: str, value: Any) -> None:
        if names_places(name) and self._holds_pixels(value):
            raise UntrueError(f"its {name!r:.60} looks like coordinates, in an unknown layout")

    def size(self, record: dict[str, Any], scale: Scale) -> None:
        names, stated = _sides(record)
        for name, side in zip(names, (not scale.is_one and scale.size(stated)) or (), strict=False):
            record[name], self.changed = str(side) if isinstance(record[name], str) else side, True

    def annotation(self, record: dict[str, Any], scale: Scale, whole: bool = False) -> None:
        """With `whole`, whole numbers stay whole, since a table's columns have types."""
        area, moved, counted = record.get("area"), False, None
        for name, value in [*record.items()]:
            inner = value if isinstance(value, list) else [value]
            if name == "segmentation" and isinstance(value, dict) and "counts" in value:
                before, after = self._runs(value, scale)
                moved, counted = True, after if area == before else None
            elif _BOX.fullmatch(name) or _KEYPOINTS.fullmatch(name) or name == "segmentation":
                if self._holds_pixels(value):
                    record[name], moved = _moved(name, value, scale, whole), True
            elif name == "rotation" and any(_numbers(value)) and not scale.is_even:
                raise UntrueError("a rotated box that is stretched is no box (use --fit shorter)")
            else:
                self._require_no_places(name, value)
                for each in (each for each in inner if isinstance(each, dict)):
                    self.annotation(each, scale, whole)
        if moved and area:
            record["area"] = _areas(area, scale, whole) if counted is None else counted
        self.changed |= moved

    def _runs(self, mask: dict[str, Any], scale: Scale) -> tuple[int, int]:
        old = mask.get("size")
        if not isinstance(old, list) or (new := scale.size(old)) is None:
            raise UntrueError(f"a mask of {scale.key} has the size {old!r:.60}, unlike its image")
        scale.factor(0)  # It refuses a fit that cuts.
        counts, before, after = run_lengths.resized(mask["counts"], (int(old[0]), int(old[1])), new)
        mask["counts"], mask["size"] = counts, [*new]
        return before, after


def _moved(name: str, value: Any, scale: Scale, whole: bool) -> Any:
    if isinstance(value, list) and all(isinstance(inner, list) for inner in value):
        return [_moved(name, inner, scale, whole) for inner in value]
    step = 4 if _BOX.fullmatch(name) else 3 if _KEYPOINTS.fullmatch(name) else 2
    flat = isinstance(value, list) and {*map(type, value)} <= {int, float, str}
    if not flat or len(value) % step or (step == 4 and len(value) > 4):
        raise UntrueError(f"its {name!r:.60} of {scale.key} is not laid out as COCO's is")
    if step == 4:
        return scale.box([*map(float, value)], whole and {*map(type, value)} == {int})
    return [v if n % step == 2 else scale.along(n % step, float(v)) for n, v in enumerate(value)]


def _areas(area: Any, scale: Scale, whole: bool) -> Any:
    if isinstance(area, list):
        return [_areas(each, scale, whole) for each in area]
    moved = scale.area(float(area))
    return round(moved) if whole and type(area) is int else moved


def _numbers(value: Any) -> Iterator[float]:
    """All that it holds, however deep. Some tools write numbers as text."""
    if type(value) in (int, float):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _numbers(inner)
    elif isinstance(value, str) and re.fullmatch(r"[-\d\s.,;()\[\]]+", value):
        yield from map(float, re.findall(r"-?\d+(?:\.\d+)?", value))


def is_coco(document: Any) -> bool:
    sections = [isinstance(document, dict) and document.get(n) for n in ("images", "annotations")]
    return all(isinstance(section, list) for section in sections) and all(
        isinstance(image, dict) and "id" in image and isinstance(image.get("file_name"), str)
        for image in document["images"]
    )


def picture_in(record: dict[str, Any]) -> str | None:
    names = (value for value in record.values() if isinstance(value, str) and named_as_file(value))
    own = record.get("file_name")
    return own if isinstance(own, str) else next(names, None)


def _sides(record: dict[str, Any]) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """The keys of a height and a width, and their values."""
    for names in (names for names in _SIDES if {*names} <= record.keys()):
        return names, tuple(next(_numbers(record[name]), 0) for name in names)
    return (), (0, 0)
