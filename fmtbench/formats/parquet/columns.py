"""How each field is kept in a Parquet column, for the writer and the reader to agree on."""

import struct
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from fmtbench.core.index import is_inline
from fmtbench.core.schema import BANDS, Field
from fmtbench.formats.layout import npy_header
from fmtbench.images import codec

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
# Parquet widens any other numbers, so that they would not lie in the file as they are.
_NATIVE = ("int32", "int64", "float32", "float64")
# What Pillow can open from a TIFF file, by dtype and channels.
_IN_TIFF = {("uint8", 3), ("uint8", 1), ("uint16", 1), ("int32", 1)}
_TIFF_BYTES = 144


def is_image(field: Field) -> bool:
    """Whether `datasets` can decode it."""
    layout = (field.dtype, *(field.channels or (1,)))
    # Pillow would give other values for bands, or only the first of several pages.
    return field.picture and field.mode != BANDS and layout in _IN_TIFF


def is_numbers(field: Field) -> bool:
    """Whether it is a number or nested lists of numbers. Otherwise it is text or a file."""
    native = field.dense and (is_inline(field) or field.dtype in _NATIVE)
    return field.per_object or (native and not is_image(field))


def header(field: Field, value: Any) -> bytes:
    """What goes before a stored value to make a file of it.

    `datasets` takes only files for images. With a TIFF header, raw pixels are one, and still lie
    in the Parquet file as they are.
    """
    if is_image(field) and field.dense:
        return _tiff_header(field.dtype, value.shape, 0)
    if is_image(field) and field.encoding == "raw":
        pixels = codec.load_array(value)
        return _tiff_header(field.dtype, pixels.shape, len(value) - pixels.nbytes)
    return npy_header(field.dtype, field.shape) if field.dense else b""


def header_bytes(field: Field) -> int:
    if is_image(field):
        return _TIFF_BYTES if field.encoding == "raw" else 0
    return len(npy_header(field.dtype, field.shape)) if field.dense else 0


@lru_cache(256)
def _tiff_header(dtype: str, shape: tuple[int, ...], gap: int) -> bytes:
    """For pixels in one strip, `gap` bytes after its end."""
    height, width, channels = (*shape, 1)[:3]
    size, short, long = np.dtype(dtype).itemsize, 3, 4
    entries = [
        (256, long, 1, width),
        (257, long, 1, height),
        # Bits of each channel. Three do not fit in an entry, and end the header.
        (258, short, channels, 8 * size if channels == 1 else _TIFF_BYTES - 6),
        (259, short, 1, 1),  # Not compressed.
        (262, short, 1, 1 if channels == 1 else 2),  # Gray or RGB.
        (273, long, 1, _TIFF_BYTES + gap),
        (277, short, 1, channels),
        (278, long, 1, height),
        (279, long, 1, height * width * channels * size),
        *[(339, short, 1, 2)] * (np.dtype(dtype).kind == "i"),  # Signed.
    ]
    start = struct.pack("<2sHIH", b"II", 42, 8, len(entries))
    start += b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return start.ljust(_TIFF_BYTES - 6, b"\0") + struct.pack("<3H", *[8 * size] * 3)
