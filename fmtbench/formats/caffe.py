"""Caffe's layout of LMDB: a `Datum` record for each sample, with its image and its label."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields
from fmtbench.formats import protobuf
from fmtbench.formats.arrangement import FROM_BGR_PLANES, Arrangement
from fmtbench.formats.base import Format
from fmtbench.formats.btree import walk
from fmtbench.formats.lmdb import FORMAT as LMDB
from fmtbench.formats.lmdb import LmdbReader, LmdbWriter

_CHANNELS, _HEIGHT, _WIDTH, _DATA, _LABEL, _FLOATS, _ENCODED = range(1, 8)


def parse_datum(record: bytes | memoryview) -> dict[str, Any]:
    """`data` is the bytes of an image file, or C x H x W numbers as Caffe has them."""
    found: dict[int, Any] = {}
    floats = []
    for tag, value in protobuf.message(memoryview(record)):
        if isinstance(value, int) == (tag in (_DATA, _FLOATS)) and tag <= _ENCODED:
            raise ValueError("a record is not a Caffe Datum")
        found[tag] = value
        floats += [value] if tag == _FLOATS and not isinstance(value, int) else []
    if not (floats or found.get(_DATA)):
        raise ValueError("a record is not a Caffe Datum")
    label = {"label": found[_LABEL]} if _LABEL in found else {}
    if found.get(_ENCODED):
        return {"data": bytes(found[_DATA])} | label
    numbers = np.frombuffer(*((b"".join(floats), "<f4") if floats else (found[_DATA], "u1")))
    shape = [max(0, found.get(tag, 0)) for tag in (_CHANNELS, _HEIGHT, _WIDTH)]
    return {"data": numbers.reshape(shape)} | label


def _key(row: int) -> bytes:
    return b"%08d" % row


class CaffeWriter(LmdbWriter):
    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self._lengths: list[int] = []

    def append(self, columns: Columns) -> None:
        images = columns["image"]
        if np.abs(columns.get("label", np.zeros(1))).max() >= 2**31:
            raise UsageError("A Caffe Datum holds a label of 32 bits. Use the format lmdb.")
        if self.fields["image"].dense:
            columns = columns | {"image": images[..., ::-1].transpose(0, 3, 1, 2)}
        self._lengths += [len(i) if isinstance(i, bytes) else i.nbytes for i in images]
        super().append(columns)

    def records(self, columns: Columns) -> Iterator[tuple[bytes, bytes]]:
        for row, image in enumerate(columns["image"]):
            numbers = {_LABEL: int(columns["label"][row])} if "label" in columns else {}
            if isinstance(image, bytes):
                numbers[_ENCODED] = 1
            else:
                numbers |= dict(zip((_CHANNELS, _HEIGHT, _WIDTH), image.shape, strict=True))
                image = image.tobytes()
            head = b"".join(protobuf.number_field(*each) for each in numbers.items())
            # The image comes last, so that it is the end of the record.
            yield _key(self.count + row), head + protobuf.heading(_DATA, len(image)) + image

    def place(self, file: str) -> None:
        ends = [offset + length for _, offset, length in walk(self.folder / file)]
        self.written.place("image", file, np.subtract(ends, self._lengths), self._lengths)


class CaffeReader(LmdbReader):
    def read_part(self, handle: Any, rows: Array) -> Columns:
        with handle.begin() as transaction:
            records = [parse_datum(transaction.get(_key(row))) for row in rows.tolist()]
        images = [record["data"] for record in records]
        planes = _arrangements(self.fields).get("image")
        columns = {"image": planes.applied(np.stack(images)) if planes else objects(images)}
        if "label" in self.fields:
            columns["label"] = np.array([r["label"] for r in records], self.fields["label"].dtype)
        return columns


def _arrangements(fields: Fields) -> dict[str, Arrangement]:
    if not fields["image"].dense:
        return {}
    height, width, channels = fields["image"].shape or ()
    return {"image": Arrangement("uint8", (channels, height, width), FROM_BGR_PLANES)}


def _check(fields: Fields) -> None:
    image, label = fields.get("image"), fields.get("label")
    pixels = image and (image.kind, image.dtype) == ("image", "uint8")
    whole = label is None or (label.shape == () and np.dtype(label.dtype).kind in "iu")
    if not (pixels and whole and fields.keys() <= {"image", "label"}):
        raise UsageError(
            f"A Caffe Datum holds one 8-bit image and one whole label, and these samples have "
            f"{', '.join(f'{name} ({field.dtype})' for name, field in fields.items())}. "
            "Use the format lmdb or hdf5."
        )
    if image and image.encoding == "raw" and not image.dense:
        raise UsageError("The format caffe needs raw images of one size. Give --size.")


FORMAT = Format(CaffeWriter, CaffeReader, LMDB.footprint, _check, _arrangements)
