"""Crops, resizes and flips.

Each only says what to keep of a picture of a given size. So the same choice serves an
image, its mask and its boxes, and the loader can hand it to the decoder.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import numpy as np

from fmtbench.core import schema
from fmtbench.core.errors import UsageError, require_choice
from fmtbench.core.schema import Fields, Size
from fmtbench.dataset.base import Sample
from fmtbench.dataset.framing import framed_sample
from fmtbench.images.codec import Framing
from fmtbench.images.geometry import INTERPOLATIONS, View, fitted


class Geometric(ABC):
    # Whether its result has one size, whatever it is given.
    sets_size = True
    # How many random numbers it takes for a sample.
    draws = 0

    @abstractmethod
    def view(self, uniforms: Sequence[float], height: int, width: int) -> View:
        """`uniforms` holds `draws` numbers from 0 to 1."""

    def __call__(
        self, sample: Sample, rng: np.random.Generator, fields: Fields | None = None
    ) -> Sample:
        return framed_sample(sample, fields or {}, lambda: framings([self], 1, rng)[0])


def framings(steps: Sequence[Geometric], count: int, rng: np.random.Generator) -> list[Framing]:
    """What these steps, one after another, do to each of `count` samples."""
    uniforms = zip(*(rng.random((count, step.draws)).tolist() for step in steps), strict=True)
    return [partial(_chained, steps, each) for each in uniforms]


def _chained(
    steps: Sequence[Geometric], uniforms: Sequence[Sequence[float]], height: int, width: int
) -> View:
    view = steps[0].view(uniforms[0], height, width)
    if len(steps) == 1:
        return view
    return view.followed_by(_chained(steps[1:], uniforms[1:], *(view.canvas or view.size)))


class Resize(Geometric):
    """Resizes, with antialiasing.

    Args:
        size: The length of the shorter side, or `(height, width)`.
        fit: For a picture of other proportions: "stretch" it, "crop" it, "pad" it with zeros, or
            set only its "shorter" side. The default goes by `size`, as torchvision's does.
        interpolation: "bilinear" or "bicubic". A mask always takes the nearest value.
    """

    def __init__(self, size: Size, fit: str | None = None, interpolation: str = "bilinear") -> None:
        fit = fit or (
            "shorter" if np.size(size) == 1 and str(np.ravel(size)[0]).isdecimal() else "stretch"
        )
        require_choice("interpolation", interpolation, INTERPOLATIONS)
        self.target, self.interpolation = schema.Resize.of(size, fit), interpolation
        self.sets_size = fit != "shorter"

    def view(self, uniforms: Sequence[float], height: int, width: int) -> View:
        view = fitted(self.target, height, width)._replace(interpolation=self.interpolation)
        if self.target.fit != "shorter":
            return view
        side, short = self.target.height, min(height, width)
        return view._replace(
            size=(int(side * height / short), int(side * width / short)), aligned=True
        )


class CenterCrop(Geometric):
    """Keeps the middle of a picture. One that is too small is padded with zeros.

    Args:
        size: A number, or `(height, width)`.
    """

    def __init__(self, size: Size) -> None:
        target = schema.Resize.of(size)
        self.size = (target.height, target.width)

    def view(self, uniforms: Sequence[float], height: int, width: int) -> View:
        kept = (min(height, self.size[0]), min(width, self.size[1]))
        box = (round((height - kept[0]) / 2), round((width - kept[1]) / 2), *kept)
        return View((height, width), box, kept, None if kept == self.size else self.size)


def placed_at_random(
    uniforms: Sequence[float], height: int, width: int, kept: tuple[int, int]
) -> tuple[int, int, int, int]:
    down, across = height - kept[0] + 1, width - kept[1] + 1
    return int(uniforms[0] * down), int(uniforms[1] * across), *kept


class RandomResizedCrop(Geometric):
    """Cuts a random box from a picture and resizes it, with antialiasing.

    Args:
        size: Of the result: a number, or `(height, width)`.
        scale: The least and the most share of the picture's area that the box takes.
        ratio: The least and the most of the box's width over its height.
        interpolation: "bilinear" or "bicubic". A mask always takes the nearest value.
    """

    _ATTEMPTS = 10
    draws = 2 + 2 * _ATTEMPTS

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
    ) -> None:
        require_choice("interpolation", interpolation, INTERPOLATIONS)
        if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
            raise UsageError("scale and ratio are (least, most) above 0, and scale is at most 1.")
        target = schema.Resize.of(size)
        self.size, self.scale, self.ratio = (target.height, target.width), scale, ratio
        self.interpolation = interpolation

    def view(self, uniforms: Sequence[float], height: int, width: int) -> View:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for for_area, for_ratio in zip(uniforms[2::2], uniforms[3::2], strict=True):
            area = height * width * (least + (most - least) * for_area)
            ratio = narrowest * (widest / narrowest) ** for_ratio
            kept = (round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio)))
            if 0 < kept[0] <= height and 0 < kept[1] <= width:
                box = placed_at_random(uniforms, height, width, kept)
                break
        else:
            box = self._last_resort(height, width)
        return View((height, width), box, self.size, None, (), self.interpolation)

    def _last_resort(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The largest box of an allowed ratio, in the centre."""
        kept_height = min(height, max(1, round(width / min(self.ratio))))
        kept_width = min(width, max(1, round(height * max(self.ratio))))
        return (height - kept_height) // 2, (width - kept_width) // 2, kept_height, kept_width


class _RandomFlip(Geometric):
    sets_size = False
    draws = 1
    axis: int

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise UsageError(f"p is a probability, from 0 to 1, and not {p}.")
        self.p = p

    def view(self, uniforms: Sequence[float], height: int, width: int) -> View:
        whole = (height, width)
        return View(
            whole, (0, 0, *whole), whole, None, (self.axis,) if uniforms[0] < self.p else ()
        )


class RandomHorizontalFlip(_RandomFlip):
    """Swaps left and right.

    Args:
        p: The probability of doing so.
    """

    axis = 1


class RandomVerticalFlip(_RandomFlip):
    """Swaps top and bottom.

    Args:
        p: The probability of doing so.
    """

    axis = 0
