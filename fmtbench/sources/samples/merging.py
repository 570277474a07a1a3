"""Several tables as one."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from fmtbench.core.coco import extras_among
from fmtbench.core.columns import Array
from fmtbench.core.errors import SourceError
from fmtbench.core.origins import Origins
from fmtbench.core.strings import Strings
from fmtbench.sources.samples.boxes import Boxes
from fmtbench.sources.samples.table import Table
from fmtbench.storage.unpacked import as_given


def merged(tables: Sequence[Table]) -> Table:
    """Paths, and so keys, then start from the folder that all the sources are in."""
    if not all(extras := [extras_among(table.kinds) for table in tables]) and any(extras):
        tables = [table.without(*own) for table, own in zip(tables, extras, strict=True)]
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
    common = set.intersection(*({*table.columns} for table in tables))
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
        doubts=[doubt for table in tables for doubt in table.doubts],
        columns={n: _joined([t.columns[n] for t in tables]) for n in first.columns if n in common},
        headings=next((table.headings for table in tables if table.headings), {}),
        origins=Origins.joined([t.origins.under(p) for t, p in zip(tables, prefixes, strict=True)]),
    )


def _layout(table: Table) -> str:
    shapes = {name: f"{v.dtype}{list(v.shape[1:]) or ''}" for name, v in table.values.items()}
    shapes |= dict.fromkeys(table.paths.keys() & {"text"}, "files of text")
    return ", ".join(f"{n} ({shapes.get(n, kind)})" for n, kind in sorted(table.kinds.items()))


def _joined(parts: Sequence[Array | Strings]) -> Array | Strings:
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    return (
        np.concatenate(arrays) if len(arrays) == len(parts) else Strings.of(map(str, chain(*parts)))
    )
