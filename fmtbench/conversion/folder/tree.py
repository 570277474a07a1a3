"""Which files a copy has."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from fmtbench.core.errors import SourceError, UsageError, cause
from fmtbench.core.manifest import COPY_RECORD, COPY_SKIPPED, is_copy, is_dataset
from fmtbench.core.strings import Strings
from fmtbench.sources.annotations.find import SUFFIXES
from fmtbench.sources.files.archives import located
from fmtbench.sources.files.walk import IMAGE_SUFFIXES, holds_an_image, is_litter, named_as_file
from fmtbench.sources.lists.grid import read_grid
from fmtbench.sources.lists.json_lines import read_json_lines
from fmtbench.sources.options import PathLike, SourceOptions
from fmtbench.sources.resolve import tables_of
from fmtbench.sources.samples.table import Table
from fmtbench.storage.unpacked import named_as_given

_OURS = (COPY_RECORD, COPY_SKIPPED)


@dataclass
class Tree:
    """Paths start at `top`, the folder that holds all that is copied."""

    top: Path
    # What was given, and where the files of a list lie. An absolute path into these is redirected.
    homes: list[str]
    pictures: Strings
    others: Strings
    # Each comes after the one that holds it. An empty one may have a class's number.
    folders: list[str]
    # Where each link to a folder of the copy leads.
    links: dict[str, str]
    left_out: Counter[str]
    # Of the names in an archive.
    charset: str | None

    def key_of(self, path: PathLike) -> str:
        return os.path.relpath(located(Path(path), self.charset), self.top)

    def places(
        self, paths: Sequence[PathLike], options: SourceOptions, copy: Path
    ) -> dict[str, Path]:
        """By each path that was given, what stands for it in the copy."""
        given = filter(None, (*paths, options.masks, options.root))
        return {str(path): copy / self.key_of(path) for path in given}

    def table(self, name: str) -> Table:
        """With a sample for each file. Pictures come last, so that a refusal comes early."""
        keys = Strings.of(chain(self.others, self.pictures))
        return Table(name, self.top, keys, {"file": "file"}, {"file": keys}, {})


@named_as_given()
def tree_of(given: Sequence[PathLike], options: SourceOptions, copy: Path) -> Tree:
    """All of each folder, and of a list or an annotation file, itself and the files it names."""
    given = (*given, *filter(None, [options.masks]))
    paths = [Path(os.path.abspath(located(Path(path), options.charset))) for path in given]
    options = replace(options, root=options.root and located(Path(options.root), options.charset))
    for path in (path for path in paths if not path.exists()):
        raise SourceError(f"{path} does not exist. Give a folder of images, or a list file.")
    folders, lists = [p for p in paths if p.is_dir()], [p for p in paths if not p.is_dir()]
    listed = [_named_by(path, options) for path in lists]
    homes = [*folders, *(path.parent for path in lists), *(h for own, _ in listed for h in own)]
    walk = _Walk(Path(os.path.commonpath(homes)), os.path.realpath(copy))
    if any(Path(os.path.realpath(home)).is_relative_to(walk.copy) for home in homes):
        raise UsageError(f"{copy} holds the source itself. Choose another output folder.")
    walk.claim(folders)
    for folder in folders:
        walk.enter(str(folder))
    for file in chain(map(str, lists), *(files for _, files in listed)):
        walk.add(file)
    if not walk.pictures:
        raise SourceError(f"{paths[0]} holds no images. Give a folder of them, or a list file.")
    keys = chain(walk.pictures, walk.others, walk.links)
    inner = {*map(os.path.dirname, keys), *walk.folders}
    inner |= {str(above) for folder in inner for above in Path(folder).parents}
    return Tree(
        walk.top,
        sorted({*map(str, homes)} - {"/"}),
        Strings.of(sorted(walk.pictures)),
        Strings.of(sorted(walk.others)),
        sorted(inner - {"", "."}),
        walk.links,
        walk.left_out,
        options.charset,
    )


def _named_by(path: Path, options: SourceOptions) -> tuple[list[Path], list[str]]:
    """The folders that its files are in, and those files."""
    if named_as_file(path.name):
        raise SourceError(f"{path} is one file. Give a folder of them, or a list file.")
    named: Iterable[tuple[Path, str]]
    described: Iterable[str] = ()
    if path.suffix.lower() in SUFFIXES:
        own = SourceOptions(root=options.root, charset=options.charset, lenient=True)
        tables = tables_of([path], own).values()
        named = [(t.root, key) for t in tables for keys in t.paths.values() for key in keys]
        described = [os.path.abspath(file) for table in tables for file in table.described_by]
    else:
        # What its other columns mean is the affair of the user's own code.
        read = read_json_lines if path.suffix.lower() in (".jsonl", ".ndjson") else read_grid
        grid = read(path, None if options.root is None else Path(options.root), options.charset)
        cells = (cell for each in grid.columns if each.holds_files for cell in each.cells if cell)
        named = [(grid.files.root, grid.files.path(cell)) for cell in cells]
    files = [os.path.abspath(os.path.join(root, key)) for root, key in named]
    files += filter(os.path.isfile, described)
    roots = {root for root, key in named if not os.path.isabs(key)}
    return [*roots, Path(os.path.commonpath([*map(os.path.dirname, files)]))], files


@dataclass
class _Walk:
    """Enters each real folder once, so that links cost no more than the files behind them."""

    top: Path
    # The real path of the copy itself.
    copy: str
    pictures: set[str] = field(default_factory=set)
    others: set[str] = field(default_factory=set)
    folders: set[str] = field(default_factory=set)
    links: dict[str, str] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    # By its real path, the path under which each folder is copied.
    _places: dict[str, str] = field(default_factory=dict)

    def _key(self, path: str) -> str:
        return path.removeprefix(str(self.top)).lstrip("/")

    def claim(self, folders: Iterable[Path]) -> None:
        self._places |= {os.path.realpath(folder): str(folder) for folder in folders}

    def add(self, path: str) -> None:
        suffix = os.path.splitext(path)[1].lower()
        is_picture = suffix in IMAGE_SUFFIXES or holds_an_image(path, suffix)
        (self.pictures if is_picture else self.others).add(self._key(path))

    def enter(self, start: str) -> None:
        waiting, linked = [start], list[str]()
        while waiting or linked:
            # Links wait, so that a folder is copied under its own name if it has one.
            folder = waiting.pop() if waiting else linked.pop()
            real = os.path.realpath(folder)
            if (place := self._places.setdefault(real, folder)) != folder:
                self.links[self._key(folder)] = os.path.relpath(place, os.path.dirname(folder))
            elif real == self.copy or (folder != start and self._is_left(folder, real)):
                del self._places[real]
            else:
                self.folders.add(self._key(folder))
                for entry in self._entries(folder):
                    (linked if entry.is_symlink() else waiting).append(entry.path)

    def _is_left(self, folder: str, real: str) -> bool:
        reasons = {
            "converted dataset": is_dataset(Path(folder)) or is_copy(Path(folder)),
            "hidden folder": os.path.basename(folder).startswith("."),
            "link loop": Path(os.path.realpath(self.top)).is_relative_to(real),
        }
        self.left_out.update([reason for reason in reasons if reasons[reason]][:1])
        return any(reasons.values())

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        """Adds its files, and returns its folders."""
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name, reverse=True)
        except OSError as error:
            raise SourceError(
                f"Cannot list {folder}: {cause(error)}. "
                "Make it a readable folder, or move it out of the source."
            ) from error
        inner = []
        for entry in (e for e in entries if not is_litter(e.name) and e.name not in _OURS):
            with suppress(OSError):  # A link that leads to itself.
                if entry.is_dir():
                    inner.append(entry)
                    continue
                # A broken link that is named as an image is a lost sample, to report by name.
                if entry.is_file() or (named_as_file(entry.name) and not os.path.exists(entry)):
                    self.add(entry.path)
                    continue
            self.left_out["broken link" if entry.is_symlink() else "special file"] += 1
        return inner
