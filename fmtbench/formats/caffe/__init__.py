"""Caffe's layout of LMDB: a `Datum` record for each sample, with its image and its label.

It has no scanner, since that of `lmdb` reads such records.
"""

from typing import Any

import numpy as np

from fmtbench.core.schema import Fields
from fmtbench.formats import protobuf
from fmtbench.formats.base import Format
from fmtbench.formats.layout import FROM_BGR_PLANES, Layout

CHANNELS, HEIGHT, WIDTH, DATA, LABEL, FLOATS, ENCODED = range(1, 8)


def parse_datum(record: bytes | memoryview) -> dict[str, Any]:
    """`data` is the bytes of an image file, or C x H x W numbers as Caffe has them."""
    found: dict[int, Any] = {}
    floats = []
    for tag, value in protobuf.message(memoryview(record)):
        if isinstance(value, int) == (tag in (DATA, FLOATS)) and tag <= ENCODED:
            raise ValueError("a record is not a Caffe Datum")
        found[tag] = value
        floats += [value] if tag == FLOATS and not isinstance(value, int) else []
    if not (floats or found.get(DATA)):
        raise ValueError("a record is not a Caffe Datum")
    label = {"label": found[LABEL]} if LABEL in found else {}
    if found.get(ENCODED):
        return {"data": bytes(found[DATA])} | label
    numbers = np.frombuffer(*((b"".join(floats), "<f4") if floats else (found[DATA], "u1")))
    shape = [max(0, found.get(tag, 0)) for tag in (CHANNELS, HEIGHT, WIDTH)]
    return {"data": numbers.reshape(shape)} | label


def key_of(row: int) -> bytes:
    return b"%08d" % row


def _layouts(fields: Fields) -> dict[str, Layout]:
    if not fields["image"].dense:
        return {}
    height, width, channels = fields["image"].shape or ()
    return {"image": Layout("uint8", (channels, height, width), FROM_BGR_PLANES)}


FORMAT = Format("caffe", layouts=_layouts)
