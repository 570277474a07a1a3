"""The one answer to "what is this path?", down to the files of each split."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path

from braceexpand import braceexpand

from fmtbench.core.errors import SourceError, UsageError, cause
from fmtbench.core.manifest import Manifest, is_dataset
from fmtbench.core.text import pattern_for
from fmtbench.core.urls import Place, place_of
from fmtbench.formats import load
from fmtbench.formats.discovery.recognise import (
    format_of,
    is_metadata,
    reading,
    refuse_known_kinds,
)
from fmtbench.formats.grouping import natural
from fmtbench.sources.annotations.find import SUFFIXES
from fmtbench.sources.files.archives import is_packed_folder
from fmtbench.sources.files.lines import at_line, read_lines
from fmtbench.sources.files.walk import (
    Walk,
    holds_an_image,
    is_litter,
    named_as_file,
    naming_unreadable,
)
from fmtbench.sources.options import PathLike
from fmtbench.sources.roles import role_in
from fmtbench.sources.splits import in_order, split_of, splits_of
from fmtbench.storage.stores import store_at

MOST_FILES = 100_000
# A folder is one of images once this many have been seen, or if it has as many as other files.
_ENOUGH_IMAGES = 64

Part = tuple[str, Path]


@dataclass(frozen=True)
class ForeignFiles:
    format: str
    paths: list[Path]
    # The other files of its folder, counted by their kind.
    left_out: Counter[str] = field(default_factory=Counter)

    @property
    def pattern(self) -> str:
        """One that opens these files and no other part."""
        names = [*map(str, self.paths)]
        pattern = pattern_for(names)
        others = {*glob.glob(pattern)} - {*names}
        return "{" + ",".join(names) + "}" if any(format_of(Path(n)) for n in others) else pattern


@dataclass(frozen=True)
class Contents:
    """With neither, the paths are image folders or list files."""

    converted: Sequence[Place] = ()
    # Another tool's files, by the name of each split, or by "" where there are none.
    foreign: dict[str, ForeignFiles] = field(default_factory=dict)


@naming_unreadable()
def identify(paths: Sequence[PathLike], charset: str | None, search: bool = True) -> Contents:
    """`search` also looks for converted datasets further down, as in the output of `convert`."""
    for place in map(place_of, paths):
        found = store_at(place).datasets(search)
        if found and (found == [place] or not _is_source_of(Path(place), Path(found[0]))):
            if len(paths) > 1:
                raise UsageError(f"{place} is already converted, so it must be the only source.")
            return Contents(converted=found)
    return Contents(foreign=_foreign_splits(paths, charset))


def _is_source_of(folder: Path, inside: Path) -> bool:
    """Whether it is a folder of images that merely has its own output inside it."""
    half = -(-Manifest.read(inside).count // 2)
    return sum(1 for _ in islice(Walk(folder).files(""), half)) == half


def _foreign_splits(paths: Sequence[PathLike], charset: str | None) -> dict[str, ForeignFiles]:
    """By the name of each split, or by "" where there are none. Empty for any other source."""
    each = [_parts(Path(path), charset) for path in paths]
    if not any(each):
        return {}
    for path in (path for path, parts in zip(paths, each, strict=True) if not parts):
        raise SourceError(f"{path} is not a dataset like the other sources. Convert it by itself.")
    parts = list(dict.fromkeys(part for parts in each for part in parts))
    name, first = parts[0]
    for other, path in (part for part in parts if part[0] != name):
        raise SourceError(
            f"{first} is {name} and {path} is {other}. Give the files of one dataset, with a "
            "pattern such as 'shards/*.tar'."
        )
    files, given = [path for _, path in parts], Path(paths[0])
    if is_folder := len(paths) == 1 and given.is_dir() and not format_of(given):
        _require_one_configuration(given, files)
    elif len(files) == 1 and os.path.lexists(given):
        with reading(given, name):
            files = load(name).scanner.with_siblings(files[0]) + _companions(files[0], name)
        return {"": ForeignFiles(name, files)}
    splits = {split: ForeignFiles(name, own) for split, own in _by_split(files, is_folder).items()}
    if is_folder:
        scanner = load(name).scanner
        read = {str(file) for path in files for file in (path, *scanner.files(path))}
        read |= {os.path.dirname(file) for file in read}  # An LMDB is known by a file in it.
        others = (Path(file) for file in _entries(given, set()) if file not in read)
        kinds = (f"{file.suffix.lower() or file.name} file" for file in others)
        next(iter(splits.values())).left_out.update(kinds)
    return splits


def _companions(path: Path, name: str) -> list[Path]:
    """`train_y.h5` has the labels of `train_x.h5`."""
    role, rest = role_in(path.name)
    beside = sorted(path.parent.iterdir()) if role == "image" else []
    alike = (file for file in beside if role_in(file.name) in (("label", rest), ("mask", rest)))
    return [file for file in alike if format_of(file) == (name, file)]


def _require_one_configuration(folder: Path, files: list[Path]) -> None:
    """Hugging Face keeps each version of a dataset in a folder of its own, with all its splits."""
    homes = set[Path]()
    for path in (file.relative_to(folder) for file in files):
        if not split_of(path.as_posix()):
            return
        homes.add(Path(*takewhile(lambda step: not split_of(step) and "=" not in step, path.parts)))
    if len(homes) > 1 and Path() not in homes:
        first, second, *_ = (folder / home for home in sorted(homes))
        raise SourceError(
            f"{first} and {second} each hold a dataset with its splits. Give {first} as the "
            "source, or any other of them, or give several to join them."
        )


def _parts(path: Path, charset: str | None) -> list[Part]:
    if not os.path.lexists(path):
        return _of_pattern(str(path)) if re.search(r"[*?[{]", str(path)) else []
    if is_packed_folder(path):
        return []
    if part := format_of(path):
        return [part]
    if path.is_dir():
        return _of_folder(path)
    if path.is_file() and not named_as_file(path.name):
        refuse_known_kinds(path)
    return _of_list(path, charset)


def _of_pattern(pattern: str) -> list[Part]:
    # braceexpand would make all of a range before giving its first name.
    counts = [abs(int(b) - int(a)) for a, b in re.findall(r"(\d{1,20})\.\.-?(\d{1,20})", pattern)]
    try:
        wide = max(counts, default=0) > MOST_FILES
        names = [] if wide else [*islice(braceexpand(pattern), MOST_FILES + 1)]
    except ValueError:  # Its braces do not pair, so it is only a name.
        return []
    if wide or len(names) > MOST_FILES:
        raise SourceError(f"{pattern} names more than the limit of {MOST_FILES:,} files.")
    paths = []
    for name in names:
        matched = [name] if os.path.exists(name) else glob.glob(name)
        if not matched:
            raise SourceError(f"{name} does not exist. Check the pattern {pattern}.")
        paths += sorted(map(Path, matched), key=natural)
    if len(names) == 1 and not any(map(format_of, paths[:_ENOUGH_IMAGES])):
        raise SourceError(f"{pattern} matches no dataset. For images, give their folder.")
    own = [path for path in paths if path.name[:1] != "_"] or paths
    return _recognised(own) if len(names) == 1 else [*map(_required, paths)]


def _required(path: Path) -> Part:
    if part := format_of(path):
        return part
    refuse_known_kinds(path)
    try:
        with open(path, "rb") as file:
            problem = "does not begin as a dataset's file does" if file.read(1) else "is empty"
    except OSError as error:
        problem = f"cannot be read: {cause(error)}"
    raise SourceError(f"{path} {problem}. If it is one, restore it. If not, leave it out.")


def _recognised(paths: list[Path]) -> list[Part]:
    """Notes and indexes are passed over, but not a shard that has lost its beginning."""
    kinds = {path: format_of(path) for path in paths if not is_metadata(path)}
    families = {_family(path) for path, part in kinds.items() if part}
    names = {part[0] for part in kinds.values() if part}
    for path in (path for path, part in kinds.items() if not part and _family(path) in families):
        if path.is_dir() or not all(load(name).is_empty_shard(path) for name in names):
            _required(path)
    parts = [part for part in kinds.values() if part]
    # img2dataset writes a table of what it fetched beside each shard.
    stems = Counter(path.with_suffix("") for _, path in parts)
    return [
        p for p in parts if not (load(p[0]).describes_others and stems[p[1].with_suffix("")] > 1)
    ]


def _family(path: Path) -> str:
    return re.sub(r"\d+", "", path.name)


def _of_folder(folder: Path) -> list[Part]:
    others, images = list[Path](), 0
    # A .npz file may be a sample, or a mean or an index that lies beside shards.
    for path in (path for path in _entries(folder, set()) if not path.endswith(".npz")):
        if named_as_file(path) or holds_an_image(path, os.path.splitext(path)[1].lower()):
            if (images := images + 1) == _ENOUGH_IMAGES:
                return []
        elif len(others) < MOST_FILES:
            others.append(Path(path))
        else:
            return []
    # As in pyarrow, what begins with _ is a writer's own: `_metadata`, `_temporary/`, `_SUCCESS`.
    others = [p for p in others if not any(s[0] == "_" for s in p.relative_to(folder).parts)]
    if sum(format_of(path) is not None for path in others) <= images:
        return []
    return _recognised(sorted(others, key=natural))


def _entries(folder: Path, entered: set[str]) -> Iterator[str]:
    """Files, and the folders that are one part each."""
    if (real := os.path.realpath(folder)) in entered:
        return
    entered.add(real)
    try:
        entries = os.scandir(folder)
    except OSError:  # Scanning it for images reports this.
        return
    with entries:
        for entry in entries:
            if is_litter(entry.name) or entry.name.startswith("."):
                continue
            if entry.is_file() or (entry.is_dir() and format_of(Path(entry.path))):
                yield entry.path
            elif entry.is_dir() and not is_dataset(Path(entry.path)):
                yield from _entries(Path(entry.path), entered)


def _of_list(path: Path, charset: str | None) -> list[Part]:
    """Caffe's list of HDF5 files, whose paths start wherever Caffe was run."""
    parts: list[Part] = []
    try:
        lines = (
            [*islice(read_lines(path, charset), MOST_FILES)] if _names_hdf5(path, charset) else []
        )
    except OSError:
        return []
    for number, line in lines:
        name = line.strip().strip(",;\t").strip("\"'").replace("\\", "/")
        if not name or name.startswith("#") or not (parts or _HDF5_NAME.search(line)):
            continue
        places = (path.parent / name, Path(name), path.parent / Path(name).name)
        if (found := next((place for place in places if os.path.isfile(place)), None)) is None:
            raise at_line(path, number, f"there is no {name!r}. Correct it, or remove the line.")
        parts.append(_required(found))
    return parts


_HDF5_NAME = re.compile(r"""\.(h5|hdf5?|he5)["']?[\s,;]*$""", re.IGNORECASE)


def _names_hdf5(path: Path, charset: str | None) -> bool:
    if named_as_file(path.name) or path.suffix.lower() in SUFFIXES or not path.is_file():
        return False
    return any(_HDF5_NAME.search(line) for _, line in islice(read_lines(path, charset), 8))


def _by_split(paths: list[Path], strict: bool) -> dict[str, list[Path]]:
    """Without `strict`, files are one dataset unless some are of one split and some of another."""
    splits = defaultdict[str, list[Path]](list)
    top = os.path.commonpath([os.path.abspath(path.parent) for path in paths])
    for split, path in zip(
        splits_of([os.path.relpath(path, top) for path in paths]), paths, strict=True
    ):
        splits[split].append(path)
    if len(splits.keys() - (set() if strict else {""})) <= 1:
        return {"": paths}
    if "" in splits:
        named_one = next(own[0] for split, own in splits.items() if split)
        raise SourceError(
            f"{named_one} is named as a split, and {splits[''][0]} is not. Give the files of one "
            "dataset, with a pattern such as 'shards/train-*'."
        )
    return {split: splits[split] for split in in_order(splits)}


def other_splits(found: ForeignFiles) -> dict[str, ForeignFiles]:
    """All the splits of the folder of which these files are one, if there is such a folder."""
    own = {*map(os.path.abspath, found.paths)}
    first = Path(min(own))
    for named in (path for path in (first, *first.parents[:2]) if split_of(path.name)):
        with suppress(SourceError):
            splits = _foreign_splits([named.parent], None)
            if any(own == {*map(str, each.paths)} for each in splits.values()):
                return splits
        break
    return {}
