"""From a training transform to the one to validate with: the same steps, less the random ones."""

import re
from typing import Any

from fmtbench.bench.job.adapting import is_albumentations
from fmtbench.bench.job.presets import side_before_crop

_RANDOM = re.compile(r"Rand|Jitter|Augment|AugMix|Gauss|Elastic|JPEG")
# By the module of a Compose: how to import its library, and its resize of the shorter side.
_LIBRARIES = {
    "torchvision.transforms.v2": ("from torchvision.transforms import v2 as V", "Resize"),
    "torchvision": ("from torchvision import transforms as V", "Resize"),
    "albumentations": ("import albumentations as V", "SmallestMaxSize"),
    "builtins": ("from fmtbench import transforms as V", "Resize"),
}


def without_chance(transform: Any, size: tuple[int, ...]) -> str:
    """Lines that define `transform` anew, or none where it is no list of steps.

    A random crop to `size` becomes a centre crop. The result is a guess until it has been tried.
    """
    module = type(transform).__module__
    library = next((name for name in _LIBRARIES if module.startswith(name)), None)
    listed = isinstance(transform, list | tuple)
    steps = transform if listed else getattr(transform, "transforms", None)
    if library is None or steps is None or len(size) != 2 or not any(map(_is_random, steps)):
        return ""
    (importing, resize), kept = _LIBRARIES[library], []
    for number, step in enumerate(steps):
        name = type(step).__name__
        if not _is_random(step):
            kept.append(f"transform{'' if listed else '.transforms'}[{number}],  # {name}")
        elif "Crop" in name:
            kept += [f"V.{resize}({side_before_crop(max(size))}),"] * ("Resized" in name)
            kept.append(f"V.CenterCrop{size if is_albumentations(step) else f'({size})'},")
    body = "[\n" + "".join(f"    {line}\n" for line in kept) + "]"
    return f"\n{importing}\ntransform = {body if listed else f'V.Compose({body})'}"


def _is_random(step: Any) -> bool:
    by_chance = is_albumentations(step) and step.p < 1
    return by_chance or bool(_RANDOM.search(type(step).__name__))
