"""What a library's steps pass to each other: its own objects, or a picture in their place."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten

from fmtbench.images.encoded import Encoded, Uses
from fmtbench.images.geometry import MOST_REDUCTION
from fmtbench.transforms import cpu, pending
from fmtbench.transforms.batching import output, tensor_of, timed
from fmtbench.transforms.lazy import LazyImage, pillow_image
from fmtbench.transforms.libraries.torchvision import tv
from fmtbench.transforms.picture import PILLOW, TENSOR, TV_IMAGE, Boxes, Picture


def picture_of(value: Any) -> Picture | None:
    """None is for what the libraries' fused steps do not take."""
    if type(value) is Picture:
        return value
    if isinstance(value, Image.Image):
        source = value.source if isinstance(value, LazyImage) else None
        usable = value.mode in ("RGB", "L") and min(value.size)
        return Picture(value if source is None else source, PILLOW) if usable else None
    if isinstance(value, pending.Pending):
        value = value.made()
    if type(value) is not torch.Tensor and type(value) is not tv("Image"):
        return None
    usable = value.dtype == torch.uint8 and value.is_cpu and value.shape[:-2] in ((1,), (3,))
    if not (usable and value.numel()):
        return None
    form = TENSOR if type(value) is torch.Tensor else TV_IMAGE
    return Picture(value.numpy().transpose(1, 2, 0), form)


def object_of(picture: Picture, final: bool) -> Any:
    if picture.form == PILLOW:
        return pillow_image(cpu.render.pixels(picture))
    kind = tv("Image") if picture.form == TV_IMAGE else torch.Tensor
    return pending.tensor(picture, False, final, kind)


class Subject:
    def __init__(self, inputs: tuple[Any, ...], last: Uses | None = None) -> None:
        """`last` tells how often the image before this one was wanted."""
        self._inputs, self.uses = inputs, last
        self.picture: Picture | None = None
        # Whether the picture has come to differ from the objects that it was made of.
        self.changed = False
        # Where there is more than a bare image: every value, how they nest, and the image's place.
        self.values: list[Any] = []
        self._nest: Any = None
        self._place = 0
        # The types of the `tv_tensors` beside the image. None is for a bare image.
        self.kinds: set[type] | None = None
        if type(inputs[0]) is Picture:
            self.changed = inputs[0].dtype == np.uint8 and self.adopted() is not None
            if not self.changed:
                self._inputs, self.picture = (object_of(inputs[0], False), *inputs[1:]), None

    def adopted(self) -> Picture | None:
        if self.picture is None:
            bare = len(self._inputs) == 1 and isinstance(
                self._inputs[0], Image.Image | torch.Tensor
            )
            self.values, self.kinds, self._place = [], None, 0
            self.picture = picture_of(self._inputs[0]) if bare else self._with_targets()
            if self.picture and isinstance(source := self.picture.source, Encoded):
                # A wrapper that made several views of the last image will do so of this one.
                if self.uses is None or self.uses.count > 1:
                    source.expect(source.all_of_it(1 if self.uses else MOST_REDUCTION))
                self.uses = source.uses
        return self.picture

    def _with_targets(self) -> Picture | None:
        """As v2 sees a sample: one image, and beside it masks, boxes and values that it leaves."""
        values, self._nest = tree_flatten(
            self._inputs if len(self._inputs) > 1 else self._inputs[0]
        )
        images = [
            at for at, v in enumerate(values) if isinstance(v, Image.Image | Picture | tv("Image"))
        ]
        plain = [at for at, value in enumerate(values) if type(value) is torch.Tensor]
        # Once it is a plain tensor, v2 takes the first of those for the image.
        self._place = min(images + plain, default=0)
        picture = (
            picture_of(values[self._place]) if values and images in ([], [self._place]) else None
        )
        if picture is None:
            return None
        for value in (value for at, value in enumerate(values) if at != self._place):
            if type(value) is tv("Mask") and _is_usable_mask(value, picture):
                planes = value.as_subclass(torch.Tensor).reshape(-1, *picture.size)
                picture.masks.append(planes.numpy().transpose(1, 2, 0))
            elif type(value) is tv("BoundingBoxes") and _are_usable_boxes(value, picture):
                picture.boxes.append(_boxes_of(value))
            elif isinstance(value, np.ndarray | tv("TVTensor")):
                return None
        self.values, self.kinds = values, {*map(type, values)} & {tv("Mask"), tv("BoundingBoxes")}
        return picture

    def call(self, step: Callable[..., Any], name: str, reason: str | None) -> None:
        """Runs a step unchanged, on the objects that its library would give it."""
        inputs = self._objects(final=False)
        result = timed(name, reason, step, *inputs)
        self._inputs = tuple(result) if len(inputs) > 1 else (result,)

    def result(self) -> Any:
        inputs = self._objects(final=True)
        return inputs if len(inputs) > 1 else inputs[0]

    def _objects(self, final: bool) -> tuple[Any, ...]:
        picture, changed = self.picture, self.changed
        self.picture, self.changed = None, False
        if picture is None or not changed:
            return self._inputs
        image, given = object_of(picture, final), (self.values or self._inputs)[self._place]
        if isinstance(image, Image.Image) and isinstance(given, Image.Image):
            image.info = given.info.copy()  # As Pillow's own operations do. It holds the EXIF.
        if not self.values:
            return (image,)
        values, masks, boxes = [*self.values], cpu.render.masks(picture), [*picture.boxes]
        values[self._place] = image
        for at, value in enumerate(self.values):
            if type(value) is tv("Mask"):
                planes = torch.from_numpy(masks.pop(0).transpose(2, 0, 1))
                shape, dtype = (*value.shape[:-2], *picture.size), picture.mask_dtype or value.dtype
                mask = tensor_of(output(shape, dtype, final), dtype).copy_(planes.reshape(shape))
                values[at] = mask.as_subclass(tv("Mask"))
            elif type(value) is tv("BoundingBoxes"):
                values[at] = _like(value, boxes.pop(0), picture)
        nested = tree_unflatten(values, self._nest)
        return tuple(nested) if len(self._inputs) > 1 else (nested,)


def _is_usable_mask(mask: Any, picture: Picture) -> bool:
    plain = mask.is_cpu and mask.dtype != torch.bfloat16 and not mask.requires_grad
    return bool(plain and mask.numel() and mask.shape[-2:] == picture.size)


def _are_usable_boxes(boxes: Any, picture: Picture) -> bool:
    # Integers in another format round at each change of format.
    formats = ("XYXY", "XYWH", "CXCYWH") if boxes.is_floating_point() else ("XYXY",)
    fits = tuple(boxes.canvas_size) == picture.size and boxes.ndim == 2
    return boxes.format.value in formats and fits and boxes.is_cpu and not boxes.requires_grad


def _boxes_of(boxes: Any) -> Boxes:
    corners = boxes.as_subclass(torch.Tensor).double().numpy().copy()
    if boxes.format.value == "CXCYWH":
        corners[:, :2] -= corners[:, 2:] / 2
    if boxes.format.value != "XYXY":
        corners[:, 2:] += corners[:, :2]
    clips = getattr(boxes, "clamping_mode", "soft") is not None
    return Boxes(corners, clips, whole=not boxes.is_floating_point())


def _like(given: Any, boxes: Boxes, picture: Picture) -> Any:
    numbers = boxes.corners.copy()
    if given.format.value != "XYXY":
        numbers[:, 2:] -= numbers[:, :2]
    if given.format.value == "CXCYWH":
        numbers[:, :2] += numbers[:, 2:] / 2
    moved = torch.from_numpy(numbers).to(given.dtype).as_subclass(type(given))
    vars(moved).update(vars(given), canvas_size=picture.size)
    return moved
