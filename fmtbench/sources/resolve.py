"""From paths and options to a table for each split."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.origins import Origins
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.sources import refusals
from fmtbench.sources.annotations.captions import together
from fmtbench.sources.annotations.find import SUFFIXES
from fmtbench.sources.classes import class_names
from fmtbench.sources.files.archives import located
from fmtbench.sources.files.walk import naming_unreadable
from fmtbench.sources.folders.classes import class_folders
from fmtbench.sources.folders.masks import with_masks
from fmtbench.sources.folders.scan import unread_in
from fmtbench.sources.layouts import Layout, layout_of
from fmtbench.sources.options import IMAGES_ALONE, NO_LABELS, PathLike, Request
from fmtbench.sources.options import SourceOptions as SourceOptions
from fmtbench.sources.samples.bands import add_npz_members
from fmtbench.sources.samples.labels import (
    MOST_COUNTED,
    are_numerals,
    is_counting,
    positions,
    shared_by_splits,
    union,
)
from fmtbench.sources.samples.merging import merged
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import in_order, split_of
from fmtbench.sources.summary import sample_line, some_of
from fmtbench.storage.unpacked import as_given, named_as_given, noting_copies


def tables_of(
    paths: Sequence[PathLike], options: SourceOptions, exclude: Collection[Path] = ()
) -> dict[str, Table]:
    """By the name of each split, or by "" where there are none."""
    with named_as_given(), naming_unreadable(), noting_copies() as copies:
        request = _request(options, exclude)
        # A source that is given twice, as a shell's patterns may do, is taken once.
        distinct = {os.path.realpath(path): Path(path) for path in paths}.values()
        tables = _joined(
            [_read(located(path, options.charset), request) for path in distinct], request
        )
        labelled = [table for table in tables.values() if "label" in table.values]
        if labelled and options.checks_labels:
            name = labelled[0].name if len(labelled) == 1 else paths[0]
            labels = [table.values["label"] for table in labelled]
            refusals.require_varied(name, labels, union(table.classes for table in labelled))
    _count_classes(labelled)
    for split, table in tables.items():
        table.name, table.drawn_on, table.unpacked = as_given(table.name), options.drawn_on, copies
        table.plain = frozenset(table.kinds if options.columns else ())
        table.notes, table.doubts = [*map(as_given, table.notes)], [*map(as_given, table.doubts)]
        table.problems = table.problems and Strings.of(p and as_given(p) for p in table.problems)
        table.notes.append(_first_sample(table, split))
        add_npz_members(table)
    return tables


def _request(options: SourceOptions, exclude: Collection[Path]) -> Request:
    if options.fields is not None:
        raise UsageError("--fields is for another tool's dataset, and these are loose files.")
    charset, given = options.charset, (options.masks, options.root)
    masks, root = (None if path is None else located(Path(path), charset) for path in given)
    classes = None if options.classes is None else class_names(options.classes, charset)
    own: dict[str, Any] = {"classes": classes, "masks": masks, "root": root}
    return Request(**vars(options) | own, exclude=[*exclude, *([masks] if masks else [])])


def _read(path: Path, request: Request) -> dict[str, Table]:
    """One source. A split that is given by itself is read as it would be among the others."""
    # torchvision reads class folders whatever lies among them, and numbers each split by itself.
    as_torchvision = request.ignore_annotations and path.is_dir() and _has_classes(path, request)
    layout = layout_of(path, replace(request, columns=IMAGES_ALONE) if as_torchvision else request)
    names = [*layout.splits] if layout.chosen is None else [layout.chosen]
    tables = {name: _finished(layout, name, request) for name in names}
    classes = {name: table.classes for name, table in tables.items()}
    if request.classes is None and any(classes.values()):
        classes = _with_others(layout, classes)
        for name, shared in shared_by_splits(classes).items():
            if name in tables and classes[name]:
                _renumber(tables[name], name, shared, classes, as_torchvision)
    if layout.chosen is None and path.is_dir():
        _count_the_rest(layout, [*tables.values()], request)
    bare = all({*t.kinds} <= {"image", "label"} and not t.described_by for t in tables.values())
    bare = bare and path.is_dir() and len(union(classes.values())) < 2
    if bare and request.checks_labels and not request.images_alone:
        refusals.require_no_unused_labels(path, [*tables.values()], request)
    for name, table in tables.items():
        table.origins = Origins.one(len(table), as_given(str(path)))
        table.alone = as_given(str(layout.splits[name].paths[0]))
    return tables if layout.chosen is None else {"": tables[layout.chosen]}


def _count_the_rest(layout: Layout, tables: list[Table], request: Request) -> None:
    """A split that is a folder has counted what lies in that."""
    folders = [split.paths[0] for split in layout.splits.values() if split.is_folder]
    if layout.top not in folders:
        described = [table for table in tables if table.described_by]
        apart, reason = [*request.exclude, *folders], "image in no split"
        tables[0].left_out += unread_in(layout.top, described, apart, reason)


def _has_classes(folder: Path, request: Request) -> bool:
    return len(class_folders(folder, request)) > 1


def _finished(layout: Layout, name: str, request: Request) -> Table:
    table = layout.splits[name].read()
    if request.columns == NO_LABELS:
        table = table.without("label")
    elif request.images_alone and layout.top.suffix.lower() in SUFFIXES:
        table = table.without("boxes", "labels", "text")
    if request.captions == "all":
        table = together(table)
    if not request.lenient:
        refusals.require_annotated(table)
    if (masks := request.masks) is None:
        return table
    return with_masks(table, masks / name if (masks / name).is_dir() else masks)


def _with_others(layout: Layout, classes: dict[str, list[str]]) -> dict[str, list[str]]:
    """With those of the splits that were not asked for, as far as they can be read."""
    likely, classes = [name for names in classes.values() for name in names], dict(classes)
    for name, split in layout.splits.items():
        with suppress(SourceError, PermissionError):
            if name not in classes:
                classes[name] = split.classes(likely) if split.classes else split.read().classes
    return {name: classes[name] for name in layout.splits if name in classes}


def _renumber(
    table: Table, name: str, shared: list[str], classes: dict[str, list[str]], keeps_own: bool
) -> None:
    trained = classes[main] if split_of(main := in_order(classes)[0]) == "train" else []
    known = positions(table.classes, trained or table.classes) >= 0
    if new := [repr(each) for each, old in zip(table.classes, known, strict=True) if not old]:
        table.doubt(
            f"The split {name} has {counted(len(new), 'class', 'classes')} that training lacks: "
            f"{some_of(new)}. Rename any that is misspelled."
        )
    if not keeps_own:
        table.number_by(shared)
    elif table.classes != shared[: len(table.classes)]:
        table.doubt(
            f"{table.name} numbers its classes otherwise than {main} does, as in torchvision. For "
            "the same numbers, use fmtbench.ImageFolder(fmtbench.open(path))."
        )


def _joined(sources: list[dict[str, Table]], request: Request) -> dict[str, Table]:
    if len({"" in splits for splits in sources}) > 1:
        raise SourceError(
            "Some of these sources have splits and some do not. Give each split's folders."
        )
    tables, fixed = [table for splits in sources for table in splits.values()], request.classes
    named = fixed or union(table.classes for table in tables)
    # The user's classes say what numbers mean, unless every number is the name of one.
    numerals = {int(label) for table in tables for label in {*table.numerals()}} if fixed else ()
    if are_numerals(named) and {*map(int, named)}.issuperset(numerals):
        for table in tables:
            table.name_numerals(named)
        # Beside the classes 0 and 1, a list's label 5 keeps its value.
        _count_classes([table for table in tables if table.has_numerals and not fixed])
    lists = [table.classes for table in tables if table.classes]
    bare = any("label" in table.values and not table.classes for table in tables)
    if bare and lists and not fixed and not is_counting(named):
        raise SourceError(
            "Some of these sources name their classes and some number them. "
            "Say what the numbers mean with --classes."
        )
    # COCO and YOLO give their classes an order, which models that were trained on them rely on.
    shared = fixed or (lists[0] if lists and lists.count(lists[0]) == len(lists) else union(lists))
    for table in tables:
        if fixed or len(sources) > 1 or not table.classes:
            table.number_by(shared)
        table.match_columns(next((each.headings for each in tables if each.headings), {}))
    names = dict.fromkeys(name for splits in sources for name in splits)
    return {name: merged([splits[name] for splits in sources if name in splits]) for name in names}


def _count_classes(tables: Sequence[Table]) -> None:
    """Labels that are whole numbers get a class for each number up to the largest."""
    if tables and all(table.has_numerals for table in tables):
        least = min(table.values["label"].min() for table in tables)
        most = max(table.values["label"].max() for table in tables)
        for table in tables if least >= -1 and most < MOST_COUNTED else ():
            table.count_classes(int(most) + 1)


def _first_sample(table: Table, split: str) -> str:
    columns = table.paths | table.texts | table.values
    values = {name: own[0] for name, own in columns.items() if name != "image"}
    if table.boxes and (objects := table.boxes.edges[1]):
        values |= {"label": table.boxes.labels[0]} if "labels" in table.kinds else {}
        values |= {"boxes": objects}
    return sample_line(table.keys[0], values, [] if table.counted else table.classes, split)
