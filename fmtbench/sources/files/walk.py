"""Finding the images under a folder."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from fmtbench.core.errors import SourceError, cause
from fmtbench.core.manifest import is_copy, is_dataset

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".bmp", ".dib"}
    | {".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k"}
)
CONTAINER_SUFFIXES = (".npz", ".nii", ".nii.gz")
ARRAY_SUFFIXES = (".npy", *CONTAINER_SUFFIXES)
_SUFFIXES = (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES)
# Links that lead to one folder. Folders that each link twice to the next double at every level.
_MOST_LINKS = 16
_LITTER_PREFIXES = ("._", ".DS_Store", ".ipynb_checkpoints", ".fmtbench")
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}


def is_litter(name: str) -> bool:
    """What operating systems and editors leave behind."""
    return name.lower() in _LITTER or name.startswith(_LITTER_PREFIXES)


def is_empty(folder: Path) -> bool:
    """But for litter. A folder that fmtbench is working in is not empty."""
    return all(is_litter(name) and not name.startswith(".fmtbench") for name in os.listdir(folder))


def is_array(path: str) -> bool:
    return path.lower().endswith(ARRAY_SUFFIXES)


def named_as_file(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def stem_of(path: str) -> str:
    return os.path.splitext(path.removesuffix(".gz"))[0]


@contextmanager
def naming_unreadable() -> Iterator[None]:
    """Any look for a file inside a folder that is closed to this user raises."""
    try:
        yield
    except PermissionError as error:
        path = Path(os.fsdecode(error.filename or "."))
        closed = next(filter(os.path.lexists, (path, *path.parents)), path)
        advice = "Make it readable, or move it out of the source."
        raise SourceError(f"Cannot read {closed}: {cause(error)}. {advice}") from error


class Walk:
    """Lists files in a fixed order, follows links, and counts what it leaves out."""

    def __init__(
        self, root: Path, exclude: Collection[Path] = (), known: Collection[str] = ()
    ) -> None:
        """It passes over the folders in `exclude`, and the files whose whole paths are `known`."""
        self.root, self._known = root, known
        self.left_out: Counter[str] = Counter()
        # If it is made a list, it gets the whole path of each file that is left out.
        self.others: list[str] | None = None
        self._links = defaultdict[str, set[str]](set)
        self._excluded = {os.path.realpath(path) for path in exclude}

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        """The sample files and the folders directly in `folder`, each relative to the root."""
        found: dict[str, list[str]] = {"file": [], "folder": [], "": []}
        for kind, path in self._listed(folder):
            found[kind].append(path)
        return sorted(found["file"]), sorted(found["folder"])

    def _listed(self, folder: str) -> Iterator[tuple[str, str]]:
        try:
            with os.scandir(self.root / folder) as entries:
                for entry in entries:
                    if not is_litter(entry.name) and entry.path not in self._known:
                        yield self._sort(entry), f"{folder}/{entry.name}" if folder else entry.name
        except OSError as error:
            raise SourceError(
                f"Cannot list {self.root / folder}: {cause(error)}. "
                "Make it a readable folder, or move it out of the source."
            ) from error

    def has_files(self, folder: str) -> bool:
        """It stops at the first, where listing a large folder would take long."""
        listed = self._listed(folder)
        return any(kind == "file" or (kind and self.has_files(path)) for kind, path in listed)

    def files(self, folder: str) -> Iterator[str]:
        files, folders = self.entries(folder)
        yield from files
        for inner in folders:
            yield from self.files(inner)

    def _sort(self, entry: os.DirEntry[str]) -> str:
        """Whether it is a "file" to take, a "folder" to enter, or "" to leave."""
        suffix = os.path.splitext(entry.name)[1].lower()
        named_as_sample = suffix in IMAGE_SUFFIXES or is_array(entry.name)
        linked = entry.is_symlink()
        if linked and not os.path.exists(entry.path):
            if not named_as_sample and _is_closed(entry.path):
                raise SourceError(
                    f"Cannot follow {entry.path}: Permission denied. Make it readable."
                )
            # One named as an image is a lost sample, which the conversion reports by name.
            return "file" if named_as_sample else self._leave("broken link")
        if entry.is_dir():
            if os.path.realpath(entry.path) in self._excluded:
                return ""
            if is_dataset(Path(entry.path)) or is_copy(Path(entry.path)):
                return self._leave("converted dataset")
            if entry.name.startswith("."):
                return self._leave("hidden folder")
            return self._follow(entry.path) if linked else "folder"
        if entry.is_file() and (named_as_sample or holds_an_image(entry.path, suffix)):
            return "file"
        if self.others is not None:
            self.others.append(entry.path)
        return self._leave(f"{suffix} file" if suffix else "file with no extension")

    def _follow(self, link: str) -> str:
        """Unless the link leads to, or above, a folder on the way down to it."""
        target = os.path.realpath(link)
        passed = (p for p in Path(link).parents if p.is_relative_to(self.root))
        if any(Path(os.path.realpath(folder)).is_relative_to(target) for folder in passed):
            return self._leave("link loop")
        self._links[target].add(link)
        if len(self._links[target]) > _MOST_LINKS:
            raise SourceError(
                f"In {self.root}, links lead to {target} in more than the limit of {_MOST_LINKS} "
                "ways, and each would repeat its images. Remove the links."
            )
        return "folder"

    def _leave(self, reason: str) -> str:
        self.left_out[reason] += 1
        return ""


def _is_closed(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def holds_an_image(path: str, suffix: str) -> bool:
    """Downloads often lack their extension. Annotation files come by the million: skip those."""
    if suffix in (".txt", ".xml", ".json", ".csv"):
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(12)
    except OSError:
        return False
    signatures = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a")
    return start.startswith(signatures) or start[8:] in (b"WEBP", b"avif")
