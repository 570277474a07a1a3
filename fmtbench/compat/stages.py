"""The stages of a fused transform. Each stands for some of torchvision's steps.

Between fused stages an image is bare `Pixels`. It becomes the object that torchvision would have
made only when a step of the user's is to see it.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

from fmtbench.core import buffers
from fmtbench.core.columns import Array, plain
from fmtbench.transforms.colour import ColorJitter, jittered
from fmtbench.transforms.geometric import Geometric, framings
from fmtbench.transforms.normalize import scaled

Step = Callable[[Any], Any]
PILLOW, TENSOR, TV_IMAGE = "Pillow image", "tensor", "tv_tensors.Image"


class Pixels(NamedTuple):
    """H x W x C of uint8, and which kind of object they stand for."""

    array: Array
    form: str


def _tv_image() -> Any:
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


def in_form(tensor: torch.Tensor, form: str) -> torch.Tensor:
    return tensor.as_subclass(_tv_image()) if form == TV_IMAGE else tensor


def as_object(value: Any) -> Any:
    if not isinstance(value, Pixels):
        return value
    if value.form == PILLOW:
        return Image.fromarray(value.array[..., 0] if value.array.shape[2] == 1 else value.array)
    # A copy, since the array may be the ring's, and the next step may work in place.
    return in_form(torch.from_numpy(value.array.copy()).permute(2, 0, 1), value.form)


def _form_of(value: Any) -> str | None:
    """None is for what fused stages do not take."""
    if isinstance(value, Pixels):
        usable = value.array.dtype == np.uint8 and value.array.shape[2] in (1, 3)
        return value.form if usable else None
    if isinstance(value, Image.Image):
        return PILLOW if value.mode in ("RGB", "L") else None
    if type(value) not in (torch.Tensor, _tv_image()) or value is None:
        return None
    usable = value.dtype == torch.uint8 and value.is_cpu and value.shape[:-2] in ((1,), (3,))
    return (TENSOR if type(value) is torch.Tensor else TV_IMAGE) if usable else None


def _as_pixels(value: Any, form: str) -> Pixels:
    if isinstance(value, Pixels):
        return value
    array = np.asarray(value) if form == PILLOW else value.numpy().transpose(1, 2, 0)
    return Pixels(np.atleast_3d(array), form)


@dataclass
class Stage:
    """This one runs its steps unchanged, as every stage does on what it cannot take."""

    steps: list[Step]
    forms: tuple[str, ...]
    random: ClassVar[bool] = False

    @property
    def repays_conversion(self) -> bool:
        """Whether it saves more than making `Pixels` of an object costs."""
        return True

    def takes(self, value: Any) -> bool:
        worth_it = isinstance(value, Pixels) or self.repays_conversion
        return worth_it and _form_of(value) in self.forms

    def __call__(self, value: Any, rng: np.random.Generator) -> Any:
        if self.takes(value):
            return self.fused(_as_pixels(value, str(_form_of(value))), rng)
        value = as_object(value)
        for step in self.steps:
            value = step(value)
        return value

    def fused(self, pixels: Pixels, rng: np.random.Generator) -> Any:
        raise NotImplementedError

    def joined(self, later: "Stage") -> "Stage | None":
        """One stage that does the work of both, if there is one."""
        return None


@dataclass
class Conversion(Stage):
    """To another kind of object with the same pixels, or with None, to the same kind."""

    form: str | None

    @property
    def repays_conversion(self) -> bool:
        return False

    def fused(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        return Pixels(pixels.array, self.form or pixels.form)


@dataclass
class Geometry(Stage):
    parts: list[Geometric]

    @property
    def repays_conversion(self) -> bool:
        return any(hasattr(part, "interpolation") for part in self.parts)

    def fused(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        view = framings(self.parts, 1, rng)[0](*pixels.array.shape[:2])
        return Pixels(view.apply(pixels.array), pixels.form)

    def joined(self, later: Stage) -> Stage | None:
        if not isinstance(later, Geometry):
            return None
        return replace(self, steps=self.steps + later.steps, parts=self.parts + later.parts)


@dataclass
class Jitter(Stage):
    jitter: ColorJitter
    random = True

    def fused(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        image = torch.from_numpy(plain(pixels.array)).permute(2, 0, 1)
        result = jittered(image, self.jitter.draw(rng))
        return Pixels(result.numpy().transpose(1, 2, 0), pixels.form)


@dataclass
class Normalization(Stage):
    """It takes floats, so it is fused only as part of the `Scaling` before it."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass
class Scaling(Stage):
    """To floats from 0 to 1, and then normalised."""

    dtype: torch.dtype
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def takes(self, value: Any) -> bool:
        if not super().takes(value):
            return False
        if isinstance(value, Image.Image):
            channels = len(value.getbands())
        else:
            channels = value.array.shape[2] if isinstance(value, Pixels) else len(value)
        return {len(self.mean), len(self.std)} <= {0, 1, channels}

    def fused(self, pixels: Pixels, rng: np.random.Generator) -> torch.Tensor:
        planes = torch.from_numpy(np.array(pixels.array.transpose(2, 0, 1), order="C"))
        return in_form(scaled(planes, self.dtype, self.mean, self.std, None), pixels.form)

    def batch(self, images: Array, memory: buffers.Pool) -> torch.Tensor:
        """From N x H x W x C to a contiguous N x C x H x W."""
        pixels = torch.from_numpy(plain(images)).permute(0, 3, 1, 2)
        return scaled(pixels, self.dtype, self.mean, self.std, memory, planar=True)

    def joined(self, later: Stage) -> Stage | None:
        if not isinstance(later, Normalization) or self.mean:
            return None
        return replace(self, steps=self.steps + later.steps, mean=later.mean, std=later.std)
