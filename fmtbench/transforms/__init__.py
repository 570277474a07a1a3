"""Transforms for `Loader`.

Those for `transform=` take `(sample, rng)` and move masks and boxes with their image. Those for
`batch_transform=` take `(batch, info)` and run on the device, so that uint8 crosses the bus.
"""

from fmtbench.transforms.apply import Apply
from fmtbench.transforms.colour import (
    ColorJitter,
    GaussianBlur,
    RandAugment,
    RandomErasing,
    RandomGrayscale,
    RandomSolarize,
    TrivialAugmentWide,
)
from fmtbench.transforms.compose import Compose, RandomApply, RandomChoice, Views
from fmtbench.transforms.geometric import (
    CenterCrop,
    RandomAffine,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomRotation,
    RandomVerticalFlip,
    Resize,
)
from fmtbench.transforms.normalize import Normalize, ToFloat

__all__ = [
    "Apply",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "GaussianBlur",
    "Normalize",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToFloat",
    "TrivialAugmentWide",
    "Views",
]
