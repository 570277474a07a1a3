"""WebDataset: a tar file for each shard, with a member for each sample and field."""

import math
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import webdataset
from webdataset.tariterators import group_by_keys, tar_file_expander

from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.manifest import Part
from fmtbench.core.schema import Field, Fields
from fmtbench.formats.base import Format, StreamReader, Writer, dense_column
from fmtbench.formats.streams import Cursor, Record
from fmtbench.images.codec import encode, suffix_of
from fmtbench.storage.files import Disk


def _is_class(field: Field) -> bool:
    return field.name == "label" and field.shape == () and np.dtype(field.dtype).kind in "iu"


def _member(field: Field, value: Any) -> tuple[str, bytes]:
    """The suffix and content of a member. `jpg` and `cls` are what WebDataset code expects."""
    if _is_class(field):
        return "cls", b"%d" % value
    content = encode(np.asarray(value), "raw") if field.dense else value
    suffix = suffix_of(content)
    return suffix if field.name == "image" else f"{field.name}.{suffix}", content


def _field_name(suffix: str) -> str:
    return "label" if suffix == "cls" else suffix.rpartition(".")[0] or "image"


class TarWriter(Writer):
    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self._name = f"{stem}.tar"
        # Given a name, the library would run one that starts with "pipe:" in a shell.
        self._file = open(folder / self._name, "wb")  # noqa: SIM115
        # A fixed time makes the output repeatable.
        self._tar = webdataset.TarWriter(self._file, encoder=False, mtime=0)

    def append(self, columns: Columns) -> None:
        places: dict[str, list[tuple[int, int]]] = {name: [] for name in columns}
        archive = self._tar.tarstream
        for row, values in enumerate(zip(*columns.values(), strict=True), start=self.count):
            # Generated, because the library ends a key at its first dot.
            key = f"{self.stem}-{row:09d}"
            for name, value in zip(columns, values, strict=True):
                field = self.fields[name]
                suffix, content = _member(field, value)
                self._tar.write({"__key__": key, suffix: content})
                end = archive.offset - -len(content) % tarfile.BLOCKSIZE
                length = field.nbytes if field.dense else len(content)
                places[name].append((end - length, length))
        archive.members.clear()
        for name, pairs in places.items():
            self.written.place(name, self._name, *np.transpose(pairs))

    def finish(self) -> None:
        self._tar.close()
        self._file.close()
        self.written.parts.append(Part(self._name, self.count))

    def close(self) -> None:
        try:
            self._tar.close()
        finally:
            self._file.close()


def with_webdataset(
    file: BinaryIO, select: Callable[[str], bool] | None = None
) -> Iterator[Record]:
    """The stages of webdataset.WebDataset, less its opener and its decoder, which can run code."""
    with file:
        members = tar_file_expander([{"url": "shard", "stream": file}], select_files=select)
        yield from group_by_keys(members, lcase=False)


def _samples(disk: Disk, path: Path) -> Iterator[Record]:
    return with_webdataset(disk.open(path))


class TarReader(StreamReader[Cursor]):
    reads_buckets = True

    def open(self, path: Path) -> Cursor:
        return Cursor(partial(_samples, self.disk, path))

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
