"""Transforms of a whole batch."""

from collections.abc import Sequence
from typing import Any

import torch

from fmtbench.core.errors import UsageError
from fmtbench.loading.collate import Batch

_WHITE = {torch.uint8: 255, torch.uint16: 65535}


class ToFloat:
    """Pixels as floats from 0 to 1. `fields` defaults to `image`, `image2` and so on."""

    def __init__(self, dtype: torch.dtype = torch.float32, fields: Sequence[str] = ()) -> None:
        self.dtype, self.fields = dtype, [fields] if isinstance(fields, str) else fields

    def __call__(self, batch: Batch, info: Any = None) -> Batch:
        names = self.fields or [name for name in batch if name.rstrip("0123456789") == "image"]
        if not names:
            raise UsageError(f"There is no 'image' among {', '.join(batch)}. Name some in fields=.")
        return batch | {name: self._converted(batch[name]).to(self.dtype) for name in names}

    def _converted(self, images: torch.Tensor) -> torch.Tensor:
        # In float32 whatever the result, since float16 cannot hold 65535.
        return images.to(torch.float32, copy=True).div_(_WHITE.get(images.dtype, 1))


class Normalize(ToFloat):
    """`ToFloat`, and then less `mean` and over `std`, which have a value for each channel."""

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        dtype: torch.dtype = torch.float32,
        fields: Sequence[str] = (),
    ) -> None:
        super().__init__(dtype, fields)
        self._mean, self._std = (torch.tensor(v).float().reshape(-1, 1, 1) for v in (mean, std))
        if not (self._std > 0).all():
            raise UsageError(f"std must be above 0, and is {std}.")

    def _converted(self, images: torch.Tensor) -> torch.Tensor:
        if {len(self._mean), len(self._std)} - {1, images.shape[-3]}:
            raise UsageError(f"Give mean and std one value, or one for each of {images.shape[-3]}.")
        self._mean, self._std = self._mean.to(images.device), self._std.to(images.device)
        return super()._converted(images).sub_(self._mean).div_(self._std)
