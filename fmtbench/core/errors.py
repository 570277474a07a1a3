"""Expected failures. Each message names the file, the cause and the way out."""

import errno
import os
import re
import sys
from collections.abc import Collection
from difflib import get_close_matches


class Error(Exception):
    """Base of every error that fmtbench raises on purpose."""


class UsageError(Error, ValueError):
    """An argument is wrong, or two of them do not go together."""


class UnsupportedError(UsageError):
    """This reader cannot do what was asked."""


class UnknownNameError(UsageError, KeyError):
    """No sample has this key, or no column this name."""

    __str__ = Exception.__str__


class SourceError(Error):
    """The data to convert or open is missing, ambiguous or unreadable."""


class DatasetError(Error):
    """A converted dataset is damaged, incomplete or in the way."""


class ReplacedError(DatasetError):
    """An open dataset's files are no longer those that were opened."""


class StorageError(Error):
    """A disk or a mount failed."""


class WorkerError(Error, RuntimeError):
    """A worker process died, or could not be started."""


class OutOfMemoryError(Error, MemoryError):
    """There was no memory for a sample."""


# What torch, Pillow and libjpeg say in place of raising MemoryError.
_NO_MEMORY = re.compile(r"(can't|cannot) allocate memory|out of memory|insufficient memory", re.I)
_MACHINE = (errno.EMFILE, errno.ENFILE, errno.ENOTCONN, errno.ESTALE)


def blame_machine(error: BaseException, doing: str) -> None:
    """Raises if it stems from this machine's state, which says nothing about the data."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, OSError) and link.errno in _MACHINE:
            raise StorageError(
                f"Cannot {doing}: {cause(link)}. Check the storage and `ulimit -n`, and try again."
            ) from error
        says_so = isinstance(link, OSError | RuntimeError | ValueError) and not isinstance(
            link, Error
        )
        if isinstance(link, MemoryError) or (says_so and _NO_MEMORY.search(cause(link))):
            raise OutOfMemoryError(
                f"Cannot {doing}: out of memory. Use fewer workers, or a machine with more memory."
            ) from error
        if type(link).__module__ == "lmdb" and str(link).endswith(os.strerror(errno.ENODEV)):
            raise UnsupportedError(
                f"Cannot {doing}: LMDB maps its files, which this mount forbids, as FUSE's "
                "direct_io does. Convert on other storage, and read with the direct reader."
            ) from error
        link = link.__cause__


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    close = get_close_matches(str(value), choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    raise UsageError(f"Unknown {what} {value!r}.{guess} Choose from: {', '.join(choices)}.")


def require_whole(what: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r}.")


def require_posix() -> None:
    if sys.platform == "win32":
        raise UnsupportedError("fmtbench does not run on Windows itself. Use it under WSL 2.")


def cause(error: BaseException) -> str:
    """The reason alone, for a message that names the file itself."""
    reason = error.strerror if isinstance(error, OSError) else None
    return (reason or str(error) or type(error).__name__).rstrip(".")


def parse_failure(error: BaseException) -> str:
    """As `cause`, for a parser, whose KeyError means that the file lacks something."""
    return f"it lacks {error}" if isinstance(error, KeyError) else cause(error)
