"""Expected failures. Each message names the file, the cause and the way out."""

import sys
from collections.abc import Collection
from difflib import get_close_matches


class Error(Exception):
    """Base of every error that fmtbench raises on purpose."""


class UsageError(Error, ValueError):
    """An argument is wrong, or two of them do not go together."""


class UnsupportedError(UsageError):
    """This reader cannot do what was asked."""


class SourceError(Error):
    """The data to convert or open is missing, ambiguous or unreadable."""


class DatasetError(Error):
    """A converted dataset is damaged, incomplete or in the way."""


class StorageError(Error):
    """A disk or a mount failed."""


class WorkerError(Error):
    """A worker process died, or could not be started."""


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
