"""Finding the images under a folder."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fmtbench.core.errors import SourceError, cause
from fmtbench.core.manifest import MANIFEST

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".bmp", ".dib"}
    | {".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k"}
)
ARRAY_SUFFIX = ".npy"
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}


def is_litter(name: str) -> bool:
    """What operating systems and editors leave behind."""
    return name.lower() in _LITTER or name.startswith(("._", ".DS_Store", ".ipynb_", ".fmtbench"))


def is_array(path: str) -> bool:
    return path.lower().endswith(ARRAY_SUFFIX)


class Walk:
    """Lists files in a fixed order, follows links, and counts what it leaves out."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.left_out: Counter[str] = Counter()

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        """The sample files and the folders directly in `folder`, each relative to the root."""
        files, folders = list[str](), list[str]()
        try:
            with os.scandir(self.root / folder) as entries:
                for entry in entries:
                    if entry.name == MANIFEST and folder:
                        self.left_out["converted dataset"] += 1
                        return [], []
                    if not is_litter(entry.name):
                        found = {"file": files, "folder": folders}.get(self._sort(entry))
                        if found is not None:
                            found.append(f"{folder}/{entry.name}" if folder else entry.name)
        except OSError as error:
            raise SourceError(
                f"Cannot list {self.root / folder}: {cause(error)}. "
                "Make it readable, or move it out of the source."
            ) from error
        return sorted(files), sorted(folders)

    def files(self, folder: str) -> Iterator[str]:
        files, folders = self.entries(folder)
        yield from files
        for inner in folders:
            yield from self.files(inner)

    def _sort(self, entry: os.DirEntry[str]) -> str:
        suffix = os.path.splitext(entry.name)[1].lower()
        named_as_sample = suffix in IMAGE_SUFFIXES or suffix == ARRAY_SUFFIX
        linked = entry.is_symlink()
        if linked and not os.path.exists(entry.path):
            # One named as an image is a lost sample, which the conversion reports by name.
            return "file" if named_as_sample else self._leave("broken link")
        if entry.is_dir():
            if entry.name.startswith("."):
                return self._leave("hidden folder")
            return self._leave("link loop") if linked and self._loops(entry.path) else "folder"
        if entry.is_file() and (named_as_sample or _holds_an_image(entry.path, suffix)):
            return "file"
        return self._leave(f"{suffix} file" if suffix else "file with no extension")

    def _loops(self, link: str) -> bool:
        """Whether the link leads to, or above, a folder on the way down to it."""
        target = os.path.realpath(link)
        passed = (p for p in Path(link).parents if p.is_relative_to(self.root))
        return any(Path(os.path.realpath(folder)).is_relative_to(target) for folder in passed)

    def _leave(self, reason: str) -> str:
        self.left_out[reason] += 1
        return ""


def _holds_an_image(path: str, suffix: str) -> bool:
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
