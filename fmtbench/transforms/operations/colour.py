"""Operations that leave every pixel where it is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fmtbench.transforms import actions
from fmtbench.transforms.actions import Colour, Crop, Erase, Scale, Size
from fmtbench.transforms.dice import PYTHON, Dice
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.operations.geometry import Range
from fmtbench.transforms.picture import PILLOW, Picture

JITTERS = ("brightness", "contrast", "saturation", "hue")
# The other changes go through a table of 256 levels.
_COMPUTED = (*JITTERS, "gray", "sharpness")


def tone(picture: Picture, name: str, amount: float = 0) -> None:
    picture.add(actions.Tone(name, amount, picture.form == PILLOW))


def no_colours(picture: Picture, by_table: bool) -> str | None:
    if picture.channels not in (1, 3):
        return f"it needs an image of 1 or 3 channels, not {picture.channels}"
    if by_table and picture.dtype != np.uint8:
        return f"it needs an image of uint8, not {picture.dtype}"
    return None


@dataclass
class Tone(Operation):
    name: str
    amount: float = 0
    kernels = ("colour", "filters")

    def obstacle(self, picture: Picture) -> str | None:
        return no_colours(picture, self.name not in _COMPUTED)

    def draw(self, picture: Picture, dice: Dice) -> None:
        # The amount of gray is its number of channels, where 0 keeps the image's own.
        amount = self.amount or picture.channels * (self.name == "gray")
        tone(picture, self.name, amount)
        picture.channels = int(amount) if self.name == "gray" else picture.channels


@dataclass
class ColorJitter(Operation):
    # In the order of `JITTERS`.
    ranges: Sequence[Range | None]
    kernels = ("colour",)

    def obstacle(self, picture: Picture) -> str | None:
        return no_colours(picture, by_table=False) if any(self.ranges) else None

    def draw(self, picture: Picture, dice: Dice) -> None:
        order = dice.permutation(len(JITTERS))
        amounts = [dice.uniform(*ends) if ends else None for ends in self.ranges]
        for number in order:
            if (amount := amounts[number]) is not None:
                tone(picture, JITTERS[number], amount)


@dataclass
class GaussianBlur(Operation):
    radii: Size
    sigma: Range
    kernels = ("filters",)
    linear = True

    def draw(self, picture: Picture, dice: Dice) -> None:
        picture.add(actions.Blur(self.radii, dice.uniform(*self.sigma)))


@dataclass
class RandomErasing(Operation):
    p: float
    scale: Range
    ratio: Range
    # A colour, or "pixels" or "colour" for normal noise in each pixel or each channel.
    value: Colour | str
    # timm's erases between these numbers of boxes, which share the area.
    counts: Size | None = None
    cheap = True

    def takes_floats(self, picture: Picture) -> bool:
        return True

    def obstacle(self, picture: Picture) -> str | None:
        if isinstance(self.value, str):
            floats = picture.scale or picture.dtype.kind == "f"
            return None if floats else "it erases with noise, which needs an image of floats"
        fits = len(self.value) in (1, picture.channels)
        return None if fits else f"its value is not one, or one for each of {picture.channels}"

    def draw(self, picture: Picture, dice: Dice) -> None:
        dice, (least, most) = (PYTHON, self.counts) if self.counts else (dice, (1, 1))
        if dice.random() >= self.p:
            return
        count = least + (dice.below(most - least + 1) if most > least else 0)
        for _ in range(count):
            if erase := self._box(picture, dice, count):
                picture.erased.append(erase) if picture.scale else picture.add(erase)

    def _box(self, picture: Picture, dice: Dice, count: int) -> Erase | None:
        height, width = picture.size
        for _ in range(10):
            area = height * width * dice.uniform(*self.scale) / count
            ratio = math.exp(dice.uniform(*map(math.log, self.ratio)))
            down, across = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if down < height and across < width:
                # torchvision draws the noise before the place, and timm from another generator.
                if isinstance(self.value, str):
                    sides = (down, across) if self.value == "pixels" else (1, 1)
                    values = dice.normal((picture.channels, *sides))
                else:
                    values = np.array(self.value, np.float32).reshape(-1, 1, 1)
                top = dice.below(height - down + 1)
                return Erase(Crop(top, dice.below(width - across + 1), down, across), values)
        return None


@dataclass
class Convert(Operation):
    """To another kind of object, with the same pixels or with those scaled to floats."""

    form: str | None
    dtype: torch.dtype | None = None
    kernels = ("floats",)

    def takes_floats(self, picture: Picture) -> bool:
        assert picture.scale is not None
        return self.form != PILLOW and self.dtype in (None, picture.scale.dtype)

    def draw(self, picture: Picture, dice: Dice) -> None:
        picture.form = self.form or picture.form
        if self.dtype is not None and self.dtype.is_floating_point and picture.scale is None:
            picture.set_scale(Scale(self.dtype))


@dataclass
class Normalize(Operation):
    """It follows a `Convert` to floats, and becomes part of it."""

    mean: Colour
    std: Colour

    def takes_floats(self, picture: Picture) -> bool:
        return not (picture.erased or (picture.scale and picture.scale.mean))

    def obstacle(self, picture: Picture) -> str | None:
        if {len(self.mean), len(self.std)} <= {1, picture.channels}:
            return None
        return f"give mean and std one value, or one for each of {picture.channels}"

    def draw(self, picture: Picture, dice: Dice) -> None:
        assert picture.scale is not None
        picture.set_scale(Scale(picture.scale.dtype, self.mean, self.std))
