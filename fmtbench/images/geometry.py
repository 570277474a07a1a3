"""Cutting and resizing pictures, which are H x W x C images or H x W masks."""

from dataclasses import dataclass

import numpy as np
import torch

from fmtbench.core.columns import Array, plain
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import MAX_SIDE, Resize

# A JPEG is decoded at 1/2, 1/4 or 1/8 scale only while that leaves this many pixels for each
# output pixel along a side, so that the antialiased resize still has the last word.
OVERSAMPLING = 2


@dataclass(frozen=True)
class View:
    """Cut a box from a picture of `whole` size, resize it, centre it on a canvas, and flip it.

    Pairs are (height, width), and the box is (top, left, height, width). `flip` is an axis, and
    `then` a view of the result.
    """

    whole: tuple[int, int]
    box: tuple[int, int, int, int]
    size: tuple[int, int]
    canvas: tuple[int, int] | None = None
    flip: int | None = None
    then: "View | None" = None

    @property
    def reduction(self) -> int:
        """By how much a decoder may shrink the picture beforehand."""
        spare = min(self.box[2] / self.size[0], self.box[3] / self.size[1]) / OVERSAMPLING
        return next((factor for factor in (8, 4, 2) if factor <= spare), 1)

    def apply(self, picture: Array, *, nearest: bool = False) -> Array:
        """`picture` may be the whole at a reduced scale."""
        top, left, height, width = self.box
        down, across = picture.shape[0] / self.whole[0], picture.shape[1] / self.whole[1]
        picture = picture[
            round(top * down) : round((top + height) * down),
            round(left * across) : round((left + width) * across),
        ]
        if picture.shape[:2] != self.size:
            picture = (_nearest if nearest else _antialiased)(picture, self.size)
        if self.canvas is not None:
            spare = [outer - inner for outer, inner in zip(self.canvas, self.size, strict=True)]
            margins = [(extra // 2, extra - extra // 2) for extra in spare]
            picture = np.pad(picture, margins + [(0, 0)] * (picture.ndim - 2))
        if self.flip is not None:
            picture = _flipped(picture, self.flip)
        return self.then.apply(picture, nearest=nearest) if self.then else picture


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
    if size[0] * size[1] > MAX_SIDE**2:
        raise UsageError(f"a {height}x{width} image would grow to {size[0]}x{size[1]}")
    return View(whole, (0, 0, *whole), size, canvas=target if resize.fit == "pad" else None)


def _antialiased(image: Array, size: tuple[int, int]) -> Array:
    # torch's uint8 kernel is within one level of Pillow's bilinear and four times as fast.
    exact = image.dtype == np.uint8
    source = plain(image if exact else image.astype(np.float32))
    batch = torch.from_numpy(source)[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(batch, size, mode="bilinear", antialias=True)
    pixels: Array = resized[0].permute(1, 2, 0).numpy()
    if exact:
        return pixels
    return (pixels if image.dtype.kind == "f" else np.rint(pixels)).astype(image.dtype)


def _flipped(picture: Array, axis: int) -> Array:
    # Copying a reversed view moves one byte at a time, and these are many times as quick.
    if picture.dtype == np.uint8 and picture.ndim == 3:
        batch = torch.from_numpy(plain(picture))[None].permute(0, 3, 1, 2)
        flipped: Array = batch.flip(2 + axis)[0].permute(1, 2, 0).numpy()
        return flipped
    return picture.take(np.arange(picture.shape[axis])[::-1], axis)


def _nearest(mask: Array, size: tuple[int, int]) -> Array:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for new, old in zip(size, mask.shape, strict=False)
    )
    resized: Array = mask.take(rows, 0).take(columns, 1)
    return resized
