"""COCO's JSON, of objects or of captions."""

import json
import os
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.sources.files.lines import first_bytes, read_document, text_of
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.table import Table

MOST_BYTES = 2 << 30
_SECTION = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
# An area follows from what is kept, or from a polygon that is named.
_CARRIED = {"id", "image_id", "category_id", "bbox", "caption", "area"}
_SPELLED_OUT = {
    "segmentation": "polygons and masks",
    "iscrowd": "iscrowd, whose boxes are kept like any other",
}


class _Annotation(NamedTuple):
    id: Any
    image_id: Any
    category_id: Any
    bbox: Any
    caption: Any


def is_coco(path: Path) -> bool:
    """By its beginning, and if that is like COCO's, by the keys that it must have."""
    if not _SECTION.search(first_bytes(path)):
        return False
    data = read_document(path, MOST_BYTES).replace(b"\0", b"")
    return all(b'"%s"' % key in data for key in (b"images", b"annotations", b"file_name"))


def _slimmed(left_out: Counter[str], record: dict[str, Any]) -> Any:
    """As each object is parsed, since polygons would take gigabytes if they were kept."""
    if "image_id" not in record or "file_name" in record:
        return record
    for key in record.keys() - _CARRIED:
        if record[key]:
            left_out[_SPELLED_OUT.get(key, key)] += 1
    return _Annotation._make(map(record.get, _Annotation._fields))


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


def _root_of(path: Path, names: list[str]) -> Path:
    """The images lie beside the file, or in a folder that it is named after: `instances_val`."""
    split = re.split(r"[_-]", path.stem)[-1]
    for name in names[:: len(names) // 16 + 1]:
        for start in (path.parent, path.parent.parent):
            for inner in (split, f"images/{split}", "", "images", "JPEGImages", "data"):
                if os.path.isfile(start / inner / name):
                    return start / inner
    raise SourceError(
        f"{path} names {names[0]!r}, which is not near it. Give the images' folder with --root."
    )


def read_coco(path: Path, root: Path | None, charset: str | None, fixed: list[str] | None) -> Table:
    left_out = Counter[str]()
    images, annotations, categories = _sections(path, charset, left_out)
    by_id = _by_id(path, "images", images, "file_name")
    kinds = _by_id(path, "categories", categories, "name")
    names = {id_: kinds[id_]["name"] for id_ in sorted(kinds, key=lambda id_: id_.zfill(20))}
    files = [image["file_name"].replace("\\", "/") for image in by_id.values()]
    root = Path(os.path.abspath(root or _root_of(Path(os.path.abspath(path)), files)))
    found = Collector(str(path), root, [*names.values()], fixed)
    rows = {id_: found.image(file) for id_, file in zip(by_id, files, strict=True)}
    for id_, image in by_id.items():
        found.state_size(rows[id_], image.get("height"), image.get("width"))
    captions: list[tuple[int, str]] = []
    for place, each in enumerate(annotations):
        if not isinstance(each, _Annotation):
            raise SourceError(f"{path}, annotations[{place}]: it has no image_id. Correct it.")
        record = f"annotations[{place}]" if each.id is None else f"annotation {each.id}"
        where, image_id = f"{path}, {record}", str(each.image_id)
        if image_id not in rows:
            rows[image_id] = found.image(f"image_id {image_id}")
            found.fail(rows[image_id], where, f"no image has its image_id, {image_id}")
        row = rows[image_id]
        if each.bbox is None and _is_text(each.caption):
            captions.append((row, each.caption))
        elif (name := names.get(str(each.category_id))) is None:
            found.fail(row, where, f"no category has its category_id, {each.category_id}")
        else:
            found.box(row, where, name, each.bbox, sized=True)
    of_captions = 2 * len(captions) > len(annotations)
    found.not_carried = left_out + Counter(captions=0 if of_captions else len(captions))
    table = _captioned(found.images(), captions) if of_captions else found.table()
    table.described_by = [str(path)]
    return table


def _captioned(images: Table, captions: list[tuple[int, str]]) -> Table:
    """A sample for each caption. An image that has none stays only to report its problem."""
    uncaptioned = {*range(len(images))} - {row for row, _ in captions}
    failed = [(row, "") for row in uncaptioned if images.problems and images.problems[row]]
    rows, texts = zip(*sorted(captions + failed, key=lambda pair: pair[0]), strict=True)
    table = images.take(np.array(rows))
    table.kinds["text"], table.texts["text"] = "text", Strings.of(texts)
    table.left_out += Counter({"image with no caption": len(uncaptioned) - len(failed)})
    return table
