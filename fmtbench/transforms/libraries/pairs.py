"""An image and its target as `tv_tensors`, which is how torchvision's v2 transforms take them."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
import torch

from fmtbench.core.coco import extras_of
from fmtbench.core.columns import Columns
from fmtbench.core.errors import UnsupportedError
from fmtbench.core.schema import Fields, name_of
from fmtbench.images.encoded import one_by_one
from fmtbench.transforms.libraries.fusing import Fused
from fmtbench.transforms.libraries.subject import object_of
from fmtbench.transforms.picture import TV_IMAGE, Picture
from fmtbench.transforms.targets import takes_targets

_FOLLOWERS = ("area", "iscrowd")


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
            extras = {name: columns[name][row] for name in sorted(extras_of(fields))}
            objects |= {
                n: torch.tensor(v) if np.ndim(v) else np.asarray(v).item()
                for n, v in extras.items()
            }
            target = objects | ({"masks": target} if mask else {})
        yield picture, target


def call_on_pair(transform: Callable[..., Any], picture: Picture, target: Any) -> Any:
    """A whole program takes the picture itself, and so decodes no more of it than it keeps."""
    whole = isinstance(transform, Fused) and transform.takes_pictures
    image = picture if whole else object_of(picture, final=False)
    if not (isinstance(target, dict) and "iscrowd" in target):
        return transform(image, target)
    # torchvision drops boxes and labels alone, so each object's place stands in for its label.
    if takes_targets(transform.transform if isinstance(transform, Fused) else transform):
        image, moved = transform(image, target | {"labels": torch.arange(len(target["labels"]))})
        return image, moved | {n: target[n][moved["labels"]] for n in ("labels", *_FOLLOWERS)}
    result = transform(image, target)
    left: Any = result[-1] if isinstance(result, tuple | list) else None
    # Other code may read the labels. What it has left behind would now describe other objects.
    for name in _FOLLOWERS if isinstance(left, dict) and "boxes" in left else ():
        if name in left and len(left[name]) != len(left["boxes"]):
            del left[name]
    return result
