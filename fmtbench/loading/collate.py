"""From columns, or from samples, to a batch of tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from fmtbench.core.columns import Columns
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields
from fmtbench.dataset.base import Sample

Batch = dict[str, Any]


def unequal_shapes(name: str, detail: str = "") -> UsageError:
    return UsageError(
        f"The samples differ in the shape of {name!r}{detail}, so they do not stack into a batch. "
        "Give the Loader size=, a transform that resizes or a collate function, or convert with "
        "--size."
    )


def batch_of_columns(columns: Columns, fields: Fields, layout: torch.memory_format) -> Batch:
    batch = {}
    for name, column in columns.items():
        if column.dtype == object:
            batch[name] = stack_values(name, column.tolist(), False, layout)
        elif fields[name].kind == "image":
            images = torch.from_numpy(column.transpose(0, 3, 1, 2))
            batch[name] = images.contiguous(memory_format=layout)
        else:
            batch[name] = torch.from_numpy(column)
    return batch


def batch_of_samples(
    samples: Sequence[Sample], fields: Fields, layout: torch.memory_format
) -> Batch:
    images = {"image", *(name for name, field in fields.items() if field.kind == "image")}
    return {
        name: stack_values(name, [sample[name] for sample in samples], name in images, layout)
        for name in samples[0]
    }


def stack_values(name: str, values: list[Any], image: bool, layout: torch.memory_format) -> Any:
    if not isinstance(values[0], torch.Tensor | np.ndarray):
        return default_collate(values)
    shapes = sorted({tuple(value.shape) for value in values})
    if len(shapes) > 1:
        raise unequal_shapes(name, f", such as {shapes[0]} and {shapes[-1]}")
    tensors = [v if isinstance(v, torch.Tensor) else torch.from_numpy(v.copy()) for v in values]
    if not (image and len(shapes[0]) == 3 and layout == torch.channels_last):
        return torch.stack(tensors)
    return torch.stack([tensor.permute(1, 2, 0) for tensor in tensors]).permute(0, 3, 1, 2)


def map_tensors(action: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Whatever a collate function made, with `action` applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return action(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(action, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(action, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
