"""Random changes of colour."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields
from fmtbench.dataset.base import Sample
from fmtbench.dataset.framing import as_tensor, is_view, pictures_of
from fmtbench.transforms.normalize import WHITE, planes_of

Amount = float | Sequence[float] | None

_GRAY = (0.2989, 0.587, 0.114)


class ColorJitter:
    """Changes brightness, contrast, saturation and hue, in a random order, as torchvision's does.

    All images of a sample get the same change, and masks none.

    Args:
        brightness: A number `b` draws a factor from `1 - b` to `1 + b`, and a pair draws one from
            between its two values. A factor of 1 changes nothing, and 0 gives black.
        contrast: Likewise. A factor of 0 gives the image's mean gray.
        saturation: Likewise. A factor of 0 gives the image in gray.
        hue: A number `h`, up to 0.5, draws a turn of the colour wheel from `-h` to `h`, and a pair
            draws one from between its two values. 0.5 is half a turn.
    """

    def __init__(
        self, brightness: Amount = 0, contrast: Amount = 0, saturation: Amount = 0, hue: Amount = 0
    ) -> None:
        self.brightness = _range("brightness", brightness, 1, 0, np.inf)
        self.contrast = _range("contrast", contrast, 1, 0, np.inf)
        self.saturation = _range("saturation", saturation, 1, 0, np.inf)
        self.hue = _range("hue", hue, 0, -0.5, 0.5)

    def __call__(
        self, sample: Sample, rng: np.random.Generator, fields: Fields | None = None
    ) -> Sample:
        changes, fields = self.draw(rng), fields or {}
        images = (name for name, kind in pictures_of(sample, fields).items() if kind == "image")
        drawn = {name: self.draw(rng) if is_view(name, fields) else changes for name in images}
        return sample | {n: jittered(as_tensor(n, sample[n], "image"), drawn[n]) for n in drawn}

    def draw(self, rng: np.random.Generator) -> list[tuple[str, float]]:
        """The name and the amount of each change, in order."""
        ranges = ((name, getattr(self, name)) for name in rng.permutation([*_CHANGES]).tolist())
        return [(name, rng.uniform(*ends)) for name, ends in ranges if ends is not None]


def _range(
    name: str, amount: Any, neutral: float, least: float, most: float
) -> tuple[float, float] | None:
    ends = np.asarray(amount or 0, float)
    if ends.ndim == 0:
        ends = np.array([max(neutral - ends, 0 if neutral else -np.inf), neutral + ends])
    if ends.shape != (2,) or not least <= ends[0] <= ends[1] <= most:
        raise UsageError(
            f"{name} is a number of 0 or more, or a pair (least, most), that keeps within {least} "
            f"to {most}. It cannot be {amount!r}."
        )
    return None if ends[0] == ends[1] == neutral else (float(ends[0]), float(ends[1]))


def jittered(image: torch.Tensor, changes: Sequence[tuple[str, float]]) -> torch.Tensor:
    """Of C x H x W or H x W. The work is in place on one float copy, which fits in the cache."""
    if not changes:
        return image
    channels = len(image) if image.ndim == 3 else 1
    if channels not in (1, 3):
        raise UsageError(f"ColorJitter needs an image of 1 or 3 channels, not {channels}.")
    white, whole = WHITE.get(image.dtype, 1), not image.is_floating_point()
    in_numpy = image.dtype == torch.uint8 and image.is_cpu
    planes = torch.empty(image.shape).copy_(planes_of(image) if in_numpy else image)
    for name, amount in changes:
        if channels == 3 or name in ("brightness", "contrast"):
            _CHANGES[name](planes.view(channels, -1), amount, white, whole)
    result = torch.empty_like(image)
    if not in_numpy or image.ndim == 2:
        return result.copy_(planes)
    # Plane by plane, which takes a third of the time of torch's one copy.
    for target, plane in zip(result.numpy(), planes.numpy().astype(np.uint8), strict=True):
        target[...] = plane
    return result


def _clip(planes: torch.Tensor, factor: float, white: int, whole: bool) -> None:
    if factor > 1 or not whole:  # A blend of two values in range is in range.
        planes.clamp_(0, white)
    if whole:  # torchvision rounds down after each change.
        planes.floor_()


def _gray(planes: torch.Tensor, whole: bool) -> torch.Tensor:
    if len(planes) == 1:
        return planes[0]
    red, green, blue = planes.unbind()
    gray = (red * _GRAY[0]).add_(green, alpha=_GRAY[1]).add_(blue, alpha=_GRAY[2])
    return gray.floor_() if whole else gray


def _brightness(planes: torch.Tensor, factor: float, white: int, whole: bool) -> None:
    _clip(planes.mul_(factor), factor, white, whole)


def _contrast(planes: torch.Tensor, factor: float, white: int, whole: bool) -> None:
    rest = _gray(planes, whole).mean() * (1 - factor)
    _clip(torch.add(rest, planes, alpha=factor, out=planes), factor, white, whole)


def _saturation(planes: torch.Tensor, factor: float, white: int, whole: bool) -> None:
    rest = _gray(planes, whole).mul_(1 - factor)
    _clip(torch.add(rest, planes, alpha=factor, out=planes), factor, white, whole)


def _hue(planes: torch.Tensor, turn: float, white: int, whole: bool) -> None:
    """A turn in HSV, with no division and no branch.

    A pixel keeps its least and its most value. With the wheel measured as six times their
    difference, the chroma, a channel falls from the most to the least between one and two chromas
    away from its own colour.
    """
    red, green, blue = planes
    most, least = torch.maximum(red, green), torch.minimum(red, green)
    torch.maximum(most, blue, out=most)
    torch.minimum(least, blue, out=least)
    chroma = most - least
    angle = (green + blue).sub_(red).add_(chroma).sub_(least).copysign_(green - blue)
    base = least - chroma
    for plane, own_colour in zip(planes, (0, 2, 4), strict=True):
        torch.add(angle, chroma, alpha=(6 * turn - own_colour + 3) % 6 - 3, out=plane)
        plane.abs_().sub_(chroma, alpha=3).abs_().add_(base).clamp_(least, most)
    if whole:
        planes.round_()


_CHANGES = {
    "brightness": _brightness,
    "contrast": _contrast,
    "saturation": _saturation,
    "hue": _hue,
}
