"""What is to be done to one image, once every random choice has been made.

Operations draw these from an image's size alone, and a back end carries them out.
"""

from typing import NamedTuple

import torch

from fmtbench.core.columns import Array

# Height and width.
Size = tuple[int, int]
# One value, or one for each channel.
Colour = tuple[float, ...]


class Fill(NamedTuple):
    """What lies outside the picture. None is black that torch's warps do not blend in twice."""

    image: Colour | None = (0,)
    mask: float = 0


class Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Resize(NamedTuple):
    size: Size
    # "bilinear", "bicubic" and "lanczos" are antialiased. "nearest" is torch's, which rounds
    # down, and "nearest-exact" and "nearest-pillow" go by the pixels' centres.
    filter: str
    mask_filter: str = "nearest-exact"
    # Whether it rounds as Pillow does. That is slower, and keeps a model's answers in validation.
    exact: bool = False


class Flip(NamedTuple):
    axis: int


class Pad(NamedTuple):
    # Before and after the rows, and before and after the columns.
    margins: tuple[Size, Size]
    # One of `np.pad`'s.
    mode: str
    fill: Fill


class Warp(NamedTuple):
    # The two rows of the affine map from a point of the result to one of the source.
    matrix: tuple[float, ...]
    filter: str
    fill: Fill
    # Whether it rounds as Pillow does, and not as torch does.
    pillow: bool


class Tone(NamedTuple):
    """A change of colour, by its name in `cpu/tones.py`."""

    name: str
    amount: float
    pillow: bool


class Blur(NamedTuple):
    radii: Size
    sigma: float


class Erase(NamedTuple):
    box: Crop
    # Broadcast to C x H x W.
    values: Array


class Scale(NamedTuple):
    """To floats from 0 to 1, and then, if there is a mean, normalised."""

    dtype: torch.dtype
    mean: Colour = ()
    std: Colour = ()


Action = Crop | Resize | Flip | Pad | Warp | Tone | Blur | Erase
