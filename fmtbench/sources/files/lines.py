"""A text file or its lines, however it was saved."""

import io
import json
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fmtbench.core.errors import SourceError, UsageError, cause

MAX_LINE = 1 << 20
# json.detect_encoding needs a mark or an ASCII character first, and a list may begin with any
# letter. So it is shown wide text from the first dot or line break on.
_FIRST_WIDE_LETTERS = re.compile(rb"\A(..)*?(?=[.\r\n]\0|\0(\0\0)?[.\r\n])", re.DOTALL)
_CONTROL = re.compile("[\x01-\x08\x0e-\x19]")
_UNDECODED = re.compile("[\udc80-\udcff]")


def at_line(path: Path, number: int, problem: str) -> SourceError:
    return SourceError(f"{path}, line {number}: {problem}")


def read_lines(path: Path, charset: str | None, blank: bool = False) -> Iterator[tuple[int, str]]:
    """Each line with its number. One that is blank comes only with `blank`."""
    number, start = 0, b""
    try:
        with open(path, "rb") as file:
            charset = _charset_of(start := file.read(512), charset)
            file.seek(0)
            text = io.TextIOWrapper(file, charset, "surrogateescape")
            while line := text.readline(MAX_LINE + 2):
                number += 1
                if "\0" in line:
                    _require_text(path, start, charset)
                    problem = "it has a NUL character, as an interrupted write leaves. Remove it."
                    raise at_line(path, number, problem)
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
        _require_text(path, start, charset)
        raise at_line(path, max(number, 1), _not_in(charset)) from error
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {cause(error)}. Check its path.") from error


def _require_text(path: Path, start: bytes, charset: str | None) -> None:
    """Text with a stray byte, or in another character set, has next to no control characters."""
    wide = start.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    text = start.decode(charset or "utf-8", "replace") if wide else start.decode("latin-1")
    if len(_CONTROL.findall(text)) > 2 or len(re.findall("[^\0]\0{4}", text)) > 1:
        raise SourceError(
            f"{path} is not text, and not a dataset in a format that fmtbench knows. Give an image "
            "folder, a list file or a dataset. Save a spreadsheet as CSV first."
        )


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


def first_bytes(path: Path) -> bytes:
    """To look for ASCII words in, whatever its character set. Empty if it cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(1 << 16).replace(b"\0", b"")
    return b""


def text_of(data: bytes, charset: str | None, path: Path | str) -> str:
    charset = _charset_of(data[:512], charset)
    try:
        return data.decode(charset).removeprefix("\ufeff")
    except UnicodeError as error:
        raise SourceError(f"{path}: {_not_in(charset)}") from error


def _not_in(charset: str | None) -> str:
    return f"it is not {charset} text. Name its character set, as in --charset gbk or cp1252."


def _charset_of(start: bytes, given: str | None) -> str:
    if given is not None:
        try:
            "".encode(given)
        except LookupError:
            raise UsageError(f"Unknown character set {given!r}. Try gbk or cp1252.") from None
    found = json.detect_encoding(_FIRST_WIDE_LETTERS.sub(b"", start, count=1))
    return given if given and found == "utf-8" else found.removesuffix("-sig")
