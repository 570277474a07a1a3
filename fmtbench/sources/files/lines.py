"""A text file or its lines, however it was saved."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fmtbench.core.errors import SourceError, cause

MAX_LINE = 1 << 20
_NUL = (
    "it has a NUL character, so it is not text, or its writing was interrupted. Give an image "
    "folder, a list file or a dataset, and save a spreadsheet as CSV. For UTF-16 with no "
    "byte-order mark, pass --charset utf-16-le."
)
_UNDECODED = re.compile("[\udc80-\udcff]")


def at_line(path: Path, number: int, problem: str) -> SourceError:
    return SourceError(f"{path}, line {number}: {problem}")


def read_lines(path: Path, charset: str | None, blank: bool = False) -> Iterator[tuple[int, str]]:
    """Each line with its number. One that is blank comes only with `blank`."""
    number = 0
    try:
        with open(path, "rb") as file:
            charset = _charset_of(file.peek(4)[: 3 if charset else 4], charset)
            text = io.TextIOWrapper(file, charset, "surrogateescape")
            while line := text.readline(MAX_LINE + 2):
                number += 1
                if "\0" in line:
                    raise at_line(path, number, _NUL)
                if len(line) > MAX_LINE + 1:
                    problem = f"it is over the limit of {MAX_LINE:,} characters. Is this a list?"
                    raise at_line(path, number, problem)
                if not line.isascii() and _UNDECODED.search(line):
                    raise UnicodeError
                # Files joined end to end keep their marks, and old ones end in Ctrl-Z.
                line = line.strip("\n\ufeff\x1a")
                if blank or line.strip():
                    yield number, line
    except UnicodeError as error:
        raise at_line(path, max(number, 1), _not_in(charset)) from error
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {cause(error)}. Check its path.") from error


def read_document(path: Path, limit: int) -> bytes:
    """A file that is parsed whole."""
    try:
        if (size := path.stat().st_size) > limit:
            raise SourceError(
                f"{path} has {size:,} bytes, and the limit for such a file is {limit >> 20:,} MiB."
            )
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {cause(error)}. Check its path.") from error


def first_bytes(path: Path, count: int = 1 << 16) -> bytes:
    """To look for ASCII words in, whatever its character set. Empty if it cannot be read."""
    with suppress(OSError), open(path if path.is_file() else os.devnull, "rb") as file:
        return file.read(count).replace(b"\0", b"")
    return b""


def text_of(data: bytes, charset: str | None, path: Path | str) -> str:
    # Three bytes show a byte-order mark, and are too few for a NUL to be taken for UTF-16.
    charset = _charset_of(data[:3], charset)
    try:
        return data.decode(charset)
    except UnicodeError as error:
        raise SourceError(f"{path}: {_not_in(charset)}") from error


def _not_in(charset: str | None) -> str:
    return f"it is not {charset} text. Name its character set, as in --charset gbk or cp1252."


def _charset_of(start: bytes, given: str | None) -> str:
    """What the file itself says comes before what was given for a whole folder of files."""
    found = json.detect_encoding(start)
    return given if given and found == "utf-8" else found


def json_in(path: Path, limit: int, charset: str | None) -> Any:
    try:
        return json.loads(text_of(read_document(path, limit), charset, path))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{path} is not valid JSON: {error}. Correct it.") from None
