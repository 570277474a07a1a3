"""Pixels to floats, for a sample or for a whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from string import digits
from typing import Any

import numpy as np
import torch

from fmtbench.core import buffers, forks
from fmtbench.core.errors import UsageError
from fmtbench.core.ragged import Scattered
from fmtbench.core.schema import Fields
from fmtbench.dataset.framing import kinds_of
from fmtbench.transforms import cpu
from fmtbench.transforms.actions import Scale
from fmtbench.transforms.base import Step
from fmtbench.transforms.batching import numpy_type, tensor_of
from fmtbench.transforms.dice import Dice
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.sample import SampleState

_WHITE = {torch.uint8: 255, torch.uint16: 65535}


class ToFloat(Step):
    """Scales pixels to floats from 0 to 1.

    Args:
        dtype: Of the result, such as `torch.float32`, `torch.float16` or `torch.bfloat16`.
        fields: The names of the images. The default is every image.
    """

    def __init__(self, dtype: torch.dtype = torch.float32, fields: Sequence[str] = ()) -> None:
        self.dtype, self.fields = dtype, [fields] if isinstance(fields, str) else fields
        self._memory = buffers.Pool()
        self.mean: tuple[float, ...] = ()
        self.std: tuple[float, ...] = ()

    def prepare(self) -> None:
        cpu.prepare(["floats"])

    def compile(self, fields: Fields) -> Operation:
        self.prepare()
        return _Scaling(self, fields)

    def __call__(self, sample: Any, rng: Any = None, fields: Fields | None = None) -> Any:
        """As a batch transform, it is given a batch and its `BatchInfo`."""
        if not isinstance(sample, dict):
            return self._scaled(sample)
        kinds = kinds_of(sample, fields or {}, batched=not isinstance(rng, np.random.Generator))
        # Under the name `image`, a field of arrays is scaled too.
        names = self.fields or [n for n in sample if "image" in (kinds.get(n), n.rstrip(digits))]
        if not names:
            raise UsageError(
                f"There is no 'image' among {', '.join(sample)}. Name some in fields=."
            )
        with forks.openmp_guard():
            return sample | {name: self._scaled(sample[name]) for name in names}

    def scale_for(self, channels: int) -> Scale:
        if {len(self.mean), len(self.std)} - {0, 1, channels}:
            raise UsageError(f"Give mean and std one value, or one for each of {channels}.")
        return Scale(self.dtype, self.mean, self.std)

    def of_scattered(self, images: Scattered) -> torch.Tensor:
        """N x C x H x W of float32, with its channels last."""
        out = buffers.empty((len(images.offsets), *images.shape), np.float32, self._memory)
        cpu.render.scale_scattered(images, self.scale_for(images.shape[2]), out)
        return torch.from_numpy(out.transpose(0, 3, 1, 2))

    def _scaled(self, images: Any) -> Any:
        """N x C x H x W or C x H x W, in the memory format that it has, or a list of views."""
        if isinstance(images, list):
            return [*map(self._scaled, images)]
        scale = self.scale_for(images.shape[-3] if self.mean else 1)
        interleaved = images.ndim == 4 and images.is_contiguous(memory_format=torch.channels_last)
        if not (interleaved and images.is_cpu and images.dtype == torch.uint8 and images.numel()):
            return scaled(images, scale)
        pixels = images.permute(0, 2, 3, 1).numpy()
        out = buffers.empty(pixels.shape, numpy_type(self.dtype), self._memory)
        cpu.render.scale_into(pixels, scale, out, channels_last=True, streams=True)
        return tensor_of(out, self.dtype).permute(0, 3, 1, 2)


class Normalize(ToFloat):
    """Scales pixels to floats from 0 to 1, subtracts `mean` and divides by `std`.

    Args:
        mean: One value, or one for each channel.
        std: Likewise, and above 0.
        dtype: Of the result, such as `torch.float32`, `torch.float16` or `torch.bfloat16`.
        fields: The names of the images. The default is every image.
    """

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        dtype: torch.dtype = torch.float32,
        fields: Sequence[str] = (),
    ) -> None:
        super().__init__(dtype, fields)
        self.mean, self.std = (tuple(torch.as_tensor(v).flatten().tolist()) for v in (mean, std))
        if not all(value > 0 for value in self.std):
            raise UsageError(f"std must be above 0, and is {std}.")


@dataclass
class _Scaling(Operation):
    step: ToFloat
    fields: Fields

    def __post_init__(self) -> None:
        arrays = (f.kind != "image" and n.rstrip(digits) == "image" for n, f in self.fields.items())
        self._on_pictures = bool(self.fields) and not (self.step.fields or any(arrays))

    def draw(self, state: SampleState, dice: Dice) -> None:
        name = type(self.step).__name__
        for each in state.each():
            pictures = each.pictures() if self._on_pictures else []
            if not pictures or any(picture.scale for picture in pictures):
                each.call(lambda sample, rng: self.step(sample, rng, self.fields), name, None)
                continue
            for picture in pictures:
                picture.step = name
                picture.set_scale(self.step.scale_for(picture.channels))


def scaled(
    images: torch.Tensor, scale: Scale, layout: torch.memory_format = torch.preserve_format
) -> torch.Tensor:
    """For any device and dtype. It computes in float32, since float16 cannot hold 65535."""
    floats = images.to(torch.float32, copy=True, memory_format=layout)
    white = _WHITE.get(images.dtype, 1)
    if not scale.mean:
        return floats.div_(white).to(scale.dtype)
    factor, offset = _affine(scale.mean, scale.std, white, floats.device)
    if floats.requires_grad:
        return (floats * factor + offset).to(scale.dtype)
    return torch.addcmul(offset, floats, factor, out=floats).to(scale.dtype)


@lru_cache(64)
def _affine(
    mean: tuple[float, ...], std: tuple[float, ...], white: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    both = np.broadcast_arrays(1 / (white * np.array(std)), -np.array(mean) / std)
    with torch.inference_mode(False):
        factor, offset = torch.from_numpy(np.array(both, np.float32)[..., None, None]).to(device)
    return factor, offset
