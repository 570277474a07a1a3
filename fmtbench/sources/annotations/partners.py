"""A file for each image of a folder, named like it: its boxes, its caption or its mask."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from fmtbench.core.columns import spread
from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.sources.annotations import labelme, voc, yolo
from fmtbench.sources.annotations.each import annotated_images
from fmtbench.sources.folders.masks import masked, masks_among
from fmtbench.sources.options import IMAGES_ALONE, Request
from fmtbench.sources.refusals import require_no_stray_masks
from fmtbench.sources.roles import is_folder_of
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.table import Table

_PROBED = 64
# They lie beside the images, or in one of these beside the images' folder.
_FOLDERS = ("labels", "annotations", "Annotations", "ann")
_OF_BOXES = {".xml": voc.is_annotation, ".json": labelme.is_annotation, ".txt": yolo.is_annotation}


def _ways(image: str, suffix: str) -> Iterator[Callable[[str], str]]:
    """From the whole path of an image to that of its file."""
    yield lambda path: os.path.splitext(path)[0] + suffix
    yield lambda path: path + suffix
    # In `images/train`, the split is kept.
    held = (f for f in Path(image).parents[:3] if is_folder_of(f.name, "images") and f.name[1:])
    for folder in held:
        for name in _FOLDERS:
            yield partial(_moved, f"{folder}/", f"{folder.with_name(name)}/", suffix)


def _moved(start: str, other: str, suffix: str, path: str) -> str:
    return other + os.path.splitext(path.removeprefix(start))[0] + suffix


def _partners(table: Table, suffix: str) -> tuple[list[str], list[str]]:
    """Each image's file of this kind, and those that exist."""
    probes = [table.path("image", row) for row in spread(len(table), _PROBED).tolist()]
    for way in _ways(probes[0], suffix):
        if any(os.path.isfile(way(probe)) for probe in probes):
            paths = [way(table.path("image", row)) for row in range(len(table))]
            return paths, [*filter(os.path.isfile, paths)]
    return [], []


def with_partners(table: Table, request: Request) -> Table:
    images, masks = masks_among(table)
    if images.kinds["image"] == "image" and not (masks or request.lenient):
        require_no_stray_masks(images)
    table = _described(images, request)
    return masked(table, masks) if masks else table


def _described(table: Table, request: Request) -> Table:
    for suffix, is_annotation in _OF_BOXES.items() if table.kinds["image"] == "image" else ():
        paths, found = _partners(table, suffix)
        some = [Path(path) for path in found[:: len(found) // _PROBED + 1]]
        filled = [path for path in some if path.stat().st_size]
        if 2 * sum(map(is_annotation, filled)) > len(filled) or (some and not filled):
            if len(table.classes) < 2:
                return _with_boxes(table, suffix, paths, found, request)
            # The classes of objects would be mixed with those of the folders.
            table.doubt(f"The boxes in files such as {found[0]} are left out, as it has classes.")
        elif suffix == ".txt" and 2 * len(found) > len(table):
            return _with_captions(table, paths, found, request)
    return table


def _with_boxes(
    table: Table, suffix: str, paths: list[str], found: list[str], request: Request
) -> Table:
    if 2 * len(found) <= len(table):
        raise SourceError(
            f"Only {len(found):,} of the {len(table):,} images in {table.name} have a file of "
            f"boxes, such as {found[0]}. Give the others empty ones if they have no objects, or "
            f"move them away. For the images alone, pass --columns {IMAGES_ALONE}."
        )
    pairs, root = [*zip(table.keys, map(Path, paths), strict=True)], table.root
    if suffix == ".txt":
        classes, named_in = yolo.classes_near(Path(found[0]), root, request)
        boxed = yolo.with_boxes(table.name, root, pairs, classes, request)
        return replace(boxed, described_by=Strings.of([*boxed.described_by, *named_in]))
    read = partial(voc.read_objects if suffix == ".xml" else labelme.read_shapes, request.charset)
    return annotated_images(Collector(table.name, root, None, request.classes), pairs, read)


def _with_captions(table: Table, paths: list[str], found: list[str], request: Request) -> Table:
    table.kinds["text"], table.charset, present = "text", request.charset, {*found}
    table.paths["text"] = Strings.of(path.removeprefix(f"{table.root}/") for path in paths)
    way_out = f"--columns {IMAGES_ALONE} reads none"
    missing = f"is missing, and most images have such a caption ({way_out})."
    table.problems = Strings.of("" if path in present else f"{path} {missing}" for path in paths)
    return table
