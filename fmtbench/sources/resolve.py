"""From paths and options to a table for each split."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.strings import Strings
from fmtbench.sources.classes import Classes, class_names, renumbered, union
from fmtbench.sources.folder import scan_folder, splits_in
from fmtbench.sources.lists.table import read_list
from fmtbench.sources.masks import with_masks
from fmtbench.sources.table import Table
from fmtbench.sources.walk import Walk, named_as_file

PathLike = str | os.PathLike[str]
# For another tool's dataset: our name of each field, and theirs.
FieldMap = str | Mapping[str, str]


@dataclass(frozen=True)
class SourceOptions:
    classes: Classes | None = None
    columns: str | None = None
    masks: PathLike | None = None
    root: PathLike | None = None
    charset: str | None = None
    fields: FieldMap | None = None


def tables_of(
    paths: Sequence[PathLike], options: SourceOptions, exclude: Collection[Path] = ()
) -> dict[str, Table]:
    """By the name of each split, or by "" where there are none. All share one class mapping."""
    fixed = None if options.classes is None else class_names(options.classes, options.charset)
    exclude = [*exclude, *([Path(options.masks)] if options.masks else [])]
    sources = [_splits(Path(path), options, fixed, exclude) for path in paths]
    if len({"" in splits for splits in sources}) > 1:
        raise SourceError(
            "Some of these sources have splits and some do not. Give each split's folders."
        )
    tables = [table for splits in sources for table in splits.values()]
    classes = fixed or union(table.classes for table in tables)
    if not fixed and classes and any("label" in t.values and not t.classes for t in tables):
        raise SourceError(
            "Some of these sources name their classes and some number them. "
            "Say what the numbers mean with --classes."
        )
    for table in tables:
        if classes and "label" in table.values:
            labels = renumbered(
                table.values["label"], table.classes, classes, table.name, table.keys
            )
            table.values = table.values | {"label": labels}
        table.classes = classes
    names = dict.fromkeys(name for splits in sources for name in splits)
    return {name: _merged([splits[name] for splits in sources if name in splits]) for name in names}


def _splits(
    path: Path, options: SourceOptions, fixed: list[str] | None, exclude: Collection[Path]
) -> dict[str, Table]:
    if not path.exists():
        raise SourceError(f"{path} does not exist. Give a folder of images, or a list file.")
    if options.fields is not None:
        raise UsageError(f"--fields is for another tool's dataset, and {path} is not one.")
    if not path.is_dir():
        if named_as_file(path.name):
            raise SourceError(f"{path} is one file. Give a folder of them, or a list file.")
        root = None if options.root is None else Path(options.root)
        tables = {"": read_list(path, options.columns, root, options.charset)}
    elif options.columns is not None or options.root is not None:
        raise UsageError(f"--columns and --root describe a list file, and {path} is a folder.")
    else:
        walk = Walk(Path(os.path.abspath(path)), exclude)
        loose, folders = walk.entries("")
        are_classes = fixed is not None and set(folders) <= set(fixed)
        splits = [] if are_classes else splits_in(path, exclude)
        tables = {name: scan_folder(path / name, exclude) for name in splits or [""]}
        lone = tables[""].classes if not splits and fixed is None else []
        if len(lone) == 1 and (inner := splits_in(path / lone[0], exclude)):
            raise SourceError(
                f"{path} has all its images in {lone[0]!r}, which holds the splits "
                f"{', '.join(inner)}. Give {path / lone[0]} as the source."
            )
        if splits:
            beside = {
                "image beside the splits": len(loose),
                "folder with no images": len(folders) - len(splits),
            }
            tables[splits[0]].left_out += walk.left_out + Counter(beside)
    if options.masks is None:
        return tables
    masks = Path(options.masks)
    return {
        name: with_masks(table, masks / name if (masks / name).is_dir() else masks)
        for name, table in tables.items()
    }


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
    return Table(
        " and ".join(table.name for table in tables),
        root,
        next(iter(paths.values())),
        first.kinds,
        paths,
        {name: np.concatenate([table.values[name] for table in tables]) for name in first.values},
        first.classes,
        sum((table.left_out for table in tables), Counter[str]()),
    )


def _layout(table: Table) -> str:
    shapes = {name: f"{v.dtype}{list(v.shape[1:]) or ''}" for name, v in table.values.items()}
    return ", ".join(f"{n} ({shapes.get(n, kind)})" for n, kind in sorted(table.kinds.items()))
