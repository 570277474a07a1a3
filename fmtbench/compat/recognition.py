"""Which stage stands for each of torchvision's steps. torchvision itself is never imported."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fmtbench.compat import geometry
from fmtbench.compat.stages import (
    PILLOW,
    TENSOR,
    TV_IMAGE,
    Conversion,
    Geometry,
    Jitter,
    Normalization,
    Scaling,
    Stage,
    Step,
)
from fmtbench.transforms.colour import ColorJitter
from fmtbench.transforms.geometric import (
    CenterCrop,
    Geometric,
    RandomHorizontalFlip,
    RandomVerticalFlip,
)

_ANY, _TENSORS = (PILLOW, TENSOR, TV_IMAGE), (TENSOR, TV_IMAGE)
# By name, and by Pillow's number.
_INTERPOLATIONS = {"bilinear": "bilinear", "bicubic": "bicubic", 2: "bilinear", 3: "bicubic"}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def stages_of(transform: Step | None) -> list[Stage]:
    stages: list[Stage] = []
    for step in _flattened(transform):
        stage = _recognised(step) or Stage([step], ())
        if stages and (both := stages[-1].joined(stage)):
            stages[-1] = both
        else:
            stages.append(stage)
    return stages


def _name(step: object) -> str | None:
    """Of torchvision's own class. A subclass, or a module with hooks, may do anything."""
    own = type(step).__module__.startswith("torchvision.transforms.")
    hooked = getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None)
    return type(step).__name__ if own and not hooked else None


def _is_v2(step: object) -> bool:
    return ".v2." in type(step).__module__


def _flattened(transform: Any) -> Iterator[Step]:
    if _name(transform) == "Compose":
        for step in transform.transforms:
            yield from _flattened(step)
    elif transform is not None:
        yield transform


def _recognised(step: Any) -> Stage | None:
    # The first version's steps turn a tv_tensors.Image into a plain tensor, or fail on it.
    forms = _ANY if _is_v2(step) else (PILLOW, TENSOR)
    match name := _name(step):
        case "ColorJitter":
            ranges = (step.brightness, step.contrast, step.saturation, step.hue)
            return Jitter([step], forms, ColorJitter(*ranges))
        case "ToImage":
            return Conversion([step], _ANY, TV_IMAGE)
        case "PILToTensor":
            return Conversion([step], (PILLOW,), TENSOR)
        case "ToTensor" if torch.get_default_dtype() in _FLOATS:
            return Scaling([step], (PILLOW,), torch.get_default_dtype())
        case "ToDtype" if step.dtype == torch.uint8:
            return Conversion([step], _ANY, None)
        case "ToDtype" | "ConvertImageDtype" if step.dtype in _FLOATS:
            return Scaling([step], _TENSORS, step.dtype) if getattr(step, "scale", True) else None
        case "Normalize":
            mean, std = _numbers(step.mean), _numbers(step.std)
            return Normalization([step], (), mean, std) if mean and std and all(std) else None
    parts = _geometric(name, step)
    return Geometry([step], forms, parts) if parts else None


def _numbers(values: Any) -> tuple[float, ...]:
    """One for each channel, or else none."""
    values = values.tolist() if hasattr(values, "tolist") else values
    values = values if isinstance(values, Sequence) else [values]
    return (
        ()
        if any(getattr(v, "ndim", isinstance(v, Sequence)) for v in values)
        else tuple(map(float, values))
    )


def _geometric(name: str | None, step: Any) -> list[Geometric] | None:
    match name:
        case "RandomHorizontalFlip" if 0 <= step.p <= 1:
            return [RandomHorizontalFlip(step.p)]
        case "RandomVerticalFlip" if 0 <= step.p <= 1:
            return [RandomVerticalFlip(step.p)]
        case "CenterCrop" if size := _pair(step.size):
            return [CenterCrop(size)]
        case "RandomCrop" if size := _pair(step.size):
            if not (step.padding or step.pad_if_needed):
                return [geometry.RandomCrop(size)]
            pad = _padding(step, size)
            return [pad, geometry.RandomCrop(size)] if pad else None
        case "RandomResizedCrop" if (size := _pair(step.size)) and (kernel := _kernel(step)):
            return [geometry.RandomResizedCrop(size, step.scale, step.ratio, kernel)]
        case "Resize" if kernel := _kernel(step):
            sides = [step.size] if isinstance(step.size, int) else [*(step.size or ())]
            # torchvision refuses the others when they are called.
            valid = step.max_size is None or (len(sides) < 2 and step.max_size > sum(sides))
            return [geometry.Resize(sides, step.max_size, kernel)] if valid else None
    return None


def _pair(size: Sequence[Any]) -> tuple[int, int] | None:
    return (size[0], size[1]) if all(isinstance(side, int) and side > 0 for side in size) else None


def _kernel(step: Any) -> str | None:
    interpolation = getattr(step.interpolation, "value", step.interpolation)
    return _INTERPOLATIONS.get(interpolation) if step.antialias else None


def _padding(step: Any, size: tuple[int, int]) -> geometry.Pad | None:
    given = [*step.padding] if isinstance(step.padding, Sequence) else [step.padding or 0]
    left, top, right, bottom = (given * 4)[:4]
    if _is_v2(step):  # It keeps them in another order.
        top, right = right, top
    fill = step.fill if step.padding_mode == "constant" else step.padding_mode
    colour = [*fill] if isinstance(fill, tuple | list) else [fill]
    usable = isinstance(fill, str) or all(isinstance(v, int) and 0 <= v < 256 for v in colour)
    if not usable or len(given) == 3 or min(given) < 0:
        return None
    return geometry.Pad((top, bottom, left, right), size if step.pad_if_needed else (0, 0), fill)
