"""The quick ways to decode a JPEG. They give the pixels that Pillow does."""

import re
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from itertools import repeat
from typing import Any

import numpy as np
import simplejpeg

from fmtbench.core import buffers, forks
from fmtbench.core.columns import Array, offsets_of

SIGNATURE = b"\xff\xd8\xff"
_BASELINE, _PROGRESSIVE, _SCAN, _RESTARTS, _EXIF = 0xC0, 0xC2, 0xDA, 0xDD, 0xE1
# At the decoder's scale. Colour is smoothed between rows, so the last one decoded differs from the
# whole's, and a box that is scaled down may round into one more.
_SPARE_ROWS = 2
_kernel: Any = None


@cache
def load_kernel() -> None:
    """From now on, and in forks, `baseline` decodes what it can. No pixel changes by that.

    Loading numba takes as long as decoding a thousand photographs, so only loaders call this.
    """
    global _kernel
    with forks.postponed():
        # Without such vectors, it has not been measured against libjpeg-turbo.
        if not import_module("fmtbench.core.simd").has_feature("avx2"):
            return
        kernel = import_module("fmtbench.images.baseline.decoder").decode
    _kernel = kernel.load(np.dtype(np.uint8))


def _by_kernel(data: bytes, edges: Array, box: Sequence[int], out: Array) -> bool:
    top, left, height, width = box
    return bool(
        _kernel(np.frombuffer(data, np.uint8), edges, top, left, top + height, left + width, out)
    )


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each one before the pixels."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] != _SCAN:
        end = at + 1 if data[at + 1] == 0xFF else at + 2 + (data[at + 2] << 8 | data[at + 3])
        yield data[at + 1], at, end
        at = end


def has_exif(data: bytes) -> bool:
    return any(marker == _EXIF for marker, _, _ in _segments(data))


def is_whole_baseline(data: bytes) -> bool:
    """The only kind that a GPU's own engine takes. It may not notice a file that is cut short."""
    return data[-2:] == b"\xff\xd9" and any(mark == _BASELINE for mark, _, _ in _segments(data))


def size_and_colours(data: bytes) -> tuple[int, int, str] | None:
    """None is for a file that is left to Pillow."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return (height, width, colours) if colours in ("YCbCr", "Gray") else None


def decode_box(
    data: bytes, size: tuple[int, int], box: Sequence[int], reduction: int
) -> Array | None:
    """RGB at 1/`reduction` scale, of which only this box of the whole need be right.

    None leaves the file to Pillow.
    """
    height, width = size
    pixels = np.empty((-(-height // reduction), -(-width // reduction), 3), np.uint8)
    if _kernel and reduction == 1 and _by_kernel(data, np.array((0, len(data))), box, pixels[None]):
        return pixels
    # libjpeg can at least stop early, if it is told that the picture is shorter than it is.
    rows = box[0] + box[2] + _SPARE_ROWS * reduction
    starts = {marker: at for marker, at, _ in _segments(data)} if rows < height else {}
    if cut := _BASELINE in starts and _RESTARTS not in starts:
        at, height = starts[_BASELINE] + 5, rows
        data = b"".join([data[:at], struct.pack(">H", rows), memoryview(data)[at + 2 :]])
    least = {"min_height": -(-height // reduction), "min_width": pixels.shape[1]}
    try:
        simplejpeg.decode_jpeg(data, buffer=pixels, **(least if reduction > 1 else {}))
    except (ValueError, KeyError) as error:
        # Pillow would fill the lost part with gray and say nothing.
        if re.search("premature end|bad (Huffman|arithmetic) code", str(error), re.IGNORECASE):
            raise ValueError(f"it is truncated or corrupt ({error})") from error
        # The rows that were not wanted are found left over, once the others are done.
        if not (cut and "extraneous bytes before marker 0xd9" in str(error)):
            return None
    return pixels


def decode_alike(files: Sequence[bytes] | Array, shape: tuple[int, ...]) -> Array | None:
    """A batch in one array, with no Python between its files, so that threads rarely wait.

    None unless all are sound, and begin as the first does, which is upright and of this shape.
    """
    first = files[0]
    found = size_and_colours(first) if first.startswith(SIGNATURE) else None
    if found is None or (*found[:2], 3) != shape or has_exif(first):
        return None
    ends = (end for marker, _, end in _segments(first) if marker in (_BASELINE, _PROGRESSIVE))
    if not all(map(bytes.startswith, files, repeat(first[: next(ends, len(first))]))):
        return None
    images = buffers.empty((len(files), *shape), np.uint8)
    edges = offsets_of([*map(len, files)])
    if _kernel and _by_kernel(b"".join(files), edges, (0, 0, *shape[:2]), images):
        return images
    # The defaults, up to `buffer`.
    options = map(repeat, ("RGB", False, False, 0, 0, 1))
    try:
        list(map(simplejpeg.decode_jpeg, files, *options, list(images)))
    except (ValueError, KeyError):
        return None
    return images
