"""What a copy was asked for."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from fmtbench.core.schema import Resize


class UntrueError(Exception):
    """Why a file would be wrong in the copy. The caller knows the file."""


@dataclass(frozen=True)
class CopySettings:
    """All that shapes a copy's files. Paths start at its top."""

    resize: Resize | None
    # "original" keeps each file's own.
    encoding: str
    quality: int | None
    skip_errors: bool
    as_is: tuple[str, ...] = ()
    masks: str | None = None
    root: str | None = None
    columns: str | None = None
    charset: str | None = None
    drawn_on: str | None = None

    @property
    def cuts(self) -> bool:
        """Whether even shares of an image would change."""
        return self.resize is not None and self.resize.fit in ("crop", "pad")

    def leaves(self, key: str) -> bool:
        """Whether a pattern names this file or a folder above it, by its path or its name."""
        paths = (PurePosixPath(key), *PurePosixPath(key).parents[:-1]) if self.as_is else ()
        names = [name for path in paths for name in (str(path), path.name)]
        return any(name == each or fnmatchcase(name, each) for each in self.as_is for name in names)
