"""The splits of loose files, found alike from the top of a dataset or from one of them."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fmtbench.core.errors import SourceError, UsageError
from fmtbench.sources.annotations import cvat, voc, yolo
from fmtbench.sources.annotations.find import coco_classes, describer_of, read_coco
from fmtbench.sources.annotations.partners import with_partners
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.folders.classes import class_folders, lone_folder, with_real_classes
from fmtbench.sources.folders.scan import scan_folder, split_folders_in, unread_in
from fmtbench.sources.lists.table import read_list
from fmtbench.sources.options import IMAGES_ALONE, NO_LABELS, Request
from fmtbench.sources.roles import is_folder_of
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import split_of


class Split(NamedTuple):
    read: Callable[[], Table]
    # Each leads to this split alone. The first is the one to advise.
    paths: Sequence[Path]
    # Its classes, where they can be had more quickly than by reading it. It is given likely ones.
    classes: Callable[[Sequence[str]], list[str]] | None = None
    # Whether its first path is a folder of its own, and reading it counts all that lies there.
    is_folder: bool = False


class Layout(NamedTuple):
    top: Path
    # By name, or by "" where there are none.
    splits: dict[str, Split]
    # The one that was asked for, if it was not the whole.
    chosen: str | None = None


def layout_of(path: Path, request: Request) -> Layout:
    if path.exists() and (splits := _declared(path, request) or _in_folders(path, request)):
        return Layout(path, splits)
    if layout := _around(_whole(path), request):
        return layout
    if not path.exists():
        raise SourceError(f"{path} does not exist. Give a folder of images, or a list file.")
    if named_as_file(path.name) and not path.is_dir():
        raise SourceError(f"{path} is one file. Give a folder of them, or a list file.")
    read = partial(_read_folder, path, path) if path.is_dir() else partial(read_list, path)
    return Layout(path, {"": Split(partial(read, request), [path], is_folder=True)})


def _whole(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _around(path: Path, request: Request) -> Layout | None:
    """The dataset of which this is one split. That may be named as a folder: `data.yaml/train`."""
    tops = path.parents[: 1 + _is_step(path.parent)] if _is_step(path) else ()
    # The higher comes first, since the annotations of `coco/images/train` lie in `coco`.
    for top in (top for top in reversed(tops) if os.access(top, os.R_OK)):
        splits = _declared(top, request)
        with suppress(SourceError):  # What else lies there is not this split's affair.
            splits = splits or _in_folders(top, request, asked=path)
        for name in (name for name, split in splits.items() if path in map(_whole, split.paths)):
            return Layout(top, splits, name)
    return None


def _is_step(path: Path) -> bool:
    return bool(split_of(path.name)) or is_folder_of(path.name, "images")


def _declared(path: Path, request: Request) -> dict[str, Split]:
    """By a file of annotations, or by YOLO's or VOC's files in a folder."""
    suffix = "" if path.is_dir() else path.suffix.lower()
    if path.is_dir() and request.images_alone:
        return {}
    if config := yolo.config_in(path) if path.is_dir() else suffix in yolo.SUFFIXES and path:
        splits = _of_yolo(path, yolo.Config.at(config, request))
    elif voc.is_voc(path):
        sets = voc.sets_in(path)
        splits = {
            name: Split(partial(voc.read_voc, path, sets.get(name), request), [path / name])
            for name in sets or [""]
        }
    elif suffix in (".json", ".xml"):
        read = read_coco if suffix == ".json" else cvat.read_cvat
        splits = {"": Split(partial(read, path, request), [path])}
    else:
        return {}
    _refuse_columns(path, request)
    return {"": next(iter(splits.values()))} if len(splits) == 1 else splits


def _of_yolo(path: Path, config: yolo.Config) -> dict[str, Split]:
    splits = {}
    for name, places in config.splits.items():
        own = places if len(places) == 1 else []
        own = [*own, *(config.folder_of(place) for place in own if place.is_file())]
        above = (place.parent for place in own if split_of(place.parent.name))
        paths = [path / name, *own, *above]
        splits[name] = Split(
            partial(config.read, name, not path.is_dir()), paths, lambda _: config.classes
        )
    # People who have no validation set name the training set twice.
    if len({(*places,) for places in config.splits.values()}) == 1:
        paths = [each for split in splits.values() for each in split.paths]
        return {"": next(iter(splits.values()))._replace(paths=paths)}
    return splits


def _refuse_columns(path: Path, request: Request) -> None:
    if request.columns not in (None, IMAGES_ALONE, NO_LABELS):
        raise UsageError(f"--columns describes a list file, and {path} is not one.")


def _in_folders(top: Path, request: Request, asked: Path | None = None) -> dict[str, Split]:
    """Folders that are named as splits, in `top` or in the only folder of images that it has.

    `asked` is the one that the user gave, if that was not `top`.
    """
    if not top.is_dir():
        return {}
    strict, deeper = asked is None, asked is None or asked.parent != top
    folders = split_folders_in(top, request, strict)
    if not folders and deeper and (inner := lone_folder(top, request)):
        if _declared(inner, request):
            raise SourceError(f"{top} has all its images in a dataset. Give {inner} as the source.")
        folders = split_folders_in(inner, request, strict)
        top = top if is_folder_of(inner.name, "images") else inner
    return {
        folder.name: Split(
            partial(_read_split, folder, top, request),
            [folder],
            partial(_classes_of, folder, top, request),
            is_folder=True,
        )
        for folder in folders
    }


def _classes_of(folder: Path, top: Path, request: Request, likely: Sequence[str]) -> list[str]:
    describer = None if request.images_alone else describer_of(folder, top, request)
    if describer and describer.path.suffix == ".json":
        return coco_classes(describer.path, request.charset)
    named = [] if describer else class_folders(folder, request, likely)
    return named if len(named) > 1 else _read_split(folder, top, request).classes


def _read_split(folder: Path, top: Path, request: Request) -> Table:
    inner = _declared(folder, request) or _in_folders(folder, request)
    if len(inner) > 1:
        raise SourceError(f"{folder} has splits of its own. Give {folder} as the source.")
    if not inner:
        return _read_folder(folder, top, request)
    table = next(iter(inner.values())).read()
    table.left_out = unread_in(folder, [table], request.exclude, "image in no split")
    return table


def _read_folder(folder: Path, top: Path, request: Request) -> Table:
    """Its images, with whatever describes them."""
    describer = None if request.images_alone else describer_of(folder, top, request)
    if not (describer and describer.is_list):
        _refuse_columns(top, request)
    if request.root is not None and (describer is None or describer.is_list):
        raise UsageError(f"--root describes a list file, and {top} is a folder.")
    if describer:
        table, reason = describer.read(), f"image that {describer.path.name} does not name"
        table.notes.insert(0, f"Of {folder}, only the images that {describer.path} names are read.")
        del table.left_out["image with no caption"]  # It is among those that are not named.
    else:
        scanned = with_real_classes(scan_folder(folder, request.exclude), request)
        alone = request.images_alone or request.ignore_annotations
        table = scanned if alone else with_partners(scanned, request)
        if scanned.root == _whole(folder) and [*table.kinds] in (["image"], ["image", "label"]):
            return table
        table.left_out, reason = (
            table.left_out - scanned.left_out,
            "image outside the class folders",
        )
    table.left_out += unread_in(folder, [table], request.exclude, reason)
    return table
