"""An index that says at which size its sample is wanted, as those of a BucketSampler do."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from PIL import Image

from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Resize
from fmtbench.images.codec import Framing
from fmtbench.images.geometry import fitted


class SizedIndex(int):
    # The height and the width.
    size: tuple[int, int]

    def __new__(cls, index: int, size: tuple[int, int]) -> Self:
        self = super().__new__(cls, index)
        self.size = size
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return SizedIndex, (int(self), self.size)


def framings_of(keys: Sequence[Any]) -> list[Framing] | None:
    """The first decides for all, since accelerate fills up a short batch from other batches."""
    sized = len(keys) and isinstance(keys[0], SizedIndex)
    return [partial(fitted, Resize.of(keys[0].size, "crop"))] * len(keys) if sized else None


def framed_pillow(image: Any, framing: Framing) -> Image.Image:
    """For what a loader of the user's has made of a file."""
    if not isinstance(image, Image.Image):
        raise UsageError(f"A {type(image).__name__} cannot be resized. Load a Pillow image.")
    view = framing(image.height, image.width)
    top, left, height, width = view.box
    box = (left, top, left + width, top + height)
    return image.crop(box).resize(view.size[::-1], Image.Resampling.BILINEAR)
