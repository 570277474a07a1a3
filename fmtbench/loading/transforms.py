"""Transforms of one sample.

A geometric one only says what to keep of a picture of a given size. So the same choice serves an
image and its mask, and the loader can hand it to the decoder.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fmtbench.core import schema
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields, Size
from fmtbench.dataset.base import Sample
from fmtbench.dataset.framing import framed_sample
from fmtbench.images.codec import Framing
from fmtbench.images.geometry import View, fitted

Transform = Callable[[Any, Any], Any]


class Compose:
    """Several transforms, or several batch transforms, one after another."""

    def __init__(self, *steps: Transform | Iterable[Transform]) -> None:
        self.steps: list[Transform] = []
        for step in steps:
            if isinstance(step, Compose):
                self.steps += step.steps
            elif callable(step):
                self.steps.append(step)
            elif isinstance(step, list | tuple):
                self.steps += Compose(*step).steps
            else:
                raise UsageError(f"A transform must be a function or a list of them, not {step!r}.")

    def __call__(self, value: Any, context: Any) -> Any:
        for step in self.steps:
            value = step(value, context)
        return value


def checked(step: Transform) -> Transform:
    try:
        inspect.signature(getattr(step, "forward", step)).bind("sample", "rng")
    except TypeError:
        raise UsageError(
            f"A transform takes (sample, rng), and {step!r} does not. For a function of the image "
            "alone, use fmtbench.transforms.Apply(function)."
        ) from None
    except ValueError:  # It has no signature to go by.
        pass
    return step


@dataclass(frozen=True)
class Apply:
    """Applies a function of one value, such as a torchvision transform, to one field."""

    function: Callable[[Any], Any]
    field: str = "image"

    def __call__(self, sample: Sample, context: object = None) -> Sample:
        return sample | {self.field: self.function(sample[self.field])}


class Geometric(ABC):
    # Whether its result has one size, whatever it is given.
    sets_size = True
    # How many random numbers it takes for a sample.
    draws = 0

    @abstractmethod
    def view(self, luck: Sequence[float], height: int, width: int) -> View:
        """`luck` holds `draws` numbers from 0 to 1."""

    def __call__(
        self, sample: Sample, rng: np.random.Generator, fields: Fields | None = None
    ) -> Sample:
        return framed_sample(sample, fields or {}, framings([self], 1, rng)[0])


def framings(steps: Sequence[Geometric], count: int, rng: np.random.Generator) -> list[Framing]:
    """What these steps, one after another, do to each of `count` samples."""
    luck = zip(*(rng.random((count, step.draws)).tolist() for step in steps), strict=True)
    return [partial(_chained, steps, each) for each in luck]


def _chained(
    steps: Sequence[Geometric], luck: Sequence[Sequence[float]], height: int, width: int
) -> View:
    view = steps[0].view(luck[0], height, width)
    if len(steps) == 1:
        return view
    return replace(view, then=_chained(steps[1:], luck[1:], *(view.canvas or view.size)))


class Resize(Geometric):
    """To `size`, antialiased. `fit` is "stretch", "crop", "pad" or "shorter", as in `convert`."""

    def __init__(self, size: Size, fit: str = "stretch") -> None:
        self.target = schema.Resize.of(size, fit)
        self.sets_size = fit != "shorter"

    def view(self, luck: Sequence[float], height: int, width: int) -> View:
        return fitted(self.target, height, width)


class CenterCrop(Geometric):
    """The middle of the picture. One that is too small is padded with zeros."""

    def __init__(self, size: Size) -> None:
        target = schema.Resize.of(size)
        self.size = (target.height, target.width)

    def view(self, luck: Sequence[float], height: int, width: int) -> View:
        kept = (min(height, self.size[0]), min(width, self.size[1]))
        box = ((height - kept[0]) // 2, (width - kept[1]) // 2, *kept)
        return View((height, width), box, kept, None if kept == self.size else self.size)


class RandomResizedCrop(Geometric):
    """A random share `scale` of the area, of a random width over height `ratio`, resized."""

    _ATTEMPTS = 10
    draws = 2 + 2 * _ATTEMPTS

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
    ) -> None:
        if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
            raise UsageError("scale and ratio are (least, most) above 0, and scale is at most 1.")
        target = schema.Resize.of(size)
        self.size, self.scale, self.ratio = (target.height, target.width), scale, ratio

    def view(self, luck: Sequence[float], height: int, width: int) -> View:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for for_area, for_ratio in zip(luck[2::2], luck[3::2], strict=True):
            area = height * width * (least + (most - least) * for_area)
            ratio = narrowest * (widest / narrowest) ** for_ratio
            kept = (round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio)))
            if 0 < kept[0] <= height and 0 < kept[1] <= width:
                break
        else:  # The largest box of an allowed ratio.
            kept = (
                min(height, math.ceil(width / narrowest)),
                min(width, math.ceil(height * widest)),
            )
        top, left = int(luck[0] * (height - kept[0] + 1)), int(luck[1] * (width - kept[1] + 1))
        return View((height, width), (top, left, *kept), self.size)


class _RandomFlip(Geometric):
    sets_size = False
    draws = 1
    axis: int

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise UsageError(f"p is a probability, from 0 to 1, and not {p}.")
        self.p = p

    def view(self, luck: Sequence[float], height: int, width: int) -> View:
        whole = (height, width)
        return View(whole, (0, 0, *whole), whole, flip=self.axis if luck[0] < self.p else None)


class RandomHorizontalFlip(_RandomFlip):
    """Swaps left and right with probability `p`."""

    axis = 1


class RandomVerticalFlip(_RandomFlip):
    """Swaps top and bottom with probability `p`."""

    axis = 0
