"""Operations that move pixels. They round, and draw, as torchvision's do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from fmtbench.core import schema
from fmtbench.images.geometry import fitted, require_possible
from fmtbench.transforms import actions
from fmtbench.transforms.actions import Crop, Fill, Size
from fmtbench.transforms.dice import PYTHON, Dice
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.picture import PILLOW, Picture

Range = tuple[float, float]
Margins = tuple[Size, Size]


class _Cut(Operation):
    kernels = ("resample",)


def wrong_fill(fill: Fill, picture: Picture) -> str | None:
    if len(fill.image or (0,)) in (1, picture.channels):
        return None
    return f"its fill is not one value, or one for each of {picture.channels} channels"


@dataclass
class Flip(_Cut):
    axis: int
    p: float
    linear = cheap = True

    def draw(self, picture: Picture, dice: Dice) -> None:
        if dice.random() < self.p:
            picture.flip(self.axis)


@dataclass
class CenterCrop(_Cut):
    size: Size
    cheap = True

    def takes_floats(self, picture: Picture) -> bool:
        inside = picture.size[0] >= self.size[0] and picture.size[1] >= self.size[1]
        return inside and not picture.erased

    def draw(self, picture: Picture, dice: Dice) -> None:
        _pad_to(picture, self.size)
        (height, width), size = picture.size, self.size
        picture.crop(Crop(round((height - size[0]) / 2), round((width - size[1]) / 2), *size))


def _pad_to(picture: Picture, size: Size) -> None:
    down, across = max(0, size[0] - picture.size[0]), max(0, size[1] - picture.size[1])
    margins = (down // 2, down - down // 2), (across // 2, across - across // 2)
    picture.pad(actions.Pad(margins, "constant", Fill()))


@dataclass
class Pad(_Cut):
    margins: Margins
    mode: str = "constant"
    fill: Fill = Fill()  # noqa: RUF009
    cheap = True

    def obstacle(self, picture: Picture) -> str | None:
        if picture.boxes and self.mode != "constant":
            return f"the padding mode {self.mode} repeats objects, and not their boxes"
        return wrong_fill(self.fill, picture)

    def draw(self, picture: Picture, dice: Dice) -> None:
        picture.pad(actions.Pad(self.margins, self.mode, self.fill))


@dataclass
class RandomCrop(_Cut):
    size: Size
    pad: Pad
    pad_if_needed: bool = False
    # torchvision's first version pads in two steps, and draws for both sides if either has room.
    v1: bool = False
    cheap = True

    def _margins(self, picture: Picture) -> Margins:
        (top, bottom), (left, right) = self.pad.margins
        down = max(0, self.size[0] - picture.size[0] - top - bottom) * self.pad_if_needed
        across = max(0, self.size[1] - picture.size[1] - left - right) * self.pad_if_needed
        return (top + down, bottom + down), (left + across, right + across)

    def takes_floats(self, picture: Picture) -> bool:
        return not (picture.erased or any(map(any, self._margins(picture))))

    def obstacle(self, picture: Picture) -> str | None:
        (down, across), (height, width) = map(sum, self._margins(picture)), picture.size
        if height + down < self.size[0] or width + across < self.size[1]:
            return f"a crop of {self.size} is larger than the image, which is {picture.size}"
        return self.pad.obstacle(picture)

    def draw(self, picture: Picture, dice: Dice) -> None:
        margins = self._margins(picture)
        if self.v1 and self.pad.mode != "constant":
            self.pad.draw(picture, dice)
            down, across = (a[0] - b[0] for a, b in zip(margins, self.pad.margins, strict=True))
            margins = (down, down), (across, across)
        picture.pad(actions.Pad(margins, self.pad.mode, self.pad.fill))
        down, across = picture.size[0] - self.size[0], picture.size[1] - self.size[1]
        both = self.v1 and (down or across)
        top = dice.below(down + 1) if down or both else 0
        picture.crop(Crop(top, dice.below(across + 1) if across or both else 0, *self.size))


class _Resizing(_Cut):
    filter: str
    mask_filter: str
    exact: ClassVar[bool] = True

    def takes_floats(self, picture: Picture) -> bool:
        # The others overshoot, which floats keep and 8 bits do not.
        plain = not (picture.erased or (picture.scale and picture.scale.mean))
        return plain and self.filter not in ("bicubic", "lanczos")

    def _resize(self, picture: Picture, size: Size, filter: str | None = None) -> None:
        require_possible(picture.size, size)
        picture.resize(actions.Resize(size, filter or self.filter, self.mask_filter, self.exact))


def shorter_side(size: Size, short: int | None, most: int | None = None) -> Size:
    """With its shorter side at `short`, unless the longer would then exceed `most`."""
    low, high = sorted(size)
    if short is not None:
        low, high = short, int(short * high / low)
    if most and (high > most or short is None):
        low, high = int(most * low / high), most
    return (high, low) if size[1] <= size[0] else (low, high)


@dataclass
class Resize(_Resizing):
    # The new size, from the present one.
    sizing: Callable[[Size, Dice], Size]
    filter: str
    mask_filter: str = "nearest-exact"

    def draw(self, picture: Picture, dice: Dice) -> None:
        self._resize(picture, self.sizing(picture.size, dice))


@dataclass
class Fit(_Resizing):
    """To a size, in one of the ways that `convert` has."""

    target: schema.Resize
    filter: str
    mask_filter: str = "nearest-exact"

    def takes_floats(self, picture: Picture) -> bool:
        return self.target.fit != "pad" and super().takes_floats(picture)

    def draw(self, picture: Picture, dice: Dice) -> None:
        if self.target.fit == "shorter":
            self._resize(picture, shorter_side(picture.size, self.target.height))
            return
        view = fitted(self.target, *picture.size)
        picture.crop(Crop(*view.box))
        self._resize(picture, view.size)
        _pad_to(picture, view.canvas or view.size)


@dataclass
class RandomResizedCrop(_Resizing):
    size: Size
    scale: Range
    ratio: Range
    filter: str
    mask_filter: str = "nearest-exact"
    # timm's draws from Python's generator, and may then choose among filters.
    timm: bool = False
    choices: Sequence[str] = ()
    exact = False

    def draw(self, picture: Picture, dice: Dice) -> None:
        dice = PYTHON if self.timm else dice
        picture.crop(self.box(picture.size, dice))
        chosen = self.choices[dice.below(len(self.choices))] if self.choices else None
        self._resize(picture, self.size, chosen)

    def box(self, size: Size, dice: Dice) -> Crop:
        (height, width), narrowest, widest = size, math.log(self.ratio[0]), math.log(self.ratio[1])
        for _ in range(10):
            area = height * width * dice.uniform(*self.scale)
            ratio = math.exp(dice.uniform(narrowest, widest))
            down, across = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < down <= height and 0 < across <= width:
                top = dice.below(height - down + 1)
                return Crop(top, dice.below(width - across + 1), down, across)
        # The largest box of an allowed ratio, in the centre.
        down = min(height, max(1, round(width / min(self.ratio))))
        across = min(width, max(1, round(height * max(self.ratio))))
        return Crop((height - down) // 2, (width - across) // 2, down, across)


@dataclass
class Warper:
    """How the pixels of an affine map are made."""

    filter: str
    fill: Fill

    def __call__(
        self,
        picture: Picture,
        angle: float = 0,
        shift: Range = (0, 0),
        scale: float = 1,
        shear: Range = (0, 0),
        centre: Sequence[float] | None = None,
    ) -> None:
        """Angles are degrees clockwise, and pairs are x and y."""
        cos, sin = (round(each(math.radians(angle)), 15) for each in (math.cos, math.sin))
        slant_x, slant_y = (math.tan(math.radians(each)) for each in shear)
        a, c = cos + sin * slant_y, sin - cos * slant_y
        b, d = -a * slant_x - sin, cos - c * slant_x
        # Turning and shearing keep areas, so their inverse needs no determinant.
        a, b, c, d = d / scale, -b / scale, -c / scale, a / scale
        x, y = centre or (picture.size[1] / 2, picture.size[0] / 2)
        u, v = x + shift[0], y + shift[1]
        self.by_matrix(picture, (a, b, x - (a * u + b * v), c, d, y - (c * u + d * v)))

    def by_matrix(self, picture: Picture, matrix: tuple[float, ...]) -> None:
        picture.warp(actions.Warp(matrix, self.filter, self.fill, picture.form == PILLOW))


@dataclass
class RandomAffine(Operation):
    degrees: Range
    warper: Warper
    # The most, as shares of the width and the height.
    translate: Range | None = None
    scale: Range | None = None
    # One range of degrees, for x, or two.
    shear: Sequence[float] = ()
    centre: Sequence[float] | None = None
    # A rotation's angle counts the other way.
    sign: int = 1
    kernels = ("warp",)

    def obstacle(self, picture: Picture) -> str | None:
        return wrong_fill(self.warper.fill, picture)

    def draw(self, picture: Picture, dice: Dice) -> None:
        angle, shift, shear = self.sign * dice.uniform(*self.degrees), (0, 0), [0.0, 0.0]
        if self.translate:
            x, y = self.translate[0] * picture.size[1], self.translate[1] * picture.size[0]
            shift = round(dice.uniform(-x, x)), round(dice.uniform(-y, y))
        scale = dice.uniform(*self.scale) if self.scale else 1
        for axis in range(len(self.shear) // 2):
            shear[axis] = dice.uniform(*self.shear[2 * axis : 2 * axis + 2])
        self.warper(picture, angle, shift, scale, (shear[0], shear[1]), self.centre)
