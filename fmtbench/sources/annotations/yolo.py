"""YOLO's text file of boxes for each image, with Ultralytics' YAML or Darknet's `.data` file."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.images.boxes import MOST_SHARE
from fmtbench.sources.annotations.each import Pair, annotated_images, around
from fmtbench.sources.files.lines import first_bytes, read_document, read_lines, text_of
from fmtbench.sources.files.walk import Walk, is_array, is_litter
from fmtbench.sources.folders.scan import unread_in
from fmtbench.sources.lists.numbers import only_numbers
from fmtbench.sources.options import IMAGES_ALONE, Request
from fmtbench.sources.samples.boxes import UPRIGHT_SHARES
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.labels import MOST_COUNTED
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import is_split, split_of

SUFFIXES = (".yaml", ".yml", ".data")
# The names of the classes, as LabelImg, Label Studio, Darknet, Roboflow and Make Sense leave them.
NAMES = ("classes.txt", "*.names", "_darknet.labels", "labels.txt")
MOST_BYTES = 1 << 20
_NOTHING = ("", "null", "~", "None")


def _is_config(path: Path) -> bool:
    text = first_bytes(path, MOST_BYTES).lower()
    keys = {*re.findall(rb"(?m)(?:^|[{,] ?|[\xbf\xfe\xff])\"?(train|val|names|nc)\"? *[:=]", text)}
    return bool(keys & {b"train", b"val"} and keys & {b"names", b"nc"})


def config_in(folder: Path) -> Path | None:
    names = (name for name in os.listdir(folder) if name.endswith(SUFFIXES) and not is_litter(name))
    found = [*filter(_is_config, map(folder.joinpath, sorted(names)))]
    found = [file for file in found if file.stem in ("data", folder.name)][:1] or found
    if len(found) > 1:
        raise SourceError(f"{folder} has both {found[0]} and {found[1]}. Give one as the source.")
    return found[0] if found else None


def _settings(path: Path, charset: str | None) -> dict[str, Any]:
    text = text_of(read_document(path, MOST_BYTES), charset, path)
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in text.splitlines())
        return {key.strip(): value.partition(" #")[0].strip() for key, _, value in pairs}
    try:
        # It makes only strings, lists and dicts, so no code runs, and a class `no` is not False.
        settings = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())[:200]
        raise SourceError(f"{path} is not valid YAML: {reason}. Correct it.") from None
    return settings if isinstance(settings, dict) else {}


def _located(starts: Sequence[Path], entry: str) -> Path | None:
    """Paths often begin with folders of the machine that they were written on, or with `..`."""
    steps = (entry := entry.replace("\\", "/")).split("/")
    # The folder of its split is never passed over, or another's images would be found.
    last = max((at for at, step in enumerate(steps) if is_split(step)), default=len(steps) - 1)
    for tail in (entry, *("/".join(steps[at:]) for at in range(1, last + 1)[-8:])):
        for place in (start / tail for start in starts if tail):
            if os.path.exists(place):
                return Path(os.path.abspath(place))
    return None


def names_in(path: Path, charset: str | None) -> list[str]:
    return [line.strip() for _, line in read_lines(path, charset)]


@dataclass(frozen=True)
class Config:
    path: Path
    request: Request
    classes: list[str]
    keypoints: bool
    starts: list[Path]
    # The folders or lists of each split's images, and what each split names that is not there.
    splits: dict[str, list[Path]]
    absent: dict[str, str]

    @classmethod
    def at(cls, path: Path, request: Request) -> "Config":
        given, home = _settings(path, request.charset), Path(os.path.abspath(path)).parent
        inner = given.get("path") if isinstance(given.get("path"), str) else "."
        starts = [request.root] if request.root else [_located([home], str(inner)) or home, home]
        splits, absent = {}, dict[str, str]()
        for key in (key for key in given if is_split(key) and key != "eval"):
            entries = given[key] if isinstance(given[key], list) else [given[key]]
            if not all(isinstance(entry, str) for entry in entries):
                raise SourceError(
                    f"{path}: a split must be a path, or a list of paths. Correct it."
                )
            name = "val" if key == "validation" and "val" not in given else key
            places = {e: _located(starts, e) for e in dict.fromkeys(entries) if e not in _NOTHING}
            absent.update((name, entry) for entry, place in places.items() if place is None)
            if places and not (name in absent and split_of(name) in ("test", "minival")):
                splits[name] = [*filter(None, places.values())]
        if not splits:
            raise SourceError(f"{path} names no images. Give it `train: FOLDER`, as YOLO needs.")
        classes = _classes(path, given, starts, request.charset)
        return cls(path, request, classes, "kpt_shape" in given, starts, splits, absent)

    def read(self, split: str, counts: bool) -> Table:
        """With `counts`, it counts the other files among its images."""
        if split in self.absent:
            raise SourceError(
                f"{self.path} names {self.absent[split]!r}, which is not there. Correct or remove "
                "that line, or give the folder that it starts in with --root."
            )
        home = Path(os.path.abspath(self.path)).parent
        top = Path(os.path.commonpath([home, *(p for own in self.splits.values() for p in own)]))
        files = [pair for place in self.splits[split] for pair in self._pairs(place)]
        pairs = [(os.path.relpath(image, top) if image else None, own) for image, own in files]
        table = with_boxes(str(self.path), top, pairs, self.classes, self.request, self.keypoints)
        if pairs and not table.described_by:
            self._require_no_strays(top, files[0][1])
            # The labels of a test set are often withheld.
            table = table.without("boxes", "labels") if split_of(split) == "test" else table
        read = [self.path, *self.splits[split], *table.described_by]
        table.described_by = Strings.of(map(str, read))
        for place in filter(os.path.isdir, self.splits[split] if counts else ()):
            table.left_out += unread_in(place, [table], (), "array beside the images")
        for name in self.absent.keys() - self.splits.keys():
            table.notes.append(f"The split {name} is left out: there is no {self.absent[name]!r}.")
        return table

    def folder_of(self, listed: Path) -> Path:
        """That of the images in a list, if it is named as a split. Otherwise, the list."""
        for _, line in islice(read_lines(listed, self.request.charset), 1):
            image = _located([listed.parent, *self.starts], line.strip())
            if image and any(split_of(folder.name) for folder in image.parents[:2]):
                return image.parent
        return listed

    def _pairs(self, place: Path) -> Iterator[tuple[Path | None, Path]]:
        """Each image with its file of boxes, and None with such a file that has no image."""
        if not place.is_dir():
            for line in names_in(place, self.request.charset):
                image = _located([place.parent, *self.starts], line) or place.parent / line
                yield image, _label_file(image)
            return
        # Ultralytics keeps decoded images beside their files.
        images = (place / key for key in Walk(place).files("") if not is_array(key))
        pairs = [(image, _label_file(image)) for image in images]
        yield from pairs
        strays = {*_in_labels(place / "any.jpg").parent.rglob("*.txt")} - {own for _, own in pairs}
        for stray in sorted(strays):
            # LabelImg leaves its list of classes there.
            if not is_litter(stray.name) and stray.stem.lower() not in (
                "classes",
                "labels",
                "readme",
            ):
                yield None, stray

    def _require_no_strays(self, top: Path, expected: Path) -> None:
        own = split_of(os.path.relpath(expected.parent, top))
        for stray in top.rglob(glob.escape(expected.name)):
            if split_of(os.path.relpath(stray.parent, top)) in ("", own):
                raise SourceError(
                    f"No image of {self.path} has a file of boxes such as {expected}, but there is "
                    f"{stray}. Rename {stray.parent} to {expected.parent}."
                )


def _classes(
    path: Path, given: dict[str, Any], starts: list[Path], charset: str | None
) -> list[str]:
    names, count = given.get("names", ""), given.get("nc", "")
    stated = re.fullmatch(r"(\d{1,6})(\.0*)?", count) if isinstance(count, str) else None
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    elif names in _NOTHING and stated and int(stated[1]) <= MOST_COUNTED:
        names = [f"class_{number}" for number in range(int(stated[1]))]
    elif isinstance(names, str) and names and (file := _located(starts, names)):
        names = names_in(file, charset)
    if not (names and isinstance(names, list) and all(isinstance(n, str) for n in names)):
        raise SourceError(
            f"{path} needs `names`: a list of classes, or each by its number from 0. Correct it."
        )
    if stated and int(stated[1]) != len(names):
        raise SourceError(f"{path} has `nc: {count}` and {len(names):,} names. Make them agree.")
    return names


def _in_labels(image: Path) -> Path:
    before, found, after = str(image).rpartition("/images/")
    return Path(f"{before}/labels/{after}" if found else after).with_suffix(".txt")


def _label_file(image: Path) -> Path:
    """Darknet has it beside the image, or in `labels` beside `JPEGImages`."""
    usual = _in_labels(image)
    others = (
        image.with_suffix(".txt"),
        _in_labels(Path(str(image).replace("/JPEGImages/", "/images/"))),
    )
    return next(filter(os.path.lexists, (usual, *others)), usual)


def is_annotation(path: Path) -> bool:
    with suppress(SourceError):
        lines = [line for _, line in islice(read_lines(path, None), 16)]
        return bool(lines) and all(only_numbers(line) and len(line.split()) >= 5 for line in lines)
    return False


def classes_near(file: Path, root: Path, request: Request) -> tuple[list[str], list[str]]:
    """For boxes that no file of settings describes. Then comes the file that names them."""
    for folder in (file.parent, *file.parents[1:3], root):
        for found in (found for pattern in NAMES for found in sorted(folder.glob(pattern))):
            return names_in(found, request.charset), [str(found)]
    if request.classes is None:
        raise SourceError(
            f"{file} holds YOLO's boxes, and nothing names their classes. Name them in order with "
            f"--classes, or take the images alone with --columns {IMAGES_ALONE}."
        )
    return request.classes, []


def with_boxes(
    name: str,
    root: Path,
    pairs: Sequence[Pair],
    classes: list[str],
    request: Request,
    keypoints: bool = False,
) -> Table:
    for twice in (each for each, count in Counter(classes).items() if count > 1):
        raise SourceError(f"{name} names the class {twice!r} twice. Name each once.")
    read = partial(_read_boxes, classes, keypoints, request.charset)
    return annotated_images(
        Collector(name, root, classes, request.classes), pairs, read, UPRIGHT_SHARES
    )


def _read_boxes(
    classes: list[str], keypoints: bool, charset: str | None, found: Collector, row: int, path: Path
) -> None:
    seen = set[tuple[float, ...]]()
    for number, line in read_lines(path, charset):
        where = f"{path}, line {number}"
        try:
            label, *values = numbers = (*map(float, line.split()),)
        except ValueError:
            found.fail(row, where, f"{line.strip()!r:.80} is not all numbers")
            continue
        if numbers in seen:
            found.not_carried["lines that repeat another"] += 1
            continue
        seen.add(numbers)
        if keypoints and len(values) > 4:
            found.not_carried["keypoints"] += 1
            values = values[:4]
        if not (label.is_integer() and 0 <= label < len(classes)):
            found.fail(row, where, f"its class is {label:g}, and `names` has {len(classes)}")
        elif len(values) < 4 or len(values) % 2:
            found.fail(row, where, "it is neither a class and a box nor a class and a polygon")
        elif not all(abs(value) <= MOST_SHARE for value in values):
            found.fail(row, where, "its numbers are not shares of the image, from 0 to 1")
        elif len(values) == 4:
            x, y, width, height = values
            box = [x - width / 2, y - height / 2, width, height]
            found.box(row, where, classes[int(label)], box, sized=True)
        else:
            found.not_carried["polygons, of which the boxes around them are kept"] += 1
            points = zip(values[::2], values[1::2], strict=True)
            found.box(row, where, classes[int(label)], around(points))
