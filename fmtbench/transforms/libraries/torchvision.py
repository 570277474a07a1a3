"""The operation that stands for each of torchvision's steps, in both its versions."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from PIL import Image

from fmtbench.transforms.actions import Colour, Fill, Size
from fmtbench.transforms.dice import Dice
from fmtbench.transforms.operations import colour, geometry, policies
from fmtbench.transforms.operations.base import Chain, Operation
from fmtbench.transforms.picture import PILLOW, TENSOR, TV_IMAGE

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# By Pillow's number.
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# The change that each step makes with the probability `p`, and its attribute that says how much.
_TONES = {
    "RandomGrayscale": ("gray", ""),
    "RandomInvert": ("invert", ""),
    "RandomPosterize": ("posterize", "bits"),
    "RandomSolarize": ("solarize", "threshold"),
    "RandomAdjustSharpness": ("sharpness", "sharpness_factor"),
    "RandomAutocontrast": ("autocontrast", ""),
    "RandomEqualize": ("equalize", ""),
}


class UnfusedError(Exception):
    """Why a step of a known kind must run unchanged."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnfusedError(reason)


def is_v2(step: object) -> bool:
    return type(step).__module__.startswith("torchvision.transforms.v2.")


def tv(name: str) -> Any:
    """One of `tv_tensors`' classes, or if the program has not imported those, one of nothing."""
    return getattr(sys.modules.get("torchvision.tv_tensors"), name, UnfusedError)


def filter_of(interpolation: Any, form: str, antialias: bool | None = True) -> str:
    name = getattr(interpolation, "value", interpolation)
    name = _FILTERS.get(name, name)
    if name in ("nearest", "nearest-exact"):
        return "nearest-pillow" if form == PILLOW else str(name)
    require(name in _FILTERS.values(), f"its interpolation is {name}")
    require(form == PILLOW or antialias, "it does not antialias")
    require(form == PILLOW or name != "lanczos", "its interpolation is lanczos, on a tensor")
    return str(name)


def _filters(step: Any, form: str) -> tuple[str, str]:
    """For the image and for masks."""
    name = filter_of(step.interpolation, form, step.antialias)
    exact = getattr(step.interpolation, "value", step.interpolation) == "nearest-exact"
    return name, "nearest-exact" if exact else "nearest"


def pair(size: Sequence[Any]) -> Size:
    whole = len(size) == 2 and all(isinstance(side, int) and side > 0 for side in size)
    require(whole, "its size is not two whole numbers")
    return size[0], size[1]


def numbers(values: Any) -> Colour:
    values = values.tolist() if hasattr(values, "tolist") else values
    values = values if isinstance(values, Sequence) and not isinstance(values, str) else [values]
    flat = not any(getattr(value, "ndim", isinstance(value, Sequence)) for value in values)
    require(values and flat, "it needs a number for each channel")
    return tuple(map(float, values))


def _by_type(setting: Any, kind: type) -> Any:
    if not isinstance(setting, dict):
        return setting
    require(kind in setting or "others" in setting, f"it has no setting for {kind.__name__}")
    return setting.get(kind, setting.get("others"))


def _type_of(form: str) -> type:
    kind: type = {PILLOW: Image.Image, TENSOR: torch.Tensor}.get(form) or tv("Image")
    return kind


def _fill(step: Any, form: str) -> Fill:
    image = _by_type(step.fill, _type_of(form))
    known = not isinstance(step.fill, dict) or step.fill.keys() & {tv("Mask"), "others"}
    mask = numbers((_by_type(step.fill, tv("Mask")) if known else 0) or 0)
    fill = Fill(None if image is None else numbers(image), mask[0])
    require(all(v in range(256) for v in fill.image or ()), "its fill is not a level from 0 to 255")
    return fill


def _warper(step: Any, form: str) -> geometry.Warper:
    name = filter_of(step.interpolation, form)
    usable = ("nearest", "nearest-pillow", "bilinear", *["bicubic"] * (form == PILLOW))
    require(name in usable, f"its interpolation is {name}, on {form}")
    return geometry.Warper(name, _fill(step, form))


def _pad(step: Any, form: str, parsed: bool) -> geometry.Pad:
    given = [*step.padding] if isinstance(step.padding, Sequence) else [step.padding or 0]
    usable = len(given) in (1, 2, 4) and all(isinstance(n, int) and n >= 0 for n in given)
    require(usable, "its padding is negative")
    left, top, right, bottom = (given * 4)[:4]
    if parsed:  # v2's RandomCrop keeps them in another order.
        top, right = right, top
    return geometry.Pad(((top, bottom), (left, right)), step.padding_mode, _fill(step, form))


def _sizing(size: Any, most: int | None) -> Callable[[Size, Dice], Size]:
    sides = [size] if isinstance(size, int) else [*(size or ())]
    require(most is None or (len(sides) < 2 and most > sum(sides)), "torchvision refuses its size")
    if len(sides) == 2:
        both = pair(sides)
        return lambda size, dice: both
    return lambda size, dice: geometry.shorter_side(size, sides[0] if sides else None, most)


def _random_sizing(name: str, step: Any) -> Callable[[Size, Dice], Size]:
    def sizing(size: Size, dice: Dice) -> Size:
        if name == "RandomResize":
            side = step.min_size + dice.below(step.max_size - step.min_size)
            return geometry.shorter_side(size, side)
        if name == "ScaleJitter":
            factor = min(step.target_size[1] / size[0], step.target_size[0] / size[1])
            factor *= dice.uniform(*step.scale_range)
        else:
            factor = step.min_size[dice.below(len(step.min_size))] / min(size)
            factor = min(factor, step.max_size / max(size)) if step.max_size else factor
        return int(size[0] * factor), int(size[1] * factor)

    return sizing


def _space(step: Any, bins: int) -> policies.Space:
    """The library's own magnitudes, since a threshold may lie exactly on a level."""

    @lru_cache(256)
    def space(size: Size) -> dict[str, tuple[Sequence[float], bool]]:
        if is_v2(step):
            each = step._AUGMENTATION_SPACE.items()
            found = {name: (make(bins, *size), signed) for name, (make, signed) in each}
        else:
            found = step._augmentation_space(bins, *[size] * ("Trivial" not in type(step).__name__))
        listed = {
            n: (m.tolist() if m is not None and m.ndim else [], s) for n, (m, s) in found.items()
        }
        if is_v2(step) and "Solarize" in listed:
            listed["Solarize"] = [255 * share for share in listed["Solarize"][0]], False
        return {**listed}

    require("_AUGMENTATION_SPACE" not in vars(step), "its list of changes is its own")
    return space


def _geometry(name: str, step: Any, form: str) -> Operation | None:
    match name:
        case "RandomHorizontalFlip" | "RandomVerticalFlip":
            return geometry.Flip(int("Horizontal" in name), step.p)
        case "CenterCrop":
            return geometry.CenterCrop(pair(step.size))
        case "Pad":
            return _pad(step, form, parsed=False)
        case "RandomCrop":
            pad = _pad(step, form, parsed=is_v2(step))
            return geometry.RandomCrop(pair(step.size), pad, step.pad_if_needed, not is_v2(step))
        case "Resize":
            return geometry.Resize(_sizing(step.size, step.max_size), *_filters(step, form))
        case "RandomResize" | "RandomShortestSize" | "ScaleJitter":
            return geometry.Resize(_random_sizing(name, step), *_filters(step, form))
        case "RandomResizedCrop":
            size, (filter, _) = pair(step.size), _filters(step, form)
            return geometry.RandomResizedCrop(size, step.scale, step.ratio, filter, "nearest")
        case "RandomRotation":
            require(not step.expand, "it expands the image")
            warper = _warper(step, form)
            return geometry.RandomAffine(step.degrees, warper, centre=step.center, sign=-1)
        case "RandomAffine":
            ranges = step.translate, step.scale, step.shear or ()
            return geometry.RandomAffine(step.degrees, _warper(step, form), *ranges, step.center)
    return None


def _colour(name: str, step: Any, form: str) -> Operation | None:
    if name in _TONES:
        change, attribute = _TONES[name]
        return Chain([colour.Tone(change, getattr(step, attribute, 0))], step.p)
    match name:
        case "Grayscale":
            require(step.num_output_channels in (1, 3), "it has neither 1 channel nor 3")
            keeps = step.num_output_channels == 3 and form != PILLOW and not is_v2(step)
            return colour.Tone("gray", 0 if keeps else step.num_output_channels)
        case "ColorJitter":
            return colour.ColorJitter([getattr(step, each) for each in colour.JITTERS])
        case "GaussianBlur":
            across, down = pair(step.kernel_size)
            return colour.GaussianBlur((down // 2, across // 2), step.sigma)
        case "RandomErasing":
            require(form != PILLOW, "it is given a Pillow image")
            noise = step.value is None or isinstance(step.value, str)
            value = "pixels" if noise else numbers(step.value)
            return colour.RandomErasing(step.p, step.scale, step.ratio, value)
        case "RandAugment" | "TrivialAugmentWide":
            space = _space(step, step.num_magnitude_bins)
            counts = getattr(step, "num_ops", 1), getattr(step, "magnitude", None)
            return policies.RandAugment(space, _warper(step, form), not is_v2(step), *counts)
        case "AutoAugment":
            chosen = step._policies if is_v2(step) else step.policies
            return policies.AutoAugment(
                _space(step, 10), _warper(step, form), not is_v2(step), chosen
            )
    return None


def to_tensor(form: str) -> Operation:
    require(form == PILLOW, f"it is given {form}")
    require(torch.get_default_dtype() in FLOATS, "torch's default dtype is float64")
    return colour.Convert(TENSOR, torch.get_default_dtype())


def _conversion(name: str, step: Any, form: str) -> Operation | None:
    match name:
        case "ToImage":
            return colour.Convert(TV_IMAGE)
        case "ToPureTensor":
            return colour.Convert(TENSOR if form == TV_IMAGE else None)
        case "PILToTensor":
            require(form == PILLOW or is_v2(step), f"it is given {form}")
            return colour.Convert(TENSOR if form == PILLOW else None)
        case "ToPILImage":
            require(form != PILLOW and step.mode is None, "it is given a mode, or a Pillow image")
            return colour.Convert(PILLOW)
        case "ToTensor":
            return to_tensor(form)
        case "ToDtype" | "ConvertImageDtype":
            require(form != PILLOW, "it is given a Pillow image")
            dtype = _by_type(step.dtype, _type_of(form))
            require(dtype in (torch.uint8, *FLOATS), f"its dtype is {dtype}")
            require(dtype == torch.uint8 or getattr(step, "scale", True), "it does not scale")
            return colour.Convert(None, dtype)
        case "Normalize":
            require(all(std := numbers(step.std)), "its std is 0")
            return colour.Normalize(numbers(step.mean), std)
        case "ImageClassification":
            resize = geometry.Resize(_sizing(step.resize_size, None), *_filters(step, form))
            crop = geometry.CenterCrop(pair((step.crop_size * 2)[:2]))
            normalize = colour.Normalize(numbers(step.mean), numbers(step.std))
            return Chain([resize, crop, colour.Convert(TENSOR, torch.float32), normalize])
    return None


def operation_for(name: str, step: Any, form: str) -> Operation | None:
    """None is for a kind of step that is not known."""
    # The first version's steps turn a tv_tensors.Image into a plain tensor, or fail on it.
    require(form != TV_IMAGE or is_v2(step), "it is not of v2, and is given a tv_tensors.Image")
    return _geometry(name, step, form) or _colour(name, step, form) or _conversion(name, step, form)


def mask_dtype(step: Any, kinds: set[type]) -> torch.dtype | None:
    """What a ToDtype makes of masks. `kinds` are the types of the sample's other tensors."""
    if not isinstance(setting := getattr(step, "dtype", None), dict):
        return None
    others = (_by_type(setting, kind) for kind in kinds - {tv("Mask")})
    require(not any(others), "it changes the dtype of other values than images and masks")
    dtype: torch.dtype | None = _by_type(setting, tv("Mask")) if tv("Mask") in kinds else None
    return dtype
