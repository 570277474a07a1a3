"""fmtbench's steps that move pixels. Masks and boxes move with them."""

from collections.abc import Sequence

import numpy as np

from fmtbench.core import schema
from fmtbench.core.errors import UsageError, require_choice, require_whole
from fmtbench.core.schema import Size
from fmtbench.transforms.arguments import Amount, fill_of, filter_of, probability, range_of, size_of
from fmtbench.transforms.base import ImageStep
from fmtbench.transforms.operations import geometry
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.operations.geometry import Range

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


class Resize(ImageStep):
    """Resizes, with antialiasing.

    Args:
        size: The length of the shorter side, or `(height, width)`.
        fit: For a picture of other proportions: "stretch" it, "crop" it, "pad" it with zeros, or
            set only its "shorter" side. The default goes by `size`, as torchvision's does.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest". A mask always takes the last.
    """

    changes_size = True

    def __init__(self, size: Size, fit: str | None = None, interpolation: str = "bilinear") -> None:
        one_side = np.size(size) == 1 and str(np.ravel(size)[0]).strip().isdecimal()
        self.target = schema.Resize.of(size, fit or ("shorter" if one_side else "stretch"))
        self.size = None if self.target.fit == "shorter" else size_of(size)
        self.interpolation = interpolation
        filter_of(interpolation)

    def operation(self) -> Operation:
        return geometry.Fit(self.target, filter_of(self.interpolation))


class CenterCrop(ImageStep):
    """Keeps the middle of a picture. One that is too small is padded with zeros.

    Args:
        size: A number, or `(height, width)`.
    """

    size: tuple[int, int]

    def __init__(self, size: Size) -> None:
        self.size = size_of(size)

    def operation(self) -> Operation:
        return geometry.CenterCrop(self.size)


class RandomCrop(ImageStep):
    """Cuts a box of one size from a random place.

    Args:
        size: A number, or `(height, width)`.
        padding: How many pixels to add on each side first.
        pad_if_needed: Whether to pad a picture that is smaller than `size`.
        fill: The value or the colour of the padding.
        padding_mode: "constant", "edge", "reflect" or "symmetric".
        mask_fill: The value of a mask's padding.
    """

    size: tuple[int, int]

    def __init__(
        self,
        size: Size,
        padding: int = 0,
        pad_if_needed: bool = False,
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
        mask_fill: int = 0,
    ) -> None:
        require_whole("padding", padding, 0)
        require_choice("padding_mode", padding_mode, _PADDING_MODES)
        self.size, self.padding, self.pad_if_needed = size_of(size), padding, pad_if_needed
        self.fill, self.padding_mode = fill_of(fill, mask_fill), padding_mode

    def operation(self) -> Operation:
        both = (self.padding, self.padding)
        pad = geometry.Pad((both, both), self.padding_mode, self.fill)
        return geometry.RandomCrop(self.size, pad, self.pad_if_needed)


class RandomResizedCrop(ImageStep):
    """Cuts a random box from a picture and resizes it, with antialiasing.

    Args:
        size: Of the result: a number, or `(height, width)`.
        scale: The least and the most share of the picture's area that the box takes.
        ratio: The least and the most of the box's width over its height.
        interpolation: As for `Resize`.
    """

    size: tuple[int, int]

    def __init__(
        self,
        size: Size,
        scale: Range = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
    ) -> None:
        if not (0 < scale[0] <= scale[1] <= 1 and 0 < ratio[0] <= ratio[1]):
            raise UsageError("scale and ratio are (least, most) above 0, and scale is at most 1.")
        self.size, self.scale, self.ratio = size_of(size), scale, ratio
        self.interpolation = interpolation
        filter_of(interpolation)

    def operation(self) -> geometry.RandomResizedCrop:
        ranges = self.size, self.scale, self.ratio
        return geometry.RandomResizedCrop(*ranges, filter_of(self.interpolation))


class RandomHorizontalFlip(ImageStep):
    """Swaps left and right.

    Args:
        p: The probability of doing so.
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def operation(self) -> Operation:
        return geometry.Flip(1, self.p)


class RandomVerticalFlip(RandomHorizontalFlip):
    """Swaps top and bottom.

    Args:
        p: The probability of doing so.
    """

    def operation(self) -> Operation:
        return geometry.Flip(0, self.p)


class RandomAffine(ImageStep):
    """Turns, shifts, scales and shears a picture about its centre. Its size stays.

    Args:
        degrees: The most to turn it either way, or the least and the most to turn it clockwise.
        translate: The most to shift it, as shares of its width and of its height.
        scale: The least and the most factor.
        shear: As `degrees`, for a shear along the rows.
        interpolation: "nearest" or "bilinear". A mask always takes the nearest value.
        fill: The value or the colour of what comes into view.
        mask_fill: The same for a mask.
    """

    _sign = 1

    def __init__(
        self,
        degrees: Amount,
        translate: Range | None = None,
        scale: Range | None = None,
        shear: Amount = None,
        interpolation: str = "nearest",
        fill: float | Sequence[float] = 0,
        mask_fill: int = 0,
    ) -> None:
        self.degrees = range_of("degrees", degrees, 0, -360, 360)
        self.translate, self.scale = translate, scale and range_of("scale", scale, 1, 1e-3, 1e3)
        self.shear = range_of("shear", shear, 0, -89, 89) if shear else ()
        self.warper = geometry.Warper(
            filter_of(interpolation, warps=True), fill_of(fill, mask_fill)
        )

    def operation(self) -> Operation:
        ranges = self.translate, self.scale, self.shear
        return geometry.RandomAffine(self.degrees, self.warper, *ranges, sign=self._sign)


class RandomRotation(RandomAffine):
    """Turns a picture about its centre. Its size stays.

    Args:
        degrees: The most to turn it either way, or the least and the most to turn it anticlockwise.
        interpolation: "nearest" or "bilinear". A mask always takes the nearest value.
        fill: The value or the colour of what comes into view.
        mask_fill: The same for a mask.
    """

    _sign = -1

    def __init__(
        self,
        degrees: Amount,
        interpolation: str = "nearest",
        fill: float | Sequence[float] = 0,
        mask_fill: int = 0,
    ) -> None:
        super().__init__(degrees, interpolation=interpolation, fill=fill, mask_fill=mask_fill)
