"""`fmtbench.Pad`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields
from fmtbench.dataset.base import Sample
from fmtbench.dataset.framing import kinds_of
from fmtbench.loading.collate import Batch, stack_values


@dataclass(frozen=True)
class Pad:
    """A collate function that pads each tensor at its far ends.

    For each padded field the batch gains `<name>_size`, the true sizes: height and width for an
    image, and the whole shape for anything else.

    Args:
        shape: The last dimensions of every image and mask, or a dict that gives those of any field.
            Without it, tensors grow to the largest in the batch.
        fill: The value to pad with, or a dict by field.
    """

    shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None
    fill: float | Mapping[str, float] = 0

    def __call__(self, samples: Sequence[Sample], fields: Fields | None = None) -> Batch:
        batch: Batch = {}
        kinds = kinds_of(samples[0], fields or {})
        for name in samples[0]:
            values = [sample[name] for sample in samples]
            if isinstance(values[0], torch.Tensor | np.ndarray) and values[0].ndim:
                by_name = next((k for k in ("image", "mask") if name.startswith(k)), None)
                tensors = [torch.as_tensor(value) for value in values]
                batch |= self._padded(name, kinds.get(name, by_name), tensors)
            elif fields and name in fields and fields[name].kind == "texts":
                batch[name] = values if type(values[0]) is list else default_collate(values)
            else:
                batch[name] = stack_values(name, values, False, torch.contiguous_format)
        return batch

    def _padded(self, name: str, kind: str | None, values: list[torch.Tensor]) -> dict[str, Any]:
        if len({value.ndim for value in values}) > 1:
            raise UsageError(f"The samples differ in how many dimensions {name!r} has.")
        sizes = torch.tensor([value.shape for value in values])
        shape = sizes.amax(0).tolist()
        if isinstance(self.shape, Mapping):
            fixed = list(self.shape.get(name, ()))
        else:
            fixed = list(self.shape or ()) if kind else []
        free = len(shape) - len(fixed)
        if free < 0 or any(have > room for have, room in zip(shape[free:], fixed, strict=True)):
            raise UsageError(
                f"{name!r} reaches {shape}, which does not fit {fixed}. Resize it first."
            )
        fill = self.fill.get(name, 0) if isinstance(self.fill, Mapping) else self.fill
        dtype = values[0].dtype
        if not dtype.is_floating_point and torch.tensor(fill).to(dtype).item() != fill:
            raise UsageError(
                f"{name!r} is {dtype}, which cannot hold the fill {fill}. Give a dict."
            )
        padded = torch.full((len(values), *shape[:free], *fixed), fill, dtype=dtype)
        for target, value in zip(padded, values, strict=True):
            target[tuple(map(slice, value.shape))] = value
        is_image = kind == "image" and len(shape) == 3
        return {name: padded, f"{name}_size": sizes[:, 1:].clone() if is_image else sizes}
