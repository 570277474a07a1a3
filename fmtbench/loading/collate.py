"""From columns, or from samples, to a batch of tensors."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from fmtbench.core import buffers
from fmtbench.core.columns import Array, Columns, objects, plain, stack
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields
from fmtbench.dataset.base import Sample
from fmtbench.transforms import batching
from fmtbench.transforms.pending import is_pending

Batch = dict[str, Any]


def unequal_shapes(name: str, detail: str = "") -> UsageError:
    return UsageError(
        f"The samples differ in the shape of {name!r}{detail}, so they do not stack into a batch. "
        "Give the Loader size=, a transform that resizes or collate=fmtbench.Pad(), or convert "
        "with --size."
    )


def _require_one_shape(name: str, values: Iterable[Any]) -> None:
    shapes = sorted({tuple(value.shape) for value in values})
    if len(shapes) > 1:
        raise unequal_shapes(name, f", such as {shapes[0]} and {shapes[-1]}")


def batch_of_columns(columns: Columns, fields: Fields, layout: torch.memory_format) -> Batch:
    batch: Batch = {}
    for name, column in columns.items():
        if fields[name].listed:
            batch[name] = _as_list(column)
            continue
        if column.dtype == object:
            _require_one_shape(name, column)
            column = stack(column, len(column))
        column = plain(column)
        if fields[name].mode:
            images = torch.from_numpy(column.transpose(0, 3, 1, 2))
            if not images.is_contiguous(memory_format=layout):
                images = _lent(images.shape, images.dtype).copy_(images)
            batch[name] = images
        else:
            batch[name] = torch.from_numpy(column)
    return batch


def _as_list(column: Array) -> list[Any]:
    if isinstance(column[0], str | list):
        return [value[:] for value in column]
    # One copy, since the ring may hand the same arrays to another batch.
    return divided(torch.from_numpy(np.concatenate([*column])), [*map(len, column)])


def _lent(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    memory = buffers.empty((math.prod(shape) * dtype.itemsize,), np.uint8)
    return torch.from_numpy(memory).view(dtype).view(*shape)


def stack_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """As `torch.stack`, into batch memory where that is possible and worth it."""
    first = tensors[0]
    ordinary = all(
        type(t) is torch.Tensor and t.dtype == first.dtype and t.is_cpu and not t.requires_grad
        for t in tensors
    )
    if not ordinary or first.layout != torch.strided or first.is_quantized or first.nbytes < 256:
        return torch.stack(list(tensors))
    return torch.stack(list(tensors), out=_lent((len(tensors), *first.shape), first.dtype))


def batch_of_samples(
    samples: Sequence[Sample], fields: Fields, layout: torch.memory_format
) -> Batch:
    images, batch = _images(fields), {}
    for name in samples[0]:
        values = [sample[name] for sample in samples]
        # Text that a transform has made tokens of stacks like any other tensor.
        stays = name in fields and fields[name].per_object
        if name in fields and fields[name].kind == "texts" and type(values[0]) is list:
            batch[name] = values
            continue
        if type(samples[0].get("image")) is list and type(values[0]) is list:  # Of views.
            each = zip(*values, strict=True)
            stacked = partial(stack_values, name, image=name in images, layout=layout)
            batch[name] = [[*own] if stays else stacked([*own]) for own in each]
        else:
            batch[name] = values if stays else stack_values(name, values, name in images, layout)
    return batch


def in_layout(batch: Any, fields: Fields, layout: torch.memory_format) -> Any:
    """What a collate function made, with any images in the memory format that was asked for."""
    for name in _images(fields) & batch.keys() if isinstance(batch, dict) else ():
        if isinstance(batch[name], torch.Tensor) and batch[name].ndim == 4:
            batch[name] = batch[name].contiguous(memory_format=layout)
    return batch


def _images(fields: Fields) -> set[str]:
    return (
        {name for name, field in fields.items() if field.kind == "image"} if fields else {"image"}
    )


def stack_values(name: str, values: list[Any], image: bool, layout: torch.memory_format) -> Any:
    if not isinstance(values[0], torch.Tensor | np.ndarray):
        try:
            return default_collate(values)
        except TypeError as error:
            raise UsageError(
                f"{name!r} is a {type(values[0]).__name__}, which does not make a tensor. Convert "
                "it in transform=, or give collate=."
            ) from error
    if all(map(is_pending, values)) and len({value.shape for value in values}) == 1:
        return torch.stack(values).contiguous(memory_format=layout)
    made = batching.current() if isinstance(values[0], torch.Tensor) else None
    if (
        made is not None
        and (stacked := made.stacked(values, layout == torch.channels_last)) is not None
    ):
        return stacked
    _require_one_shape(name, values)
    tensors = [v if isinstance(v, torch.Tensor) else torch.from_numpy(v.copy()) for v in values]
    if not (image and tensors[0].ndim == 3 and layout == torch.channels_last):
        return stack_tensors(tensors)
    return stack_tensors([tensor.permute(1, 2, 0) for tensor in tensors]).permute(0, 3, 1, 2)


def map_tensors(action: Callable[[Any], Any], batch: Any, kind: type = torch.Tensor) -> Any:
    """Whatever a collate function made, with `action` applied to each tensor, or each `kind`.

    Everything keeps its type, and what holds none of those stays the object that it is.
    """
    return _mapped(action, batch, kind, outermost=True)


def _mapped(action: Callable[[Any], Any], value: Any, kind: type, outermost: bool = False) -> Any:
    if isinstance(value, kind):
        return action(value)
    if isinstance(value, str | torch.Tensor) or not (old := _parts(value, outermost)):
        return value
    new = {key: _mapped(action, part, kind) for key, part in old.items()}
    return value if all(new[key] is old[key] for key in old) else _rebuilt(value, new)


def _parts(value: Any, outermost: bool) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        parts = dict(enumerate(value))
        if isinstance(value, PackedSequence):
            del parts[1]  # torch needs its batch sizes on the CPU.
        return parts
    # A class of the user's own is a batch if it is the whole of one, or says that it can be moved.
    moves = outermost or hasattr(value, "pin_memory") or hasattr(value, "to")
    if isinstance(value, type | torch.nn.Module):
        return {}
    if is_dataclass(value) and not hasattr(value, "__dict__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    holds = moves or is_dataclass(value) or isinstance(value, SimpleNamespace)
    return dict(getattr(value, "__dict__", {})) if holds else {}


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    kind: Any = type(value)
    if isinstance(value, tuple):
        items = [parts.get(at, item) for at, item in enumerate(value)]
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        try:
            return kind(parts)
        except TypeError:
            return parts
    value = copy.copy(value)
    for key, part in parts.items():
        if isinstance(value, MutableMapping | list):
            value[key] = part
        else:
            object.__setattr__(value, key, part)  # In this way even if it is frozen.
    return value


def unshared(column: Array) -> Array:
    """Copies of a column's objects, which hold no more of a larger tensor than they show."""
    if column.dtype != object:
        return column
    return objects([*map(_copied, column)])


def _copied(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {name: _copied(item) for name, item in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def divided(tensor: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
    """As `split`, with a storage for each part. torch saves and shares storages whole."""
    if tensor.dtype == torch.bfloat16:
        return [part.view(torch.bfloat16) for part in divided(tensor.view(torch.int16), sizes)]
    array, edges = tensor.numpy(), pairwise(accumulate(sizes, initial=0))
    return [torch.from_numpy(array[start:stop]) for start, stop in edges]
