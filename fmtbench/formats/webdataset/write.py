"""Writes a shard with the bytes that webdataset.TarWriter would write."""

import math
import tarfile
from functools import lru_cache
from typing import Any

from fmtbench.core import listed
from fmtbench.core.schema import Field
from fmtbench.formats.base import FileWriter
from fmtbench.formats.layout import npy_header
from fmtbench.formats.webdataset import is_class
from fmtbench.images.codec import suffix_of

_SIZE, _CHECKSUM = slice(124, 136), slice(148, 156)


def _member(field: Field, value: Any) -> tuple[str, bytes, bytes]:
    """Its suffix, any header, and the value. WebDataset code expects `jpg`, `cls` and `txt`."""
    if is_class(field):
        return "cls", b"", b"%d" % value
    if field.kind == "text":
        return "txt" if field.name == "text" else f"{field.name}.txt", b"", value
    if field.kind == "texts":
        return f"{field.name}.json", b"", value
    prefix = "" if field.name == "image" else f"{field.name}."
    if field.dense or field.listed:
        array = value if field.dense else listed.unpack(value, field)
        return f"{prefix}npy", npy_header(field.dtype, array.shape), array.tobytes()
    return prefix + suffix_of(value), b"", value


@lru_cache(256)
def _first_header(stem: str, suffix: str) -> bytes:
    """As webdataset.TarWriter makes it. The key is generated, since one ends at its first dot."""
    member = tarfile.TarInfo(f"{stem}-{0:09d}.{suffix}")
    member.mode, member.uname, member.gname = 0o444, "bigdata", "bigdata"
    return member.tobuf(tarfile.USTAR_FORMAT)


def _header(stem: str, row: int, suffix: str, size: int) -> bytearray:
    """Filled in from the first: tarfile takes longer over a header than a small JPEG to decode."""
    if size >= 8**11:
        raise ValueError("a tar file cannot hold a value of 8 GiB or more")
    header = bytearray(_first_header(stem, suffix))
    header[len(stem) + 1 : len(stem) + 10] = b"%09d" % row
    header[_SIZE], header[_CHECKSUM] = b"%011o\0" % size, b" " * 8
    header[_CHECKSUM] = b"%06o\0 " % sum(header)
    return header


class Writer(FileWriter):
    suffix = ".tar"

    @staticmethod
    def footprint(size: float) -> float:
        return (1 + math.ceil(size / tarfile.BLOCKSIZE)) * tarfile.BLOCKSIZE

    def write(self, row: int, sample: dict[str, Any]) -> dict[str, tuple[int, int]]:
        spans = {}
        for name, value in sample.items():
            suffix, head, data = _member(self.fields[name], value)
            size = len(head) + len(data)
            self.file.writelines([_header(self.stem, row, suffix, size), head])
            spans[name] = (self.file.tell(), len(data))
            self.file.writelines([data, bytes(-size % tarfile.BLOCKSIZE)])
        return spans

    def finish(self) -> None:
        end = 2 * tarfile.BLOCKSIZE
        self.file.write(bytes(end + -(self.file.tell() + end) % tarfile.RECORDSIZE))
        super().finish()
