"""An image and its target as `tv_tensors`, which is how torchvision's v2 transforms take them."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch

from fmtbench.core.columns import Columns
from fmtbench.core.errors import UnsupportedError
from fmtbench.core.schema import Fields, name_of
from fmtbench.images.encoded import one_by_one
from fmtbench.transforms.libraries.fusing import Fused
from fmtbench.transforms.libraries.subject import object_of
from fmtbench.transforms.picture import TV_IMAGE, Picture


def pairs_of(
    columns: Columns, fields: Fields, image: str, labels: list[Any]
) -> Iterator[tuple[Picture, Any]]:
    """`labels` are the targets of samples that have no mask and no boxes."""
    try:
        tv = import_module("torchvision.tv_tensors")
    except ImportError as error:
        raise UnsupportedError("transforms= takes tv_tensors. Install torchvision.") from error
    mask, boxes, classes = (name_of(kind, fields) for kind in ("mask", "boxes", "labels"))
    for row, pixels in enumerate(one_by_one(columns[image])):
        picture, target = Picture(pixels, TV_IMAGE), labels[row]
        if mask:
            ids = torch.from_numpy(columns[mask][row].copy())
            target = tv.Mask(ids if ids.ndim == 2 else ids.permute(2, 0, 1))
        if boxes:
            corners = torch.tensor(columns[boxes][row])
            objects = {"boxes": tv.BoundingBoxes(corners, format="XYXY", canvas_size=picture.size)}
            objects |= {"labels": torch.tensor(columns[classes][row])} if classes else {}
            target = objects | ({"masks": target} if mask else {})
        yield picture, target


def call_on_pair(transform: Callable[..., Any], picture: Picture, target: Any) -> Any:
    """A whole program takes the picture itself, and so decodes no more of it than it keeps."""
    whole = isinstance(transform, Fused) and transform.takes_pictures
    return transform(picture if whole else object_of(picture, final=False), target)
