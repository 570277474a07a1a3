"""The one answer to "what is this path?"."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from fmtbench.core.errors import UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.core.urls import Place, place_of
from fmtbench.formats.discovery.find import ForeignFiles, foreign_splits
from fmtbench.sources.resolve import PathLike
from fmtbench.sources.walk import Walk
from fmtbench.storage.stores import store_at


@dataclass(frozen=True)
class Contents:
    """With neither, the paths are image folders or list files."""

    converted: Sequence[Place] = ()
    # Another tool's files, by the name of each split, or by "" where there are none.
    foreign: dict[str, ForeignFiles] = field(default_factory=dict)


def identify(paths: Sequence[PathLike], charset: str | None, search: bool = True) -> Contents:
    """`search` also looks for converted datasets further down, as in the output of `convert`."""
    for place in map(place_of, paths):
        found = store_at(place).datasets(search)
        if found and (found == [place] or not _is_source_of(Path(place), Path(found[0]))):
            if len(paths) > 1:
                raise UsageError(f"{place} is already converted, so it must be the only source.")
            return Contents(converted=found)
    return Contents(foreign=foreign_splits(paths, charset))


def _is_source_of(folder: Path, inside: Path) -> bool:
    """Whether it is a folder of images that merely has its own output inside it."""
    half = -(-Manifest.read(inside).count // 2)
    return sum(1 for _ in islice(Walk(folder).files(""), half)) == half
