"""RandAugment, TrivialAugment and AutoAugment: a few changes, drawn from one list of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fmtbench.transforms.actions import Size
from fmtbench.transforms.dice import Dice
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.operations.colour import no_colours, tone
from fmtbench.transforms.operations.geometry import Warper, wrong_fill
from fmtbench.transforms.picture import Picture

# For an image of some size: each change, with its magnitudes, and whether it goes either way.
Space = Callable[[Size], Mapping[str, tuple[Sequence[float], bool]]]

_BLENDS = {"Brightness": "brightness", "Color": "saturation", "Contrast": "contrast"}
_BLENDS["Sharpness"] = "sharpness"


def usual_space(size: Size, wide: bool) -> dict[str, tuple[Sequence[float], bool]]:
    """RandAugment's, or if `wide`, TrivialAugment's."""
    shear, turn, blend, bits = (0.99, 135, 0.99, 6) if wide else (0.3, 30, 0.9, 4)
    down, across = (32, 32) if wide else (150 / 331 * side for side in size)
    most = {"ShearX": shear, "ShearY": shear, "TranslateX": across, "TranslateY": down}
    most |= {"Rotate": turn} | dict.fromkeys(_BLENDS, blend)
    steps = np.linspace(0, 1, 31)
    return {
        "Identity": ((), False),
        **{name: ((end * steps).tolist(), True) for name, end in most.items()},
        "Posterize": ((8 - np.rint(bits * steps)).tolist(), False),
        "Solarize": ((255 - 255 * steps).tolist(), False),
        "AutoContrast": ((), False),
        "Equalize": ((), False),
    }


@dataclass
class _Policy(Operation):
    space: Space
    warper: Warper
    # torchvision's two versions draw a sign in different ways.
    v1: bool
    kernels = ("colour", "filters", "warp")

    def obstacle(self, picture: Picture) -> str | None:
        return no_colours(picture, by_table=True) or wrong_fill(self.warper.fill, picture)

    def _signed(self, magnitude: float, signed: bool, dice: Dice) -> float:
        negative = signed and (dice.below(2) if self.v1 else dice.random() <= 0.5)
        return -magnitude if negative else magnitude

    def _change(self, picture: Picture, name: str, magnitude: float) -> None:
        if name.startswith("Shear"):
            degrees = math.degrees(math.atan(magnitude))
            shear = (degrees, 0.0) if name == "ShearX" else (0.0, degrees)
            self.warper(picture, shear=shear, centre=(0, 0))
        elif name.startswith("Translate"):
            pixels = int(magnitude)
            self.warper(picture, shift=(pixels, 0) if name == "TranslateX" else (0, pixels))
        elif name == "Rotate":
            self.warper(picture, -magnitude)
        elif name in _BLENDS:
            tone(picture, _BLENDS[name], 1 + magnitude)
        elif name != "Identity":
            tone(picture, name.lower(), magnitude)


@dataclass
class RandAugment(_Policy):
    count: int
    # Which of the magnitudes. None draws one for each change, as TrivialAugment does.
    magnitude: int | None

    def draw(self, picture: Picture, dice: Dice) -> None:
        space = [*self.space(picture.size).items()]
        for _ in range(self.count):
            name, (magnitudes, signed) = space[dice.below(len(space))]
            magnitude = 0.0
            if magnitudes:
                chosen = dice.below(len(magnitudes)) if self.magnitude is None else self.magnitude
                magnitude = self._signed(magnitudes[chosen], signed, dice)
            self._change(picture, name, magnitude)


@dataclass
class AutoAugment(_Policy):
    # Each has changes, with a probability and the number of a magnitude.
    policies: Sequence[Sequence[tuple[str, float, int | None]]]

    def draw(self, picture: Picture, dice: Dice) -> None:
        space, policy = self.space(picture.size), self.policies[dice.below(len(self.policies))]
        # The first version draws everything at the start, whether or not it is used.
        chances = [dice.random() for _ in range(2 * self.v1)]
        signs = [dice.below(2) for _ in chances]
        for at, (name, p, number) in enumerate(policy):
            if (chances[at] if self.v1 else dice.random()) <= p:
                magnitudes, signed = space[name]
                magnitude = magnitudes[number] if magnitudes and number is not None else 0.0
                if self.v1:
                    magnitude *= -1 if signed and not signs[at] else 1
                else:
                    magnitude = self._signed(magnitude, signed, dice)
                self._change(picture, name, magnitude)
