"""Transforms for `Loader`.

Those for `transform=` take `(sample, rng)` and move a mask together with its image. Those for
`batch_transform=` take `(batch, info)` and run on the device, so that uint8 crosses the bus.
"""

from fmtbench.loading.on_device import Normalize, ToFloat
from fmtbench.loading.transforms import (
    Apply,
    CenterCrop,
    Compose,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)

__all__ = [
    "Apply",
    "CenterCrop",
    "Compose",
    "Normalize",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "ToFloat",
]
