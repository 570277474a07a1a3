"""Cutting and resizing samples that are already decoded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from fmtbench.core.columns import Array, Columns, build, objects, plain
from fmtbench.core.errors import UsageError
from fmtbench.core.samples import label_is_mask
from fmtbench.core.schema import Field, Fields
from fmtbench.dataset.base import Sample
from fmtbench.images.codec import Framing, frame
from fmtbench.images.colour import image_pixels


def framed_columns(columns: Columns, fields: Fields, framings: Sequence[Framing]) -> Columns:
    """Decoded columns: arrays as they are stored where there are fields, else others' values."""
    framed = dict(columns)
    for name, kind in pictures_of({n: c[0] for n, c in columns.items()}, fields).items():
        if fields:
            framed[name] = _framed_column(columns[name], fields[name], framings)
        else:
            each = zip(columns[name], framings, strict=True)
            framed[name] = objects([_framed(name, value, kind, framing) for value, framing in each])
    return framed


def _framed_column(column: Array, field: Field, framings: Sequence[Framing]) -> Array:
    return build(lambda row, out: frame(column[row], field, framings[row], out), len(column))


def framed_sample(sample: Sample, fields: Fields, framing: Framing) -> Sample:
    pictures = pictures_of(sample, fields).items()
    return sample | {name: _framed(name, sample[name], kind, framing) for name, kind in pictures}


def pictures_of(sample: Sample, fields: Fields) -> dict[str, str]:
    """The kind of each picture. A value with no field is known by its name, as `image2` is."""
    kinds = {
        name: fields[name].kind if name in fields else name.rstrip("0123456789") for name in sample
    }
    if "label" not in fields and label_is_mask(sample):
        kinds["label"] = "mask"
    pictures = {name: kind for name, kind in kinds.items() if kind in ("image", "mask")}
    if not pictures:
        raise UsageError(f"There is no 'image' to transform among {', '.join(kinds)}.")
    return pictures


def as_tensor(name: str, value: Any, kind: str) -> torch.Tensor:
    """C x H x W, or H x W."""
    if isinstance(value, Image.Image):
        pixels = image_pixels(value, "rgb") if kind == "image" else np.asarray(value)
        tensor = torch.from_numpy(plain(pixels))
        return tensor.permute(2, 0, 1) if pixels.ndim == 3 else tensor
    if isinstance(value, torch.Tensor) and value.ndim in (2, 3):
        return value
    raise UsageError(
        f"To be transformed, {name!r} must be a Pillow image or a C x H x W or H x W tensor, and "
        f"not this {type(value).__name__}."
    )


def _framed(name: str, value: Any, kind: str, framing: Framing) -> torch.Tensor:
    value = as_tensor(name, value, kind)
    pixels = (value.permute(1, 2, 0) if value.ndim == 3 else value).numpy()
    view = framing(*pixels.shape[:2])
    tensor = torch.from_numpy(plain(view.apply(np.atleast_3d(pixels), nearest=kind == "mask")))
    return tensor.permute(2, 0, 1) if pixels.ndim == 3 else tensor[..., 0]
