"""Writes a shard with the bytes that webdataset.TarWriter would write."""

import math
import tarfile
from functools import lru_cache
from typing import Any

import numpy as np

from fmtbench.core.schema import Field
from fmtbench.formats.base import FileWriter
from fmtbench.formats.webdataset import is_class
from fmtbench.images.codec import encode, suffix_of

_SIZE, _CHECKSUM = slice(124, 136), slice(148, 156)


def _member(field: Field, value: Any) -> tuple[str, bytes]:
    """Its suffix and content. `jpg` and `cls` are what WebDataset code expects."""
    if is_class(field):
        return "cls", b"%d" % value
    content = _npy_header(field.dtype, field.shape) + value.tobytes() if field.dense else value
    prefix = "" if field.name == "image" else f"{field.name}."
    return prefix + suffix_of(content), content


@lru_cache(256)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    zeros = np.zeros(shape, dtype)
    return encode(zeros, "raw")[: -zeros.nbytes]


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
            suffix, data = _member(self.fields[name], value)
            padding = bytes(-len(data) % tarfile.BLOCKSIZE)
            self.file.writelines([_header(self.stem, row, suffix, len(data)), data, padding])
            length = self.fields[name].nbytes if self.fields[name].dense else len(data)
            spans[name] = (self.file.tell() - len(padding) - length, length)
        return spans

    def finish(self) -> None:
        end = 2 * tarfile.BLOCKSIZE
        self.file.write(bytes(end + -(self.file.tell() + end) % tarfile.RECORDSIZE))
        super().finish()
