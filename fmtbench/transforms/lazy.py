"""`fmtbench.imread`: a Pillow image that is not decoded until something needs its pixels."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL import Image

from fmtbench.core.columns import Array
from fmtbench.images import jpeg
from fmtbench.images.encoded import Encoded, File
from fmtbench.images.geometry import Part
from fmtbench.transforms.batching import DECODING, timed


class _LikeImage(type):
    """torchvision looks up settings, such as `fill`, by an image's exact type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Image.Image

    def __hash__(cls) -> int:
        return hash(Image.Image)


class LazyImage(Image.Image, metaclass=_LikeImage):
    """A program takes its `source`. For anything else it is a real image from that moment on."""

    def __init__(self, source: Array | Encoded, info: Callable[[], dict[Any, Any]] = dict) -> None:
        """`source` is H x W x C of uint8, with 1 or 3 channels."""
        super().__init__()
        del self.info
        self._mode = "RGB" if source.shape[2] == 3 else "L"
        self._size, self._info = (source.shape[1], source.shape[0]), info
        # None once it has been loaded, and so may have been drawn on.
        self.source: Array | Encoded | None = source

    @cached_property
    def info(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._info()

    def _loaded(self) -> None:
        if (source := self.source) is not None:
            pixels = timed(DECODING, None, source.whole) if isinstance(source, Encoded) else source
            self._im, self.source = pillow_image(pixels).im, None

    @property
    def im(self) -> Any:
        self._loaded()
        return self._im

    @im.setter
    def im(self, im: Any) -> None:
        self._im, self.source = im, None

    def load(self) -> Any:
        self._loaded()
        return super().load()

    def convert(self, mode: str | None = None, *more: Any, **named: Any) -> Image.Image:
        if self.source is not None and mode == self.mode and not (more or named):
            return LazyImage(self.source, lambda: dict(self.info))
        return super().convert(mode, *more, **named)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Image.Image, (), self.__getstate__()


def pillow_image(pixels: Array) -> Image.Image:
    """It shares no memory with the array."""
    return (
        Image.fromarray(pixels[..., 0]).copy() if pixels.shape[2] == 1 else Image.fromarray(pixels)
    )


def pillow_of(pixels: Array | Encoded, lazily: bool) -> Image.Image:
    if lazily and (isinstance(pixels, Encoded) or pixels.dtype == np.uint8):
        return LazyImage(pixels)
    return pillow_image(
        timed(DECODING, None, pixels.whole) if isinstance(pixels, Encoded) else pixels
    )


def imread(path: str | os.PathLike[str]) -> Image.Image:
    """As `Image.open(path).convert("RGB")`, with the same pixels.

    A JPEG is decoded only when it is used. A fused transform then decodes no more of it than it
    keeps, and does so once for all its views.

    Args:
        path: Of an image file.
    """
    with open(path, "rb") as file:
        data = file.read()
    # Pillow raises at once for a file that is cut short or too large, and so must this.
    ends = data.startswith(jpeg.SIGNATURE) and data.endswith(b"\xff\xd9")
    found = jpeg.size_and_colours(data) if ends else None
    if found is None or found[0] * found[1] > (Image.MAX_IMAGE_PIXELS or np.inf):
        with Image.open(path) as image:
            return image.convert("RGB")
    decode = partial(_decoded, data, found[:2])
    source = Encoded((found[0], found[1], 3), decode, partial(_file, data))
    return LazyImage(source, lambda: Image.open(io.BytesIO(data)).info)


def _decoded(data: bytes, size: tuple[int, int], part: Part) -> Array:
    with suppress(ValueError):  # Pillow has the last word on a damaged file.
        if (pixels := jpeg.decode_top(data, size, part.box[2], part.reduction)) is not None:
            return pixels
    return _by_pillow(data)


def _by_pillow(data: bytes) -> Array:
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def _file(data: bytes) -> File | None:
    return File(data, _by_pillow) if jpeg.is_whole_baseline(data) else None
