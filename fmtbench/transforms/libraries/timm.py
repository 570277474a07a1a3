"""The operation that stands for each of timm's own steps."""

import copy
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fmtbench.transforms.actions import Fill
from fmtbench.transforms.dice import Dice
from fmtbench.transforms.libraries.torchvision import filter_of, numbers, pair, require, to_tensor
from fmtbench.transforms.operations import colour, geometry
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.picture import PILLOW, TENSOR, Picture

# By the name of timm's function.
_TONES = {name: name for name in ("invert", "equalize", "solarize", "solarize_add", "posterize")}
_TONES |= {name: name for name in ("contrast", "brightness", "sharpness")}
_TONES |= {"auto_contrast": "autocontrast", "color": "saturation"}
_MATRICES: dict[str, Callable[[float, int, int], tuple[float, ...]]] = {
    "shear_x": lambda amount, height, width: (1, amount, 0, 0, 1, 0),
    "shear_y": lambda amount, height, width: (1, 0, 0, amount, 1, 0),
    "translate_x_rel": lambda amount, height, width: (1, 0, amount * width, 0, 1, 0),
    "translate_y_rel": lambda amount, height, width: (1, 0, 0, 0, 1, amount * height),
    "translate_x_abs": lambda amount, height, width: (1, 0, amount, 0, 1, 0),
    "translate_y_abs": lambda amount, height, width: (1, 0, 0, 0, 1, amount),
}


@dataclass
class _Policy(Operation):
    """A copy of timm's own object, which draws as ever, but whose changes only add actions."""

    policy: Callable[[Picture], object]
    kernels = ("colour", "filters", "warp")

    def obstacle(self, picture: Picture) -> str | None:
        return None if picture.channels == 3 else "the image is not in colour"

    def draw(self, picture: Picture, dice: Dice) -> None:
        self.policy(picture)


def _change(
    name: str, picture: Picture, amount: float = 0, *, fillcolor: Any, resample: Any
) -> Picture:
    if name in _TONES:
        colour.tone(picture, _TONES[name], amount)
        return picture
    resample = random.choice(resample) if isinstance(resample, list | tuple) else resample
    warper = geometry.Warper(filter_of(resample, PILLOW), Fill(fillcolor))
    if name == "rotate":
        warper(picture, -amount)
    else:
        warper.by_matrix(picture, _MATRICES[name](amount, *picture.size))
    return picture


def _recording(changes: Sequence[Any]) -> list[Any]:
    copies = [*map(copy.copy, changes)]
    for change in copies:
        function = getattr(change, "aug_fn", None)
        own = {type(change).__module__, getattr(function, "__module__", "")}
        name = getattr(function, "__name__", type(change).__name__)
        known = own == {"timm.data.auto_augment"} and name in (*_TONES, *_MATRICES, "rotate")
        require(known, f"fmtbench does not know its change {name}")
        fill, resample = change.kwargs["fillcolor"], change.kwargs["resample"]
        require(isinstance(fill, tuple) and len(fill) == 3, "its fill is not a colour")
        filters = resample if isinstance(resample, list | tuple) else [resample]
        require(all(each in (0, 2, 3) for each in filters), "Pillow refuses its interpolation")
        change.aug_fn = partial(_change, name)
    return copies


def operation_for(name: str, step: Any, form: str) -> Operation | None:
    match name:
        case "RandomResizedCropAndInterpolation":
            several = isinstance(step.interpolation, tuple | list)
            given = step.interpolation if several else [step.interpolation]
            filters = [filter_of(each, form) for each in given]
            ranges = pair(step.size), step.scale, step.ratio
            return geometry.RandomResizedCrop(
                *ranges, min(filters), timm=True, choices=filters * several
            )
        case "MaybeToTensor":
            return to_tensor(form) if form == PILLOW else colour.Convert(None)
        case "MaybePILToTensor":
            return colour.Convert(TENSOR if form == PILLOW else None)
        case "RandomErasing":
            require(form != PILLOW and str(step.device) == "cpu", "it works on another device")
            value = "pixels" if step.per_pixel else "colour" if step.rand_color else numbers(0)
            low, high = map(math.exp, step.log_aspect_ratio)
            ranges = (step.min_area, step.max_area), (low, high), value
            return colour.RandomErasing(step.probability, *ranges, (step.min_count, step.max_count))
        case "RandAugment" | "AutoAugment":
            require(form == PILLOW, f"it is given {form}")
            policy = copy.copy(step)
            if name == "RandAugment":
                policy.ops = _recording(step.ops)
            else:
                policy.policy = [*map(_recording, step.policy)]
            return _Policy(policy)
    return None
