"""Which folders are classes, and numberings of them that are probably not meant."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from fmtbench.core.errors import SourceError
from fmtbench.sources.files.walk import Walk, is_empty
from fmtbench.sources.folders.scan import filled_folders, scan_folder
from fmtbench.sources.options import Request
from fmtbench.sources.roles import is_folder_of
from fmtbench.sources.samples.labels import canonical, union
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import is_split
from fmtbench.sources.summary import some_of


def lone_folder(root: Path, request: Request) -> Path | None:
    """The one that has all its images, unless the user calls that a class."""
    walk = Walk(Path(os.path.abspath(root)), request.exclude)
    loose, folders = walk.entries("")
    filled = [] if loose else [*islice(filled_folders(walk, folders), 2)]
    return (
        root / filled[0] if len(filled) == 1 and filled[0] not in (request.classes or ()) else None
    )


def class_folders(root: Path, request: Request, likely: Sequence[str] = ()) -> list[str]:
    """As a scan would find them, with no look into those that are `likely`."""
    walk, known = Walk(Path(os.path.abspath(root)), request.exclude), {*likely}
    _, folders = walk.entries("")
    filled = {name for name in folders if name in known or walk.has_files(name)}
    if _hold_images(root, sorted(filled)) or _have_derived(sorted(filled)):
        return []
    return union([[name for name in folders if name in filled or is_empty(root / name)]])


def _hold_images(root: Path, names: Sequence[str]) -> bool:
    """Whether they are there only to hold the images, as `val/images` or img2dataset's `00000`."""
    if len(names) == 2 and not any(name[-1].isdigit() for name in names):
        return False
    return all(
        is_folder_of(name, "unsorted") or (root / f"{name}_stats.json").is_file() for name in names
    )


def _have_derived(names: Sequence[str]) -> bool:
    """Whether they are images and what was made from those."""
    both = (any(is_folder_of(n, *k) for n in names) for k in (["images"], ["derived", "mask"]))
    return all(both) and all(is_folder_of(name, "images", "derived", "mask") for name in names)


def with_real_classes(table: Table, request: Request) -> Table:
    """Of a scanned folder, whose subfolders were all taken as classes."""
    if not table.classes:
        return table
    numbers = {*table.values["label"].tolist()}
    names = [name for number, name in enumerate(table.classes) if number in numbers]
    if {*names} <= {*(request.classes or ())}:
        return table
    if _have_derived(names):
        images = next(name for name in names if is_folder_of(name, "images"))
        raise SourceError(
            f"{table.name} holds {some_of(names)}, which could be classes, or images and what was "
            f"made from them. Give {Path(table.name, images)} as the source, with --masks for "
            "any masks. If they are classes, name them with --classes."
        )
    if not _hold_images(table.root, names):
        for doubt in _doubts(table.classes, numbers, request) if request.classes is None else ():
            table.doubt(doubt)
        table.number_by(union([table.classes]))
        return table
    if len(names) == 1 and all(key.count("/") > 1 for key in table.keys):
        return with_real_classes(scan_folder(Path(table.name, names[0]), request.exclude), request)
    table.notes.append(f"In {table.name}, {some_of([*map(repr, names)])} is not a class.")
    return table.without("label")


def _doubts(names: list[str], filled: set[int], request: Request) -> Iterator[str]:
    fix = "To choose the numbers, list the names in --classes."
    if odd := [repr(n) for n in names if is_folder_of(n, "images", "derived") and not is_split(n)]:
        yield f"Taken as classes: {some_of(odd)}. If they are none, move them away."
    if empty := [repr(name) for number, name in enumerate(names) if number not in filled]:
        yield f"Empty folders have class numbers too: {some_of(empty)}. Remove any stray."
    composed = [*map(canonical, names)]
    spellings = Counter(name.casefold() for name in {*composed})
    if alike := [repr(name) for name in sorted({*composed}) if spellings[name.casefold()] > 1]:
        yield f"These classes differ only in case: {some_of(alike)}. Merge any that are one."
    if request.ignore_annotations:  # The order is torchvision's, as it was asked to be.
        return
    if all(name.isdecimal() and len(name) < 20 for name in names):
        ordered = sorted(names, key=int)
        for number in [number for number, name in enumerate(names) if name != ordered[number]][:1]:
            yield f"Folders are sorted as text, so {names[number]!r} is class {number}. {fix}"
    if composed != sorted(composed):
        yield f"Accents are decomposed here, which changes the order of classes. {fix}"
