"""COCO's JSON, of objects or of captions."""

import json
import os
import re
from array import array
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fmtbench.core.coco import merged_ids
from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.sources.annotations.each import around_turned
from fmtbench.sources.files.lines import first_bytes, read_document, text_of
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.table import Table

MOST_BYTES = 2 << 30
_SECTION = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_CARRIED = {"id", "image_id", "category_id", "bbox", "caption", "area", "iscrowd"}
_SPELLED_OUT = {"segmentation": "polygons and masks"}


class _Annotation(NamedTuple):
    id: Any
    image_id: Any
    category_id: Any
    bbox: Any
    caption: Any
    area: Any
    iscrowd: Any


def is_coco(path: Path) -> bool:
    """By its beginning, and if that is like COCO's, by the keys that it must have."""
    if not _SECTION.search(first_bytes(path)):
        return False
    data = read_document(path, MOST_BYTES).replace(b"\0", b"")
    named = b'"file_name"' in data or b'"coco_url"' in data
    return named and b'"images"' in data and b'"annotations"' in data


def _slimmed(left_out: Counter[str], record: dict[str, Any]) -> Any:
    """As each object is parsed, since polygons would take gigabytes if they were kept."""
    if "coco_url" in record and "file_name" not in record:  # As in LVIS.
        record["file_name"] = "/".join(str(record["coco_url"]).split("/")[-2:])
    if "image_id" not in record or "file_name" in record:
        return record
    with suppress(TypeError, ValueError, OverflowError):  # The box itself is then reported.
        record["bbox"] = _box_of(record)
    for key in record.keys() - _CARRIED:
        if record[key]:
            left_out[_SPELLED_OUT.get(key, key)] += 1
    return _Annotation._make(map(record.get, _Annotation._fields))


def _box_of(record: dict[str, Any]) -> Any:
    """Its own, or that around its polygons, or that around the rectangle that CVAT has rotated."""
    box, polygons, attributes = map(record.get, ("bbox", "segmentation", "attributes"))
    if not box and polygons and isinstance(polygons, list):
        points = np.hstack(polygons).astype(float).reshape(-1, 2)
        return [*points.min(0).tolist(), *np.ptp(points, axis=0).tolist()]
    angle = attributes.get("rotation") if isinstance(attributes, dict) and not polygons else 0
    if not angle or not isinstance(box, list):
        return box
    x, y, width, height = map(float, box)
    return around_turned(x, y, width, height, float(angle))


def _sections(path: Path, charset: str | None, left_out: Counter[str]) -> list[list[Any]]:
    text = text_of(read_document(path, MOST_BYTES), charset, path)
    try:
        document = json.loads(text, object_hook=partial(_slimmed, left_out))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{path} is not valid JSON: {error}. Restore it from a copy.") from None
    document = document if isinstance(document, dict) else {}
    sections = [document.get(name) or [] for name in ("images", "annotations", "categories")]
    if not sections[0] or not all(isinstance(section, list) for section in sections):
        raise SourceError(
            f"{path} is not in COCO's layout, with lists of images, annotations and categories. "
            "For a record on each line, name the file .jsonl."
        )
    return sections


def _by_id(path: Path, section: str, records: list[Any], key: str) -> dict[str, dict[str, Any]]:
    """Ids are compared as text, since some tools write 7 in one place and "7" in another."""
    found: dict[str, dict[str, Any]] = {}
    for place, record in enumerate(records):
        where = f"{path}, {section}[{place}]"
        if not (isinstance(record, dict) and "id" in record and _is_text(record.get(key))):
            raise SourceError(f"{where}: it needs an id and a {key}. Correct it.")
        if found.setdefault(str(record["id"]), record) is not record:
            raise SourceError(f"{where}: an earlier one has the id {record['id']} too. Correct it.")
    return found


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value)


def _located(path: Path, root: Path | None, names: list[str]) -> tuple[Path, list[str]]:
    """The images lie beside the file, or in a folder that it is named after: `instances_val`."""
    splits = dict.fromkeys([re.split(r"[_-]", path.stem)[-1], path.stem.split("_", 1)[-1]])
    inner = [*splits, *(f"images/{split}" for split in splits), "", "images", "JPEGImages", "data"]
    places = [root] if root else [up / each for up in path.parents[:2] for each in inner]
    # Label Studio writes the paths that the images had on its own server.
    bare = [*map(os.path.basename, names)]
    for spelled in [names, bare] if len({*bare}) == len({*names}) else [names]:
        for name in spelled[:: len(spelled) // 16 + 1]:
            for place in (place for place in places if os.path.isfile(place / name)):
                return place, spelled
    if root is None:
        raise SourceError(
            f"{path} names {names[0]!r}, which is not near it. Give the images' folder with --root."
        )
    return root, names


def _class_names(categories: dict[str, dict[str, Any]], annotations: list[Any]) -> dict[str, str]:
    """By id, in their order. Those of one name are one class, unless objects have several."""
    used = {str(each.category_id) for each in annotations if isinstance(each, _Annotation)}
    counts = Counter(categories[id_]["name"] for id_ in used & categories.keys())
    names = {id_: categories[id_]["name"] for id_ in sorted(categories, key=lambda n: n.zfill(20))}
    return {id_: f"{name} ({id_})" if counts[name] > 1 else name for id_, name in names.items()}


def read_coco(path: Path, root: Path | None, charset: str | None, fixed: list[str] | None) -> Table:
    left_out, dropped = Counter[str](), Counter[str]()
    images, annotations, categories = _sections(path, charset, left_out)
    by_id = _by_id(path, "images", images, "file_name")
    kinds = _by_id(path, "categories", categories, "name")
    names = _class_names(kinds, annotations)
    files = [image["file_name"].replace("\\", "/") for image in by_id.values()]
    root, files = _located(Path(os.path.abspath(path)), root, files)
    found = Collector(str(path), Path(os.path.abspath(root)), [*names.values()], fixed)
    found.extras = {"area": array("f"), "iscrowd": array("q")}
    rows = {id_: found.image(file) for id_, file in zip(by_id, files, strict=True)}
    for id_, image in by_id.items():
        found.state_size(rows[id_], image.get("height"), image.get("width"))
    captions: list[tuple[int, str]] = []
    ids = {name: kinds[id_]["id"] for id_, name in names.items()}
    for place, each in enumerate(annotations):
        if not isinstance(each, _Annotation):
            raise SourceError(f"{path}, annotations[{place}]: it has no image_id. Correct it.")
        record = f"annotations[{place}]" if each.id is None else f"annotation {each.id}"
        where, row = f"{path}, {record}", rows.get(str(each.image_id))
        if row is None:  # As in a file from which some images were taken out.
            dropped["annotation of an image that is not listed"] += 1
        elif each.bbox is None and _is_text(each.caption):
            captions.append((row, each.caption))
        elif (name := names.get(str(each.category_id))) is None:
            found.fail(row, where, f"no category has its category_id, {each.category_id}")
        elif (extras := _extras(each)) is None:
            dropped["box of no size"] += 1
        else:
            # Roboflow has a category above the others, which may have the name of one.
            ids[name] = kinds[str(each.category_id)]["id"]
            found.box(row, where, name, each.bbox, sized=True, **extras)
    if annotations and dropped["annotation of an image that is not listed"] == len(annotations):
        raise SourceError(f"In {path}, no image has the image_id of any annotation. Correct it.")
    of_captions = 2 * len(captions) > len(annotations) - dropped.total()
    found.not_carried = left_out + Counter(captions=0 if of_captions else len(captions))
    table = found.images() if of_captions else found.table()
    own = [image["id"] for image in by_id.values()]
    whole = all(type(id_) is int and abs(id_) < 2**63 for id_ in own)
    image_ids = np.array(own, np.int64) if whole else Strings.of(map(str, own))
    table.columns["image_id"] = image_ids
    table.described_by, table.left_out = [str(path)], table.left_out + dropped
    if table.boxes is None:
        return _captioned(table, captions)
    table.kinds |= {"image_id": "array" if whole else "text", "area": "areas", "iscrowd": "flags"}
    if isinstance(image_ids, Strings):
        table.texts["image_id"] = image_ids
    else:
        table.values["image_id"] = image_ids
    ids = {name: id_ if type(id_) is int else str(id_) for name, id_ in ids.items()}
    table.boxes = replace(table.boxes, category_ids=merged_ids([ids]))
    return table


def _extras(each: _Annotation) -> dict[str, Any] | None:
    """Its area and whether it is a crowd, or None if its box is only a point or a line."""
    extras = {"area": 0.0, "iscrowd": int(each.iscrowd not in (None, 0, "0"))}
    with suppress(TypeError, ValueError, OverflowError):  # A bad box is reported as such.
        x, y, width, height = map(float, each.bbox)
        # As they are kept, in float32.
        left, right, top, bottom = array("f", (x, x + width, y, y + height))
        if min(width, height) >= 0 and (left == right or top == bottom):
            return None
        extras["area"] = width * height
        extras["area"] = float(each.area)
    return extras


def _captioned(images: Table, captions: list[tuple[int, str]]) -> Table:
    """A sample for each caption. An image that has none stays only to report its problem."""
    uncaptioned = {*range(len(images))} - {row for row, _ in captions}
    failed = [(row, "") for row in uncaptioned if images.problems and images.problems[row]]
    rows, texts = zip(*sorted(captions + failed, key=lambda pair: pair[0]), strict=True)
    table = images.take(np.array(rows))
    table.kinds["text"], table.texts["text"] = "text", Strings.of(texts)
    table.left_out += Counter({"image with no caption": len(uncaptioned) - len(failed)})
    return table
