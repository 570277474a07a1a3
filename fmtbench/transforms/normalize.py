"""Pixels to floats, for a whole batch."""

from collections.abc import Sequence
from functools import lru_cache, partial
from string import digits
from typing import Any

import numpy as np
import torch

from fmtbench.core import buffers, forks
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields
from fmtbench.dataset.framing import kinds_of

WHITE = {torch.uint8: 255, torch.uint16: 65535}
# A thread takes this many values at a time, which stay in its cache between the two steps.
_CHUNK, _SHARED_CHUNK = 1 << 17, 1 << 20


class ToFloat:
    """Scales pixels to floats from 0 to 1.

    Args:
        dtype: Of the result, such as `torch.float32`, `torch.float16` or `torch.bfloat16`.
        fields: The names of the images. The default is every image.
    """

    def __init__(self, dtype: torch.dtype = torch.float32, fields: Sequence[str] = ()) -> None:
        self.dtype, self.fields = dtype, [fields] if isinstance(fields, str) else fields
        self._memory = buffers.Pool()
        self._mean: tuple[float, ...] = ()
        self._std: tuple[float, ...] = ()

    def __call__(
        self, batch: dict[str, Any], info: Any = None, fields: Fields | None = None
    ) -> dict[str, Any]:
        # As a step of `transform=`, it is given one sample and a generator.
        kinds = kinds_of(batch, fields or {}, batched=not isinstance(info, np.random.Generator))
        # Under the name `image`, a field of arrays is scaled too.
        names = self.fields or [n for n in batch if "image" in (kinds.get(n), n.rstrip(digits))]
        if not names:
            raise UsageError(f"There is no 'image' among {', '.join(batch)}. Name some in fields=.")
        scale = partial(scaled, dtype=self.dtype, mean=self._mean, std=self._std)
        with forks.openmp_guard():
            return batch | {name: scale(batch[name], memory=self._memory) for name in names}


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
        self._mean, self._std = (tuple(torch.as_tensor(v).flatten().tolist()) for v in (mean, std))
        if not all(value > 0 for value in self._std):
            raise UsageError(f"std must be above 0, and is {std}.")


def scaled(
    images: torch.Tensor,
    dtype: torch.dtype,
    mean: tuple[float, ...],
    std: tuple[float, ...],
    memory: buffers.Pool | None,
    planar: bool = False,
) -> torch.Tensor:
    """N x C x H x W or C x H x W, in the memory format that it has, or if `planar`, contiguous."""
    scale = partial(_scale, mean=mean, std=std, white=WHITE.get(images.dtype, 1))
    if not images.is_cpu or images.requires_grad or images.ndim != 4 or not images.numel():
        # In float32 whatever the result, since float16 cannot hold 65535.
        return scale(images.to(torch.float32, copy=True), channels_last=False).to(dtype)
    interleaved = images.shape[1] > 1 and images.stride(1) == 1
    channels_last = interleaved and not planar
    source = images.permute(0, 2, 3, 1) if channels_last else images
    lent = buffers.empty((images.numel() * dtype.itemsize,), np.uint8, memory)
    target = torch.from_numpy(lent).view(dtype).view(source.shape)
    # Waking other threads for each small chunk would cost more than the cache saves.
    chunk = _CHUNK if torch.get_num_threads() == 1 else _SHARED_CHUNK * torch.get_num_threads()
    count = min(len(source), max(1, chunk // source[0].numel()))
    scratch = None if dtype == torch.float32 else torch.empty(count, *source.shape[1:])
    for first in range(0, len(source), count):
        pixels, result = source[first : first + count], target[first : first + count]
        floats = result if scratch is None else scratch[: len(pixels)]
        if interleaved and planar:
            pixels = planes_of(pixels)
        scale(floats.copy_(pixels), channels_last=channels_last)
        if scratch is not None:
            result.copy_(floats)
    return target.permute(0, 3, 1, 2) if channels_last else target


def planes_of(pixels: torch.Tensor) -> torch.Tensor:
    """A contiguous copy. numpy parts the channels in half the time that torch takes."""
    return torch.from_numpy(np.ascontiguousarray(pixels.numpy()))


def _scale(
    floats: torch.Tensor,
    mean: tuple[float, ...],
    std: tuple[float, ...],
    white: int,
    channels_last: bool,
) -> torch.Tensor:
    """In place. `channels_last` is of the shape, and not only of the memory."""
    if not mean:
        return floats.div_(white)
    channels = floats.shape[-1 if channels_last else -3]
    row = (floats.shape[-2], channels) if channels_last else (channels, 1, floats.shape[-1])
    if {len(mean), len(std)} - {1, channels}:
        raise UsageError(f"Give mean and std one value, or one for each of {channels}.")
    factor, offset = _affine(mean, std, white, row, floats.device)
    if floats.requires_grad:
        return floats * factor + offset
    return torch.addcmul(offset, floats, factor, out=floats)


@lru_cache(64)
def _affine(
    mean: tuple[float, ...],
    std: tuple[float, ...],
    white: int,
    row: tuple[int, ...],
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Repeated along a row, of W x C or C x 1 x W, since only then does torch vectorise."""
    both, shape = np.empty((2, *row), np.float32), (-1,) if len(row) == 2 else (-1, 1, 1)
    both[0], both[1] = (
        v.reshape(shape) for v in (1 / (white * np.array(std)), -np.array(mean) / std)
    )
    with torch.inference_mode(False):
        factor, offset = torch.from_numpy(both).to(device)
    return factor, offset
