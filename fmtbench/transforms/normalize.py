"""Pixels to floats, for a whole batch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from fmtbench.core import buffers, forks
from fmtbench.core.errors import UsageError

_WHITE = {torch.uint8: 255, torch.uint16: 65535}
# A thread takes this many values at a time, which stay in its cache between the two steps.
_CHUNK, _SHARED_CHUNK = 1 << 17, 1 << 20


class ToFloat:
    """Scales pixels to floats from 0 to 1.

    Args:
        dtype: Of the result, such as `torch.float32`, `torch.float16` or `torch.bfloat16`.
        fields: The names of the images. The default is `image`, `image2` and so on.
    """

    def __init__(self, dtype: torch.dtype = torch.float32, fields: Sequence[str] = ()) -> None:
        self.dtype, self.fields = dtype, [fields] if isinstance(fields, str) else fields
        self._memory = buffers.Pool()

    def __call__(self, batch: dict[str, Any], info: Any = None) -> dict[str, Any]:
        names = self.fields or [name for name in batch if name.rstrip("0123456789") == "image"]
        if not names:
            raise UsageError(f"There is no 'image' among {', '.join(batch)}. Name some in fields=.")
        with forks.openmp_guard():
            return batch | {name: self.convert(batch[name]) for name in names}

    def convert(self, images: torch.Tensor) -> torch.Tensor:
        """One tensor, of N x C x H x W or C x H x W, in the memory format that it has."""
        white = _WHITE.get(images.dtype, 1)
        if not images.is_cpu or images.requires_grad or images.ndim != 4 or not images.numel():
            # In float32 whatever the result, since float16 cannot hold 65535.
            return self._scale(images.to(torch.float32, copy=True), white, 0).to(self.dtype)
        interleaved = images.shape[1] > 1 and images.stride(1) == 1
        source = images.permute(0, 2, 3, 1) if interleaved else images
        memory = buffers.empty((images.numel() * self.dtype.itemsize,), np.uint8, self._memory)
        target = torch.from_numpy(memory).view(self.dtype).view(source.shape)
        # Waking other threads for each small chunk would cost more than the cache saves.
        chunk = _CHUNK if torch.get_num_threads() == 1 else _SHARED_CHUNK * torch.get_num_threads()
        count = min(len(source), max(1, chunk // source[0].numel()))
        scratch = None if self.dtype == torch.float32 else torch.empty(count, *source.shape[1:])
        for first in range(0, len(source), count):
            pixels, result = source[first : first + count], target[first : first + count]
            floats = result if scratch is None else scratch[: len(pixels)]
            self._scale(floats.copy_(pixels), white, source.shape[2] if interleaved else 0)
            if scratch is not None:
                result.copy_(floats)
        return target.permute(0, 3, 1, 2) if interleaved else target

    def _scale(self, floats: torch.Tensor, white: int, row: int) -> torch.Tensor:
        """In place. `row` is the width if channels come last in the shape, and else 0."""
        return floats.div_(white)


class Normalize(ToFloat):
    """Scales pixels to floats from 0 to 1, subtracts `mean` and divides by `std`.

    Args:
        mean: One value, or one for each channel.
        std: Likewise, and above 0.
        dtype: Of the result, such as `torch.float32`, `torch.float16` or `torch.bfloat16`.
        fields: The names of the images. The default is `image`, `image2` and so on.
    """

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        dtype: torch.dtype = torch.float32,
        fields: Sequence[str] = (),
    ) -> None:
        super().__init__(dtype, fields)
        self._mean, self._std = (tuple(torch.as_tensor(v).flatten().tolist()) for v in (mean, std))
        if not all(value > 0 for value in self._std):
            raise UsageError(f"std must be above 0, and is {std}.")

    def _scale(self, floats: torch.Tensor, white: int, row: int) -> torch.Tensor:
        channels = floats.shape[-1 if row else -3]
        if {len(self._mean), len(self._std)} - {1, channels}:
            raise UsageError(f"Give mean and std one value, or one for each of {channels}.")
        factor, offset = _affine(self._mean, self._std, white, channels, row, floats.device)
        if floats.requires_grad:
            return floats * factor + offset
        return torch.addcmul(offset, floats, factor, out=floats)


@lru_cache(64)
def _affine(
    mean: tuple[float, ...],
    std: tuple[float, ...],
    white: int,
    channels: int,
    row: int,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Repeated along a whole row, since torch cannot vectorise a loop over three channels."""
    both = np.empty((2, max(1, row), channels), np.float32)
    both[0], both[1] = 1 / (white * np.array(std)), -np.array(mean) / std
    with torch.inference_mode(False):
        factor, offset = torch.from_numpy(both if row else both.reshape(2, -1, 1, 1)).to(device)
    return factor, offset
