"""The copies that are loose files."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fmtbench.bench.data.copies import Copy
from fmtbench.bench.data.mirror import files_of
from fmtbench.core.columns import Array
from fmtbench.core.schema import Fields
from fmtbench.core.strings import Strings
from fmtbench.sources.samples.table import Table


def copy_files(table: Table, root: Path, keep_names: bool) -> Table:
    """Files go into as many folders as they came from.

    They get plain names of the run's own, unless the user's loader is to find them.
    """
    paths = {}
    for name in table.paths:
        sources = [table.path(name, index) for index in range(len(table))]
        parents = {path: n for n, path in enumerate(sorted({*map(os.path.dirname, sources)}))}
        targets = [f"{name}/{parents[os.path.dirname(path)]}/{n}" for n, path in enumerate(sources)]
        if keep_names and all(map(_is_within, table.paths[name])):
            targets = [*table.paths[name]]
        for parent in {*map(os.path.dirname, targets)}:
            (root / parent).mkdir(parents=True, exist_ok=True)
        for source, target in sorted(zip(sources, targets, strict=True)):
            shutil.copyfile(source, root / target)
        paths[name] = Strings.of(targets)
    return replace(table, root=root, paths=paths)


def _is_within(path: str) -> bool:
    return not os.path.isabs(path) and ".." not in Path(path).parts


def sizes_of(files: Iterable[str]) -> tuple[int, int]:
    """The space that they take, and their bytes."""
    found = [*map(os.stat, files)]
    return sum(max(s.st_size, s.st_blocks * 512) for s in found), sum(s.st_size for s in found)


def loose_copy(planned: Copy, table: Table, fields: Fields, checksums: Array) -> Copy:
    on_disk, total = sizes_of(files_of(table))
    return replace(
        planned,
        folder=planned.folder or table.root.name,
        checksums=checksums,
        bytes_on_disk=on_disk,
        sample_bytes=total / len(table),
        table=replace(table, mean_bytes=total / len(table)),
        fields=fields,
    )
