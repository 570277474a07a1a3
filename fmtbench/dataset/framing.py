"""Cutting and resizing samples that are already decoded."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from fmtbench.core.columns import Array, Columns, build, objects, plain
from fmtbench.core.errors import UsageError
from fmtbench.core.samples import label_is_mask
from fmtbench.core.schema import BANDS, Field, Fields, name_of
from fmtbench.dataset.base import Sample
from fmtbench.images.boxes import moved_objects
from fmtbench.images.codec import Framing, frame
from fmtbench.images.colour import image_pixels, mode_to_keep
from fmtbench.images.geometry import View


class _Watched:
    """A framing that remembers what it kept of a sample's first picture."""

    view: View | None = None

    def __init__(self, framing: Framing) -> None:
        self._framing = framing

    def __call__(self, height: int, width: int) -> View:
        view = self._framing(height, width)
        self.view = self.view or view
        return view


def with_boxes(
    cut: Callable[[Sequence[Framing]], Columns], fields: Fields, framings: Sequence[Framing]
) -> Columns:
    """What `cut` makes of the pictures with these framings, and any boxes moved to match."""
    if name_of("boxes", fields) is None:
        return cut(framings)
    watched = [*map(_Watched, framings)]
    columns = cut(watched)
    return columns | moved_objects(columns, fields, [each.view for each in watched if each.view])


def framed_columns(columns: Columns, fields: Fields, framings: Sequence[Framing]) -> Columns:
    """Decoded columns: arrays as they are stored where there are fields, else others' values."""
    return with_boxes(partial(_framed_pictures, columns, fields), fields, framings)


def _framed_pictures(columns: Columns, fields: Fields, framings: Sequence[Framing]) -> Columns:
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


def is_view(name: str, fields: Fields) -> bool:
    """Whether an image gets random draws of its own. Any other stays aligned with the first."""
    added = bool(fields) and name != "image" and name.rstrip("0123456789") == "image"
    return name not in fields and (added or name.startswith("view"))


def pictures_of(sample: Sample, fields: Fields) -> dict[str, str]:
    pictures = kinds_of(sample, fields)
    if not pictures:
        raise UsageError(f"There is no 'image' to transform among {', '.join(sample)}.")
    return pictures


def kinds_of(values: Sample, fields: Fields, batched: bool = False) -> dict[str, str]:
    """Which values of a sample or of a batch are an "image", and which a "mask".

    A value with no field, which a transform or another library made, is known by a name such as
    `image2` or `mask`, or else by having the type and the channels of an image.
    """
    kinds = {n: fields[n].kind if n in fields else n.rstrip("0123456789") for n in values}
    if "label" not in fields and label_is_mask(values):
        kinds["label"] = "mask"
    pictures = {name: kind for name, kind in kinds.items() if kind in ("image", "mask")}
    looks = {_look(values[n], batched) for n, kind in pictures.items() if kind == "image"} - {None}
    looks = looks or {"Pillow", (torch.uint8, 3), (torch.uint8, 1)}
    others = (n for n in values if n not in fields and n not in pictures and "mask" not in n)
    return pictures | {name: "image" for name in others if _look(values[name], batched) in looks}


def _look(value: Any, batched: bool) -> object:
    if isinstance(value, Image.Image):
        return "Pillow" if value.mode == "RGB" else None
    is_like = isinstance(value, torch.Tensor) and value.ndim == 3 + batched
    return (value.dtype, value.shape[-3]) if is_like else None


def as_tensor(name: str, value: Any, kind: str) -> torch.Tensor:
    """C x H x W, or H x W."""
    if isinstance(value, Image.Image):
        mode = mode_to_keep(value) if kind == "image" else BANDS
        pixels = np.asarray(value) if mode == BANDS else image_pixels(value, mode)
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
