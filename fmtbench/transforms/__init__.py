"""Transforms for `Loader`.

Those for `transform=` take `(sample, rng)` and move masks and boxes with their image. Those for
`batch_transform=` take `(batch, info)` and run on the device, so that uint8 crosses the bus.
"""

from fmtbench.transforms.colour import ColorJitter
from fmtbench.transforms.compose import Apply, Compose
from fmtbench.transforms.geometric import (
    CenterCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from fmtbench.transforms.normalize import Normalize, ToFloat

__all__ = [
    "Apply",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "Normalize",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "ToFloat",
]
