"""WebDataset: a tar file for each shard, with a member for each sample and field."""

import math
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from webdataset.tariterators import group_by_keys, tar_file_expander

from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.manifest import Part
from fmtbench.core.schema import Field, Fields
from fmtbench.formats.base import Format, StreamReader, Writer, dense_column
from fmtbench.formats.streams import Cursor, Record
from fmtbench.images.codec import encode, suffix_of
from fmtbench.storage.base import STREAM_BUFFER

_SIZE, _CHECKSUM = slice(124, 136), slice(148, 156)


def _is_class(field: Field) -> bool:
    return field.name == "label" and field.shape == () and np.dtype(field.dtype).kind in "iu"


def _members(field: Field, column: Array) -> Iterator[tuple[str, bytes]]:
    """The suffix and content of each. `jpg` and `cls` are what WebDataset code expects."""
    if _is_class(field):
        return (("cls", b"%d" % value) for value in column.tolist())
    contents: Iterable[bytes] = column
    if field.dense:
        header = encode(np.asarray(column[0]), "raw")[: -field.nbytes]
        contents = (header + value.tobytes() for value in column)
    prefix = "" if field.name == "image" else f"{field.name}."
    return ((prefix + suffix_of(content), content) for content in contents)


def _field_name(suffix: str) -> str:
    return "label" if suffix == "cls" else suffix.rpartition(".")[0] or "image"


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


class TarWriter(Writer):
    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self._name, self._offset = f"{stem}.tar", 0
        self._file = open(folder / self._name, "wb", buffering=STREAM_BUFFER)  # noqa: SIM115

    def append(self, columns: Columns) -> None:
        places: dict[str, list[tuple[int, int]]] = {name: [] for name in columns}
        members = [_members(self.fields[name], column) for name, column in columns.items()]
        dense = [self.fields[name].nbytes if self.fields[name].dense else 0 for name in columns]
        for row, sample in enumerate(zip(*members, strict=True), start=self.count):
            for pairs, nbytes, (suffix, data) in zip(places.values(), dense, sample, strict=True):
                padding, length = bytes(-len(data) % tarfile.BLOCKSIZE), nbytes or len(data)
                self._file.writelines([_header(self.stem, row, suffix, len(data)), data, padding])
                self._offset += tarfile.BLOCKSIZE + len(data) + len(padding)
                pairs.append((self._offset - len(padding) - length, length))
        for name, pairs in places.items():
            self.written.place(name, self._name, *np.transpose(pairs))

    def finish(self) -> None:
        end = 2 * tarfile.BLOCKSIZE
        self._file.write(bytes(end + -(self._offset + end) % tarfile.RECORDSIZE))
        self._file.close()
        self.written.parts.append(Part(self._name, self.count))

    def close(self) -> None:
        self._file.close()


def with_webdataset(
    file: BinaryIO, select: Callable[[str], bool] | None = None
) -> Iterator[Record]:
    """The stages of webdataset.WebDataset, less its opener and its decoder, which can run code."""
    with file:
        members = tar_file_expander([{"url": "shard", "stream": file}], select_files=select)
        yield from group_by_keys(members, lcase=False)


class TarReader(StreamReader[Cursor]):
    needs_paths = False

    def open(self, part: str) -> Cursor:
        store = self.store  # A cursor that held the reader would keep it alive in a cycle.
        return Cursor(lambda: with_webdataset(store.open(part)))

    def read_part(self, handle: Cursor, rows: Array) -> Columns:
        samples = [
            {_field_name(suffix): data for suffix, data in members.items() if suffix[:2] != "__"}
            for members in handle(rows)
        ]
        columns = {}
        for name, field in self.fields.items():
            values = [sample[name] for sample in samples]
            if _is_class(field):
                columns[name] = np.array([*map(int, values)], field.dtype)
            elif field.dense:
                # Every header is the same, so the numbers are simply the end of each .npy file.
                columns[name] = dense_column(field, [value[-field.nbytes :] for value in values])
            else:
                columns[name] = objects(values)
        return columns


def _footprint(size: float) -> float:
    return (1 + math.ceil(size / tarfile.BLOCKSIZE)) * tarfile.BLOCKSIZE


FORMAT = Format(TarWriter, TarReader, _footprint)
