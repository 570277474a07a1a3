"""`fmtbench.imread`: a Pillow image that is not decoded until something needs its pixels."""

import io
import os
import sys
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

# What may follow 0xFF within a JPEG's scan: stuffing, filling and restarts.
_AMONG_PIXELS = bytes([0x00, 0xFF, *range(0xD0, 0xD8)])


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

    def real(self) -> Image.Image:
        """The same as a plain image, for code that nothing is fused with."""
        return self._new(self.im)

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
    if (image := lazy_image(data)) is not None:
        return image
    with Image.open(path) as opened:
        return opened.convert("RGB")


def reads_as_imread(loader: object) -> bool:
    """Whether it is one of torchvision's loaders that use Pillow."""
    if (module := sys.modules.get("torchvision.datasets.folder")) is None:
        return False
    pillow = sys.modules["torchvision"].get_image_backend() == "PIL"
    return loader is module.pil_loader or (loader is module.default_loader and pillow)


def image_of(data: bytes) -> Image.Image:
    """As `imread`, for a file that has been read."""
    return lazy_image(data) or Image.open(io.BytesIO(data)).convert("RGB")


def lazy_image(data: bytes) -> LazyImage | None:
    """None is for any file that Pillow might refuse, since it does so at once."""
    found = jpeg.size_and_colours(data) if data.startswith(jpeg.SIGNATURE) else None
    if found is None or found[0] * found[1] > (Image.MAX_IMAGE_PIXELS or np.inf):
        return None
    source: Array | Encoded | None = None
    if _is_one_sound_scan(data):
        decode = partial(_decoded, data, found[:2])
        source = Encoded((found[0], found[1], 3), decode, partial(_file, data))
    else:  # Only decoding it tells.
        with suppress(ValueError):
            source = jpeg.decode_box(data, found[:2], (0, 0, *found[:2]), 1)
    return None if source is None else LazyImage(source, lambda: Image.open(io.BytesIO(data)).info)


def _is_one_sound_scan(data: bytes) -> bool:
    """Whether it is whole, with no stray marker among its pixels, such as damage leaves."""
    at = 2
    while at + 4 < len(data) and data[at] == 0xFF and data[at + 1] != 0xDA:
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4])
    if at + 4 >= len(data) or not data.endswith(b"\xff\xd9"):
        return False
    scans = np.frombuffer(data, np.uint8, offset=at + 2)
    markers = scans[1:][(scans[:-2] == 0xFF).nonzero()]
    return not markers.tobytes().translate(None, _AMONG_PIXELS)


def _decoded(data: bytes, size: tuple[int, int], part: Part) -> Array:
    with suppress(ValueError):  # Pillow has the last word on a damaged file.
        if (pixels := jpeg.decode_box(data, size, *part)) is not None:
            return pixels
    return _by_pillow(data)


def _by_pillow(data: bytes) -> Array:
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def _file(data: bytes) -> File | None:
    return File(data, _by_pillow) if jpeg.is_whole_baseline(data) else None
