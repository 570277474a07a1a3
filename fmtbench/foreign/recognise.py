"""Telling a file's kind by its content."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from fmtbench.core.errors import Error, SourceError, cause
from fmtbench.foreign.base import GZIP, Kind
from fmtbench.formats.tfrecord import checksum

_HEAD = 1024
_SIGNATURES = {
    "hdf5": rb"(.{512})?\x89HDF\r\n\x1a\n",
    "lmdb": rb".{16}(.{8})?\xde\xc0\xef\xbe",
    "mindrecord": rb'.{4}\0{4}\{"',
    "webdataset": rb".{257}ustar(\x0000|  \0)",
    "pickle": rb"\x80[\x02-\x05]|\(+[dl]p\d+\n|\(?[}\]]q[\0\x01]|\(?cnumpy\.",
}
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


def load(name: str) -> Kind:
    kind: Kind = import_module(f"fmtbench.foreign.{name}").KIND
    return kind


def kind_of(path: Path) -> tuple[str, Path] | None:
    """The name of its kind, and the file or folder to read."""
    if path.is_dir():
        if any((path / name).is_file() for name in _ZARR_METADATA):
            return "zarr", path
        path = path / "data.mdb"
    try:
        with open(path, "rb") as file:
            head = file.read(64 * _HEAD)
    except OSError:
        return None
    if _is_tfrecord(head):
        return "tfrecord", path
    if head.startswith(GZIP):
        try:
            head = zlib.decompressobj(31).decompress(head, _HEAD)
        except zlib.error:
            return None
        is_tar = re.match(_SIGNATURES["webdataset"], head, re.DOTALL)
        return ("tfrecord", path) if _is_tfrecord(head) else is_tar and ("webdataset", path)
    names = (name for name, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(((name, path) for name in names), None)


def _is_tfrecord(head: bytes) -> bool:
    return checksum(head[:8]) == head[8:12]


@contextmanager
def reading(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Parsers and libraries raise nearly anything on damaged input.
        reason = f"it lacks {error}" if isinstance(error, KeyError) else cause(error)
        raise SourceError(
            f"Cannot read {path} as {name}: {reason}. Restore it from a copy, or leave it out."
        ) from error
