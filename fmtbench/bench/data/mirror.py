"""Copies that have the source's own layout, for code that finds the files by itself."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.bench.data.copies import Copy
from fmtbench.bench.results.file import Variant
from fmtbench.bench.settings import RunSettings
from fmtbench.conversion.convert import convert
from fmtbench.conversion.folder.excerpt import excerpt
from fmtbench.conversion.folder.tree import tree_of
from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.formats import FOLDER
from fmtbench.sources.options import SourceOptions
from fmtbench.sources.samples.table import Table

# The options that are paths, and the others that a conversion to a folder takes.
_PLACES, _OPTIONS = ("masks", "root"), ("columns", "charset", "drawn_on")


@dataclass(frozen=True)
class Mirror:
    source: str
    options: dict[str, Any]
    # The folder that holds all of a copy.
    top: Path | None = None

    @classmethod
    def of(cls, settings: RunSettings) -> "Mirror":
        return cls(str(settings.source), settings.source_options)

    @property
    def places(self) -> dict[str, str]:
        """Within a copy, what stands for the source and for each option that is a path."""
        given = {"source": self.source} | {n: self.options[n] for n in _PLACES if n in self.options}
        return {name: os.path.relpath(path, self.top) for name, path in given.items()}

    def pictures(self) -> Table:
        """Whatever they are for. Nothing is asked of the layout."""
        tree = tree_of([self.source], SourceOptions(**self.options), Path(os.devnull))
        keys = tree.pictures
        return Table(self.source, tree.top, keys, {"image": "image"}, {"image": keys}, {})

    def excerpt(self, kept: Iterable[str], dropped: Iterable[str], top: Path) -> "Mirror":
        options = SourceOptions(**self.options)
        return self._at(top, excerpt(self.source, options, kept, dropped, top))

    def converted(self, out: Path, variant: Variant, fit: str) -> tuple["Mirror", float]:
        """With the seconds that it took."""
        options = {n: value for n, value in self.options.items() if n in _PLACES + _OPTIONS}
        result = convert(self.source, out, formats=FOLDER, fit=fit, **variant._asdict(), **options)
        return self._at(out / FOLDER, result.copied), result.seconds

    def _at(self, top: Path, places: dict[str, Path]) -> "Mirror":
        moved = {n: str(places[str(path)]) for n, path in self.options.items() if n in _PLACES}
        return Mirror(str(places[self.source]), self.options | moved, top)

    def as_copy(self, copy: Copy, data: Path, seconds: float | None = None) -> Copy:
        assert self.top is not None
        folder = str(self.top.relative_to(data))
        return replace(copy, folder=folder, places=self.places, conversion_seconds=seconds)


def files_of(table: Table) -> list[str]:
    return [os.path.abspath(table.path(n, i)) for n in table.paths for i in range(len(table))]


def is_listed(table: Table, settings: RunSettings) -> bool:
    """Whether code that reads the source needs more of it than the samples' own files."""
    return settings.source is not None and bool(
        table.described_by or os.path.isfile(settings.source)
    )


def in_order_of(table: Table, like: Table, top: Path) -> Table:
    """The samples of a copy as its original has them, with paths that start at `top`."""
    rows = defaultdict[str, list[int]](list)
    for row, key in reversed([*enumerate(table.keys)]):
        # A key that is a whole path has another start in the copy.
        rows[key.removeprefix(str(top))].append(row)

    def row_of(key: str) -> int:
        ends = (key[at:] for at in range(len(key)) if at == 0 or key[at] == "/")
        found = next((rows[end] for end in ends if rows.get(end)), None)
        if found is None:
            raise SourceError(f"A copy of {like.name} has no {key}, so it cannot be measured.")
        return found.pop()

    table = table.take(np.array([*map(row_of, like.keys)]))
    paths = {
        name: Strings.of(os.path.relpath(table.path(name, i), top) for i in range(len(table)))
        for name in table.paths
    }
    return replace(table, root=top, paths=paths)
