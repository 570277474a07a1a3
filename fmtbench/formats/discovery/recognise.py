"""Telling a file's format by its content."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from fmtbench import formats
from fmtbench.core.errors import Error, SourceError, parse_failure
from fmtbench.formats.base import Format
from fmtbench.formats.compression import compression_in, open_stream
from fmtbench.formats.scanning import Refusal
from fmtbench.storage.archives import TooLargeError

_HEAD = 1024
_UNPACK = "Unpack it, and give what was in it."
_EXPORT = (
    "Save its samples as image files, or give fmtbench.convert a Python dataset that reads it."
)
# Sound files that people take for a dataset, each with what it is and the way out.
_UNREAD = {
    rb"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", _UNPACK),
    rb"7z\xbc\xaf": ("a 7z archive", _UNPACK),
    rb"Rar!\x1a": ("a RAR archive", _UNPACK),
    rb"PK\x03\x04.{26}[^/]*/data\.pkl": ("a file of torch.save", _EXPORT),
    rb"PK\x03\x04.{26}(\[Content_|_rels/|docProps/|xl/|mimetype)": (
        "a spreadsheet",
        "Save it as CSV.",
    ),
    rb"PK\x03\x04": ("a zip archive", "If it holds a folder of images, end its name in .zip."),
    rb"ARROW1\0|\xff{4}..\0\0\x10\0": ("an Arrow file", "Save it as Parquet."),
    rb"SQLite format 3\0": ("an SQLite database", _EXPORT),
    rb"MATLAB 5": ("a MATLAB file older than 7.3", "Save it with -v7.3, which is HDF5."),
    rb"CDF[\x01\x02\x05]": ("a classic netCDF file", "Save it as netCDF-4, which is HDF5."),
    rb"\x0e\x03\x13\x01": ("an HDF4 file", "Make HDF5 of it with h4toh5."),
    rb"\x0a\x23\xd7\xce": ("an MXNet RecordIO file", _EXPORT),
    rb"\xd0\xcf\x11\xe0": ("an old Excel or Office file", "Save a spreadsheet as CSV."),
    rb"\0\0\x08[\x01-\x04]\0": ("an IDX file, like MNIST's", _EXPORT),
}


@cache
def _by_priority() -> list[Format]:
    return sorted(map(formats.load, formats.EVERY_FORMAT), key=lambda each: -each.priority)


def format_of(path: Path) -> tuple[str, Path] | None:
    """The name of its format, and the file or folder to read."""
    candidates = _by_priority()
    if not path.is_dir():
        return _by_signature(path, candidates)
    for each in candidates:
        if any((path / name).is_file() for name in each.markers):
            return each.name, path
        if each.inner_file and (found := _by_signature(path / each.inner_file, [each])):
            return found
    return None


def _by_signature(path: Path, candidates: list[Format]) -> tuple[str, Path] | None:
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(64 * _HEAD)
        found = [each for each in candidates if each.signature(head)]
        # Compressed bytes can match a signature by chance, but not one of high priority.
        if not any(each.priority > 0 for each in found) and (inner := _unpacked(path, head)):
            able = (each for each in candidates if compression_in(head) in each.compressions)
            found = [each for each in able if each.signature(inner)]
        found = found or [each for each in candidates if each.begins_later(file)]
        return (found[0].name, path) if found else None
    return None


def _unpacked(path: Path, head: bytes) -> bytes:
    """The first bytes of what a compressed file holds. Any other file gives none."""
    if compression := compression_in(head):
        with suppress(Exception), open_stream(path, compression) as stream:
            return stream.read(_HEAD)
    return b""


def refuse_known_kinds(path: Path) -> None:
    """For a file of no format of ours, lest it be called damaged, or be taken for a list."""
    head = b""
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(_HEAD)
    known = (each for start, each in _UNREAD.items() if re.match(start, head, re.DOTALL))
    packed = [(f"compressed with {compression_in(head)}", _UNPACK)] * bool(_unpacked(path, head))
    for kind, way_out in (*known, *packed):
        raise SourceError(f"{path} is {kind}, and cannot be read as it is. {way_out}")


def is_metadata(path: Path) -> bool:
    return any(path.name in each.metadata_files for each in _by_priority())


@contextmanager
def reading(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Refusal as error:
        raise SourceError(f"Cannot read {path} as {name}: {error}. {error.way_out}") from error
    except TooLargeError as error:
        raise SourceError(f"Cannot read {path} as {name}: {error}. {_UNPACK}") from error
    except Exception as error:  # Parsers and libraries raise nearly anything on damaged input.
        raise SourceError(
            f"Cannot read {path} as {name}: {parse_failure(error)}. "
            "Restore it from a copy, or leave it out."
        ) from error
