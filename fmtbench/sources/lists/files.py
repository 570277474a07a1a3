"""The files that the cells of a list name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from fmtbench.core.errors import SourceError
from fmtbench.sources.files.walk import Walk, named_as_file, stem_of

_FOLDERS_BESIDE, _FOLDERS_BELOW = 64, 5000


@dataclass(frozen=True)
class Files:
    root: Path
    # For a list that gives names or ids in place of paths: the files that each could be.
    by_name: Mapping[str, list[str]] = field(default_factory=dict)

    def path(self, cell: str) -> str:
        """As it is opened: relative to the root, or absolute."""
        if self.by_name:
            return (self._named(cell) or [cell])[0]
        doubtful = "\\" in cell or cell.startswith("/") or not cell.isascii()
        if doubtful and not os.path.isfile(os.path.join(self.root, cell)):
            slashed = re.sub(r"\\+", "/", cell)
            # Caffe's lists often begin with a slash, and macOS decomposes the accents of names.
            others = (normalize(form, slashed) for form in ("NFC", "NFD"))
            spellings = (slashed, slashed.lstrip("/"), slashed.replace("\xa0", " "), *others)
            cell = next((s for s in spellings if os.path.isfile(self.root / s)), slashed)
        return cell.removeprefix("./")

    def _named(self, cell: str) -> list[str]:
        """The whole path of another machine, as Label Studio's lists have, is known by its end."""
        steps = re.split(r"[/\\]", normalize("NFC", cell))
        is_whole = len(steps) > 1 and re.fullmatch("|[A-Za-z]:", steps[0])
        ends = ("/".join(steps[start:]) for start in ((-2, -1) if is_whole else (0,)))
        return next(filter(None, map(self.by_name.get, ends)), [])

    def exists(self, cell: str) -> bool:
        return bool(cell) and os.path.isfile(os.path.join(self.root, self.path(cell)))

    def is_file(self, cell: str) -> bool:
        return named_as_file(cell) or self.exists(cell)

    def doubt(self, cell: str) -> str:
        """Why this names more than one file, or nothing."""
        both = self._named(cell)[:2] if self.by_name else []
        advice = "Give the list's own folder of images with --root, or write whole paths"
        return f"{cell!r} could be {' or '.join(both)}. {advice}" * (len(both) > 1)


def places(path: Path, root: Path | None) -> Iterator[list[Files]]:
    """Where a list's files could be, from the likeliest places to the least likely."""
    if root is not None and not root.is_dir():
        raise SourceError(f"The root {root} is not a folder. Give the folder that paths start in.")
    start = Path(os.path.abspath(root or path.parent))
    yield [Files(start)]
    if root is None:
        yield [*map(Files, sorted(islice(filter(os.path.isdir, start.iterdir()), _FOLDERS_BESIDE)))]
        yield [Files(Path.cwd())]
    by_name, walk, folders = defaultdict(list), Walk(start), [""]
    for folder in folders:
        # A list may lie in a home folder, which is too large to search and not all readable.
        is_readable = os.access(start / folder, os.R_OK | os.X_OK)
        if root is None and (len(folders) > _FOLDERS_BELOW or not is_readable):
            return
        files, inner = walk.entries(folder)
        folders += inner
        for file in files:
            parts = normalize("NFC", file).split("/")
            for name in {parts[-1], "/".join(parts[-2:]), "/".join(parts)}:
                for key in {name, stem_of(name)}:
                    by_name[key].append(file)
    yield [Files(start, dict(by_name))]
