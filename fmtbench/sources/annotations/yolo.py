"""YOLO's `data.yaml`, with a text file of boxes for each image, as Ultralytics reads them."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.sources.files.lines import read_document, read_lines, text_of
from fmtbench.sources.files.walk import Walk, is_litter
from fmtbench.sources.samples.boxes import UPRIGHT_SHARES
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.table import Table

MOST_BYTES = 1 << 20
# Tools round, and Ultralytics allows this too. A number well past it is in pixels.
_MOST_SHARE = 1.01


def _described(path: Path, charset: str | None) -> dict[str, Any]:
    text = text_of(read_document(path, MOST_BYTES), charset, path)
    try:
        # It makes only strings, lists and dicts, so no code runs, and a class `no` is not False.
        described = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise SourceError(f"{path} is not valid YAML: {reason}. Correct it.") from None
    return described if isinstance(described, dict) else {}


def is_yolo(path: Path, charset: str | None) -> bool:
    return path.is_file() and {"names", "train"} <= _described(path, charset).keys()


def _classes(path: Path, names: Any) -> list[str]:
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not (names and isinstance(names, list) and all(isinstance(n, str) for n in names)):
        raise SourceError(
            f"{path} needs `names`: a list of classes, or each by its number from 0. Correct it."
        )
    if len({*names}) < len(names):
        twice = next(name for place, name in enumerate(names) if name in names[:place])
        raise SourceError(f"{path} names the class {twice!r} twice. Name each once.")
    return names


def _located(path: Path, starts: list[Path], entry: Any) -> Path:
    if not isinstance(entry, str):
        raise SourceError(f"{path}: a split must be a path, or a list of paths. Correct it.")
    entry = entry.replace("\\", "/")
    # Roboflow writes ../train/images for a folder that lies beside the file.
    for place in (start / each for start in starts for each in (entry, entry.removeprefix("../"))):
        if os.path.exists(place):
            return Path(os.path.abspath(place))
    raise SourceError(f"{path} names {entry!r}, which is not there. Give its folder with --root.")


def _label_file(image: Path) -> Path:
    before, found, after = str(image).rpartition("/images/")
    return Path(f"{before}/labels/{after}" if found else after).with_suffix(".txt")


def _pairs(walk: Walk, charset: str | None) -> Iterator[tuple[Path | None, Path]]:
    """Each image with its file of boxes, and None with such a file that has no image."""
    if not (place := walk.root).is_dir():
        lines = (line.strip().replace("\\", "/") for _, line in read_lines(place, charset))
        images = (Path(os.path.abspath(place.parent / line)) for line in lines)
        yield from ((image, _label_file(image)) for image in images)
        return
    pairs = [(place / key, _label_file(place / key)) for key in walk.files("")]
    yield from pairs
    strays = {*_label_file(place / "any.jpg").parent.rglob("*.txt")} - {own for _, own in pairs}
    for stray in sorted(strays):
        # LabelImg leaves its list of classes there.
        if not is_litter(stray.name) and stray.stem.lower() not in ("classes", "labels", "readme"):
            yield None, stray


def _read_boxes(
    found: Collector, row: int, path: Path, classes: list[str], keypoints: bool, charset: str | None
) -> None:
    for number, line in read_lines(path, charset):
        where = f"{path}, line {number}"
        try:
            label, *values = map(float, line.split())
        except ValueError:
            found.fail(row, where, f"{line.strip()!r:.80} is not all numbers")
            continue
        if keypoints and len(values) > 4:
            found.not_carried["keypoints"] += 1
            values = values[:4]
        if not (label.is_integer() and 0 <= label < len(classes)):
            found.fail(row, where, f"its class is {label:g}, and `names` has {len(classes)}")
        elif len(values) < 4 or len(values) % 2:
            found.fail(row, where, "it is neither a class and a box nor a class and a polygon")
        elif not all(abs(value) <= _MOST_SHARE for value in values):
            found.fail(row, where, "its numbers are not shares of the image, from 0 to 1")
        elif len(values) == 4:
            x, y, width, height = values
            box = [x - width / 2, y - height / 2, width, height]
            found.box(row, where, classes[int(label)], box, sized=True)
        else:
            found.not_carried["polygons, of which the boxes around them are kept"] += 1
            across, down = values[::2], values[1::2]
            box = [min(across), min(down), max(across), max(down)]
            found.box(row, where, classes[int(label)], box)


def read_yolo(
    path: Path, root: Path | None, charset: str | None, fixed: list[str] | None
) -> dict[str, Table]:
    described, home = _described(path, charset), Path(os.path.abspath(path)).parent
    classes, inner = _classes(path, described.get("names")), described.get("path")
    # `path` is often that of the machine that the dataset was made on.
    starts = [root] if root else [home / inner, home] if isinstance(inner, str) else [home]
    splits: dict[str, list[Path]] = {}
    for name in ("train", "val", "valid", "test"):
        if (given := described.get(name)) and given not in ("null", "~", "None"):
            entries = given if isinstance(given, list) else [given]
            splits[name] = [_located(path, starts, entry) for entry in entries]
    if not splits:
        raise SourceError(f"{path} names no images. Give it `train: FOLDER`, as YOLO needs.")
    if len({(*places,) for places in splits.values()}) == 1:
        splits = {"": next(iter(splits.values()))}
    top = Path(os.path.commonpath([home, *(p for places in splits.values() for p in places)]))
    tables = {}
    for name, places in splits.items():
        found, bare = Collector(str(path), top, classes, fixed), 0
        walks = [*map(Walk, places)]
        pairs = [pair for walk in walks for pair in _pairs(walk, charset)]
        for image, labels in pairs:
            row = found.image(os.path.relpath(image or labels, top), UPRIGHT_SHARES)
            if image is None:
                found.fail(row, str(labels), f"there is no image named {labels.stem!r}")
            elif not os.path.lexists(labels):
                bare += 1
            else:
                try:
                    _read_boxes(found, row, labels, classes, "kpt_shape" in described, charset)
                except SourceError as error:
                    found.fail(row, image.name, str(error).rstrip("."))
        tables[name] = found.table()
        read = [path, *places, *(labels for _, labels in pairs)]
        tables[name].described_by = Strings.of(map(str, read))
        tables[name].left_out = sum((walk.left_out for walk in walks), Counter[str]())
        del tables[name].left_out[".txt file"]
        if bare:
            count = counted(bare, f"{name} image".strip())
            tables[name].notes.append(f"Kept with no objects: {count} with no file of labels.")
    return tables
