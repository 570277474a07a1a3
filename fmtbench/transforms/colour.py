"""fmtbench's steps that change colours, and those that choose among many changes."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from fmtbench.core.errors import UsageError, require_choice, require_whole
from fmtbench.transforms.arguments import Amount, fill_of, filter_of, probability, range_of
from fmtbench.transforms.base import ImageStep
from fmtbench.transforms.operations import colour, geometry, policies
from fmtbench.transforms.operations.base import Chain, Operation
from fmtbench.transforms.operations.geometry import Range


class ColorJitter(ImageStep):
    """Changes brightness, contrast, saturation and hue, in a random order.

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
        self.brightness = range_of("brightness", brightness, 1, 0, np.inf)
        self.contrast = range_of("contrast", contrast, 1, 0, np.inf)
        self.saturation = range_of("saturation", saturation, 1, 0, np.inf)
        self.hue = range_of("hue", hue, 0, -0.5, 0.5)

    def operation(self) -> Operation:
        each = zip(colour.JITTERS, (1, 1, 1, 0), strict=True)
        ranges = ((getattr(self, name), (neutral, neutral)) for name, neutral in each)
        return colour.ColorJitter([None if ends == still else ends for ends, still in ranges])


class RandomGrayscale(ImageStep):
    """Takes the colour out of an image, which keeps its number of channels.

    Args:
        p: The probability of doing so.
    """

    def __init__(self, p: float = 0.1) -> None:
        self.p = probability(p)

    def operation(self) -> Operation:
        return Chain([colour.Tone("gray")], self.p)


class RandomSolarize(ImageStep):
    """Inverts the bright values of an 8-bit image.

    Args:
        threshold: The lowest level to invert.
        p: The probability of doing so.
    """

    def __init__(self, threshold: float = 128, p: float = 0.5) -> None:
        self.threshold, self.p = threshold, probability(p)

    def operation(self) -> Operation:
        return Chain([colour.Tone("solarize", self.threshold)], self.p)


class GaussianBlur(ImageStep):
    """Blurs an image.

    Args:
        kernel_size: An odd number of pixels.
        sigma: The blur's standard deviation in pixels, or the least and the most to draw.
    """

    def __init__(self, kernel_size: int, sigma: float | Range = (0.1, 2.0)) -> None:
        require_whole("kernel_size", kernel_size, 1)
        if kernel_size % 2 == 0:
            raise UsageError(f"kernel_size must be odd, and is {kernel_size}.")
        self.kernel_size = kernel_size
        self.sigma = range_of("sigma", np.resize(sigma, 2).tolist(), 0, 1e-6, np.inf)

    def operation(self) -> Operation:
        return colour.GaussianBlur((self.kernel_size // 2,) * 2, self.sigma)


class RandomErasing(ImageStep):
    """Paints a random box over an image. Masks and boxes stay as they are.

    Args:
        p: The probability of doing so.
        scale: The least and the most share of the image's area that the box takes.
        ratio: The least and the most of the box's height over its width.
        value: A value or a colour, or after `Normalize`, "random" for normal noise.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Range = (0.02, 0.33),
        ratio: Range = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
    ) -> None:
        if isinstance(value, str):
            require_choice("value", value, ["random"])
        self.p, self.value = probability(p), value
        self.scale, self.ratio = (
            range_of("scale", scale, 0, 0, 1),
            range_of("ratio", ratio, 1, 1e-3, 1e3),
        )

    def operation(self) -> Operation:
        value = "pixels" if isinstance(self.value, str) else tuple(np.ravel(self.value).tolist())
        return colour.RandomErasing(self.p, self.scale, self.ratio, value)


class RandAugment(ImageStep):
    """Makes a few changes to an 8-bit image, drawn from 14. Masks and boxes follow.

    Args:
        num_ops: How many.
        magnitude: How strong each is, from 0 to 30.
        interpolation: "nearest" or "bilinear".
        fill: The value or the colour of what comes into view.
        mask_fill: The same for a mask.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        interpolation: str = "nearest",
        fill: float | Sequence[float] = 0,
        mask_fill: int = 0,
    ) -> None:
        require_whole("num_ops", num_ops, 0)
        if magnitude not in range(31):
            raise UsageError(f"magnitude is a whole number from 0 to 30, and not {magnitude!r}.")
        self.num_ops, self.magnitude = num_ops, magnitude
        self.warper = geometry.Warper(
            filter_of(interpolation, warps=True), fill_of(fill, mask_fill)
        )

    def operation(self) -> Operation:
        space = lru_cache(64)(partial(policies.usual_space, wide=False))
        return policies.RandAugment(space, self.warper, False, self.num_ops, self.magnitude)


class TrivialAugmentWide(ImageStep):
    """Makes one change of a random strength to an 8-bit image. Masks and boxes follow.

    Args:
        interpolation: "nearest" or "bilinear".
        fill: The value or the colour of what comes into view.
        mask_fill: The same for a mask.
    """

    def __init__(
        self, interpolation: str = "nearest", fill: float | Sequence[float] = 0, mask_fill: int = 0
    ) -> None:
        self.warper = geometry.Warper(
            filter_of(interpolation, warps=True), fill_of(fill, mask_fill)
        )

    def operation(self) -> Operation:
        space = lru_cache(64)(partial(policies.usual_space, wide=True))
        return policies.RandAugment(space, self.warper, False, 1, None)
