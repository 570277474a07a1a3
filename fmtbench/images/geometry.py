"""Cutting and resizing pictures, which are H x W x C images or H x W masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fmtbench.core.columns import Array, plain
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import MAX_SIDE, Resize

# A JPEG is decoded at 1/2, 1/4 or 1/8 scale only while that leaves this many pixels for each
# output pixel along a side, so that the antialiased resize still has the last word.
OVERSAMPLING, MOST_REDUCTION = 2, 8
_MOST_PIXELS = MAX_SIDE**2
# What `interpolate(antialias=True)` calls. Unlike it, this writes into memory that it is given.
# Programs have a kernel of their own. This one stays, since appending and `verify` need the very
# pixels that stored datasets were made with.
_BILINEAR = torch.ops.aten._upsample_bilinear2d_aa.out


class TooLargeError(UsageError):
    """A thin picture whose shorter side is to be set. The caller knows the file."""


def require_possible(old: tuple[int, int], new: tuple[int, int]) -> None:
    if not min(new):
        raise UsageError(f"A {old[0]}x{old[1]} image would shrink to nothing.")
    if new[0] * new[1] > _MOST_PIXELS:
        raise TooLargeError(
            f"a {old[0]}x{old[1]} image would grow to {new[0]}x{new[1]}, past the limit of "
            f"{_MOST_PIXELS:,} pixels"
        )


def reduction_for(box: Sequence[int], size: Sequence[int]) -> int:
    """By how much a decoder may shrink a picture, of which this box is resized to this size."""
    spare = min(box[0] / size[0], box[1] / size[1]) / OVERSAMPLING
    return MOST_REDUCTION if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1


class Part(NamedTuple):
    """In place of a view: how much of a picture to decode, which is then given as it is."""

    box: tuple[int, int, int, int]
    reduction: int

    def apply(self, picture: Array, *, nearest: bool = False, out: Array | None = None) -> Array:
        return picture

    def joined(self, other: "Part") -> "Part":
        """The least that serves for both."""
        a, b = self.box, other.box
        top, left = min(a[0], b[0]), min(a[1], b[1])
        bottom, right = max(a[0] + a[2], b[0] + b[2]), max(a[1] + a[3], b[1] + b[3])
        return Part((top, left, bottom - top, right - left), min(self.reduction, other.reduction))


class View(NamedTuple):
    """Cut a box from a picture of `whole` size, resize it, and centre it on a canvas of zeros.

    Pairs are (height, width), and the box is (top, left, height, width).
    """

    whole: tuple[int, int]
    box: tuple[int, int, int, int]
    size: tuple[int, int]
    canvas: tuple[int, int] | None = None

    @property
    def reduction(self) -> int:
        return reduction_for(self.box[2:], self.size)

    def apply(self, picture: Array, *, nearest: bool = False, out: Array | None = None) -> Array:
        """`picture` may be the whole at a reduced scale. The result may or may not be `out`."""
        top, left, height, width = self.box
        down, across = picture.shape[0] / self.whole[0], picture.shape[1] / self.whole[1]
        picture = picture[
            round(top * down) : round((top + height) * down),
            round(left * across) : round((left + width) * across),
        ]
        # Here and not in `fitted`, which also plans from headers, where no sample can be skipped.
        require_possible((height, width), self.size)
        if picture.shape[:2] != self.size and nearest:
            picture = _nearest(picture, self.size)
        elif picture.shape[:2] != self.size:
            picture = _antialiased(picture, self.size, None if self.canvas else out)
        if self.canvas is None:
            return picture
        top, left = (self.canvas[0] - self.size[0]) // 2, (self.canvas[1] - self.size[1]) // 2
        padded = np.zeros((*self.canvas, *picture.shape[2:]), picture.dtype)
        padded[top : top + self.size[0], left : left + self.size[1]] = picture
        return padded


def fitted(resize: Resize, height: int, width: int) -> View:
    whole, target = (height, width), (resize.height, resize.width)
    scales = (resize.height / height, resize.width / width)
    if resize.fit == "stretch":
        return View(whole, (0, 0, *whole), target)
    if resize.fit == "crop":
        kept_height, kept_width = (max(1, round(side / max(scales))) for side in target)
        top, left = (height - kept_height) // 2, (width - kept_width) // 2
        return View(whole, (top, left, kept_height, kept_width), target)
    scale = min(scales) if resize.fit == "pad" else max(scales)
    size = (max(1, round(height * scale)), max(1, round(width * scale)))
    return View(whole, (0, 0, *whole), size, canvas=target if resize.fit == "pad" else None)


def _as_batch(image: Array) -> torch.Tensor:
    return torch.from_numpy(image.reshape(1, *image.shape).transpose(0, 3, 1, 2))


def _antialiased(image: Array, size: tuple[int, int], out: Array | None) -> Array:
    # torch's uint8 kernel is within one level of Pillow's and four times as fast.
    exact, shape = image.dtype == np.uint8, (*size, image.shape[2])
    source = plain(image if exact else image.astype(np.float32))
    if out is None or (out.shape, out.dtype) != (shape, source.dtype):
        out = np.empty(shape, source.dtype)
    _BILINEAR(_as_batch(source), size, False, out=_as_batch(out))
    if exact or image.dtype.kind == "f":
        return out.astype(image.dtype, copy=False)
    if image.dtype.kind != "b":  # float32 may round past the largest.
        out = out.clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
    return np.rint(out).astype(image.dtype)


def _nearest(mask: Array, size: tuple[int, int]) -> Array:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for new, old in zip(size, mask.shape, strict=False)
    )
    resized: Array = mask.take(rows, 0).take(columns, 1)
    return resized
