"""What one value of a Python dataset is, and its numbers."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from fmtbench.core.columns import Array
from fmtbench.core.samples import label_is_mask
from fmtbench.core.schema import BANDS
from fmtbench.images.boxes import MOST_SHARE
from fmtbench.images.colour import bands_of, image_pixels, mode_to_keep
from fmtbench.images.orientation import orientation_of, upright
from fmtbench.sources.roles import MASK_FIELDS, channel_axis


def array_of(value: Any) -> Array:
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def _channel_axis(value: Any) -> int | None:
    """Where both ends could be channels, tensors have them first and arrays last."""
    return channel_axis(value.shape, (0, 2) if isinstance(value, torch.Tensor) else (2, 0))


def kind_of(name: str, value: Any) -> str:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    # A label that is a string could be a class or a caption, so it is refused.
    if isinstance(value, str) and name != "label":
        return "text"
    if isinstance(value, Image.Image):
        return "mask" if name in MASK_FIELDS else "image"
    if is_array and name == "mask" and value.ndim == 2:
        return "mask"
    pixels = is_array and value.dtype in (torch.uint8, np.dtype("uint8"))
    return (
        "image"
        if pixels and name.startswith("image") and _channel_axis(value) is not None
        else "array"
    )


def pixels_of(value: Any) -> Array:
    if isinstance(value, Image.Image):
        mode = mode_to_keep(value)
        pixels = bands_of(value) if mode == BANDS else image_pixels(value, mode)
        return upright(pixels, orientation_of(value))
    axis = _channel_axis(value)
    if axis is None:
        raise ValueError(f"its shape, {tuple(value.shape)}, is not that of an image")
    return np.moveaxis(array_of(value), axis, 2)


def turn_of(value: Any) -> int:
    return orientation_of(value) if isinstance(value, Image.Image) else 1


def holds_ids(value: Any, image: Any) -> bool:
    """An array must have the image's size, which an attention mask has not."""
    if isinstance(value, torch.Tensor | np.ndarray):
        whole = value.ndim == 2 and array_of(value).dtype.kind in "iu"
        return whole and label_is_mask({"image": image, "label": value})
    return isinstance(value, Image.Image) and image is not None


def are_boxes(value: Any) -> bool:
    """As torchvision has them: K x 4, and two corners in pixels."""
    if getattr(getattr(value, "format", None), "name", "XYXY") != "XYXY":
        return False
    boxes = array_of(value)
    if boxes.dtype.kind not in "iuf" or not boxes.size:
        return boxes.shape in ((0,), (0, 4))
    ordered = boxes.shape[1:] == (4,) and (boxes[:, 2:] > boxes[:, :2]).all()
    return bool(ordered and boxes.max() > MOST_SHARE)
