"""Writes a shard of `Datum` records."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fmtbench.core.columns import Columns
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields
from fmtbench.formats import protobuf
from fmtbench.formats.caffe import CHANNELS, DATA, ENCODED, HEIGHT, LABEL, WIDTH, key_of
from fmtbench.formats.lmdb.btree import walk
from fmtbench.formats.lmdb.write import Writer as LmdbWriter


class Writer(LmdbWriter):
    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self._lengths: list[int] = []

    @staticmethod
    def check(fields: Fields) -> None:
        image, label = fields.get("image"), fields.get("label")
        pixels = image and image.mode in ("rgb", "gray")
        whole = label is None or (label.shape == () and np.dtype(label.dtype).kind in "iu")
        if not (pixels and whole and fields.keys() <= {"image", "label"}):
            raise UsageError(
                f"A Caffe Datum holds one 8-bit image and one whole label, and these samples have "
                f"{', '.join(f'{name} ({field.dtype})' for name, field in fields.items())}. "
                "Use the format lmdb or hdf5."
            )
        if image and image.encoding == "raw" and not image.dense:
            raise UsageError("The format caffe needs raw images of one size. Give --size.")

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
            numbers = {LABEL: int(columns["label"][row])} if "label" in columns else {}
            if isinstance(image, bytes):
                numbers[ENCODED] = 1
            else:
                numbers |= dict(zip((CHANNELS, HEIGHT, WIDTH), image.shape, strict=True))
                image = image.tobytes()
            head = b"".join(protobuf.number_field(*each) for each in numbers.items())
            # The image comes last, so that it is the end of the record.
            yield key_of(self.count + row), head + protobuf.heading(DATA, len(image)) + image

    def locate(self, file: str) -> None:
        ends = [offset + length for _, offset, length in walk(self.folder / file)]
        self.place("image", file, np.subtract(ends, self._lengths), self._lengths)
