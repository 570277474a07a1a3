"""From paths and options to a table for each split."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.origins import Origins
from fmtbench.core.strings import Strings
from fmtbench.sources.annotations.find import annotated_splits, read_folder
from fmtbench.sources.classes import class_names
from fmtbench.sources.files.archives import located
from fmtbench.sources.files.walk import Walk, named_as_file, naming_unreadable
from fmtbench.sources.folders import layouts
from fmtbench.sources.folders.masks import with_masks
from fmtbench.sources.folders.scan import count_unread, splits_in
from fmtbench.sources.lists.table import read_list
from fmtbench.sources.options import PathLike
from fmtbench.sources.options import SourceOptions as SourceOptions
from fmtbench.sources.samples.bands import add_npz_members
from fmtbench.sources.samples.boxes import Boxes
from fmtbench.sources.samples.labels import are_numerals, union
from fmtbench.sources.samples.table import Table
from fmtbench.sources.summary import sample_line
from fmtbench.storage.unpacked import as_given, named_as_given


def tables_of(
    paths: Sequence[PathLike], options: SourceOptions, exclude: Collection[Path] = ()
) -> dict[str, Table]:
    """By the name of each split, or by "" where there are none. All share one class mapping."""
    with named_as_given(), naming_unreadable():
        masks, root = (path and located(Path(path)) for path in (options.masks, options.root))
        options = replace(options, masks=masks, root=root)
        # A source that is given twice, as a shell's patterns may do, is taken once.
        distinct = {os.path.realpath(path): path for path in paths}.values()
        tables = _tables([located(Path(path)) for path in distinct], options, exclude)
    for split, table in tables.items():
        table.name, table.drawn_on = as_given(table.name), options.drawn_on
        table.plain = frozenset(table.kinds if options.columns else ())
        table.notes = [*map(as_given, table.notes)]
        table.problems = table.problems and Strings.of(p and as_given(p) for p in table.problems)
        table.notes.append(_first_sample(table, split))
        add_npz_members(table)
    return tables


def _first_sample(table: Table, split: str) -> str:
    columns = table.paths | table.texts | table.values
    values = {name: own[0] for name, own in columns.items() if name != "image"}
    if table.boxes and (objects := table.boxes.edges[1]):
        values |= {"label": table.boxes.labels[0]} if "labels" in table.kinds else {}
        values |= {"boxes": objects}
    return sample_line(table.keys[0], values, table.classes, split)


def _tables(
    paths: Sequence[PathLike], options: SourceOptions, exclude: Collection[Path]
) -> dict[str, Table]:
    fixed = None if options.classes is None else class_names(options.classes, options.charset)
    exclude = [*exclude, *([Path(options.masks)] if options.masks else [])]
    sources = [_splits(Path(path), options, fixed, exclude) for path in paths]
    if len({"" in splits for splits in sources}) > 1:
        raise SourceError(
            "Some of these sources have splits and some do not. Give each split's folders."
        )
    for path, splits in zip(paths, sources, strict=True):
        for table in splits.values():
            table.origins = Origins.one(len(table), as_given(str(path)))
    tables = [table for splits in sources for table in splits.values()]
    named = fixed or union(table.classes for table in tables)
    # The user's classes say what numbers mean, unless every number is the name of one.
    numerals = {int(label) for table in tables for label in {*table.numerals()}} if fixed else ()
    if are_numerals(named) and {*map(int, named)}.issuperset(numerals):
        for table in tables:
            table.name_numerals(named)
    classes = fixed or union(table.classes for table in tables)
    # COCO and YOLO give their classes an order, which models that were trained on them rely on.
    if not fixed and all("labels" in t.kinds and t.classes == tables[0].classes for t in tables):
        classes = tables[0].classes
    if not fixed and classes and any("label" in t.values and not t.classes for t in tables):
        raise SourceError(
            "Some of these sources name their classes and some number them. "
            "Say what the numbers mean with --classes."
        )
    for table in tables:
        table.number_by(classes)
        table.match_columns(next((each.headings for each in tables if each.headings), {}))
    names = dict.fromkeys(name for splits in sources for name in splits)
    return {name: _merged([splits[name] for splits in sources if name in splits]) for name in names}


def _splits(
    path: Path, options: SourceOptions, fixed: list[str] | None, exclude: Collection[Path]
) -> dict[str, Table]:
    if not path.exists():
        # One split of an annotated dataset is named as if it were a folder: data.yaml/train.
        inner = annotated_splits(path.parent, options, fixed) if path.parent.exists() else None
        if inner and path.name in inner:
            return {"": _among(inner[path.name], inner.values())}
        raise SourceError(f"{path} does not exist. Give a folder of images, or a list file.")
    if options.fields is not None:
        raise UsageError(f"--fields is for another tool's dataset, and {path} is not one.")
    plain = path.is_dir() and options.images_alone
    if annotated := None if plain else annotated_splits(path, options, fixed):
        tables = annotated
        if path.is_dir():
            for table in tables.values():
                table.left_out.clear()  # The count of the whole folder has these too.
            count_unread(path, [*tables.values()], exclude, "image in no split")
    elif not path.is_dir():
        if named_as_file(path.name):
            raise SourceError(f"{path} is one file. Give a folder of them, or a list file.")
        root = None if options.root is None else Path(options.root)
        columns, charset, finds = options.columns, options.charset, options.finds_targets
        tables = {"": read_list(path, columns, root, charset, fixed, finds_boxes=finds)}
    elif options.root is not None:
        raise UsageError(f"--columns and --root describe a list file, and {path} is a folder.")
    else:
        tables = _folder(path, options, fixed, exclude)
    if options.masks is None:
        return tables
    masks = Path(options.masks)
    return {
        name: with_masks(table, masks / name if (masks / name).is_dir() else masks)
        for name, table in tables.items()
    }


def _folder(
    path: Path, options: SourceOptions, fixed: list[str] | None, exclude: Collection[Path]
) -> dict[str, Table]:
    _, folders = Walk(Path(os.path.abspath(path)), exclude).entries("")
    are_classes = fixed is not None and set(folders) <= set(fixed)
    splits = [] if are_classes else splits_in(path, exclude)
    tables = {name: read_folder(path, name, options, fixed, exclude) for name in splits or [""]}
    lone = tables[""].classes if not splits and fixed is None else []
    lone = lone if lone and (path / lone[0]).is_dir() else []  # Or an annotation named it.
    if len(lone) == 1 and (within := splits_in(path / lone[0], exclude)):
        raise SourceError(
            f"{path} has all its images in {lone[0]!r}, which holds the splits "
            f"{', '.join(within)}. Give {path / lone[0]} as the source."
        )
    if splits:
        apart = [*exclude, *(path / name for name in splits)]
        count_unread(path, [*tables.values()], apart, "image beside the splits")
    if not options.ignore_annotations:
        tables = layouts.without_false_classes(tables, fixed)
    first = next(iter(tables.values()))
    if (
        all([*table.kinds] == ["image"] for table in tables.values())
        and first.left_out[".csv file"]
    ):
        first.notes.append("There are no labels. If a .csv file has them, give that as the source.")
    for table in tables.values() if fixed is None else ():
        if "label" in table.values and not table.described_by:
            table.notes += layouts.doubts_of_folders(table)
    first.notes += layouts.doubts_of_splits(tables)
    return tables


def _among(table: Table, splits: Collection[Table]) -> Table:
    """With the classes of all the splits, so that each numbers them alike when opened alone."""
    if table.boxes and any(other.classes != table.classes for other in splits):
        table.number_by(union(other.classes for other in splits))
    return table


def _merged(tables: Sequence[Table]) -> Table:
    """Paths, and so keys, then start from the folder that all the sources are in."""
    first = tables[0]
    if len(tables) == 1:
        return first
    for table in tables:
        if _layout(table) != _layout(first):
            raise SourceError(
                f"{first.name} has {_layout(first)}, and {table.name} has {_layout(table)}. "
                "Only sources with the same fields can be merged."
            )
    root = Path(os.path.commonpath([table.root for table in tables]))
    prefixes = [os.path.join(*table.root.relative_to(root).parts, "") for table in tables]
    paths = {
        name: Strings.of(
            os.path.join(prefix, path)
            for prefix, table in zip(prefixes, tables, strict=True)
            for path in table.paths[name]
        )
        for name in first.paths
    }
    keys = next(iter(paths.values()))
    if (given := [as_given(str(t.root)) for t in tables]) != [str(t.root) for t in tables]:
        # Keys start from the folder that holds the archives, wherever they were unpacked.
        top = os.path.commonpath(given)
        keys = Strings.of(os.path.relpath(as_given(os.path.join(root, key)), top) for key in keys)
        prefixes = [os.path.join(*Path(each).relative_to(top).parts, "") for each in given]
    return Table(
        " and ".join(table.name for table in tables),
        root,
        keys,
        first.kinds,
        paths,
        {name: np.concatenate([table.values[name] for table in tables]) for name in first.values},
        first.classes,
        sum((table.left_out for table in tables), Counter[str]()),
        texts={n: Strings.of(chain(*(table.texts[n] for table in tables))) for n in first.texts},
        charset=first.charset,
        boxes=first.boxes and Boxes.joined([table.boxes for table in tables if table.boxes]),
        problems=Strings.of(chain(*(t.problems or [""] * len(t) for t in tables))),
        notes=[note for table in tables for note in table.notes],
        headings=next((table.headings for table in tables if table.headings), {}),
        origins=Origins.joined([t.origins.under(p) for t, p in zip(tables, prefixes, strict=True)]),
    )


def _layout(table: Table) -> str:
    shapes = {name: f"{v.dtype}{list(v.shape[1:]) or ''}" for name, v in table.values.items()}
    shapes |= dict.fromkeys(table.paths.keys() & {"text"}, "files of text")
    return ", ".join(f"{n} ({shapes.get(n, kind)})" for n, kind in sorted(table.kinds.items()))
