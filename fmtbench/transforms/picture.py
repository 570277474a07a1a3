"""An image with its masks and boxes, and what is still to be done to its pixels."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image

from fmtbench.core.columns import Array
from fmtbench.images.encoded import Encoded
from fmtbench.transforms.actions import Action, Crop, Erase, Flip, Pad, Resize, Scale, Size, Warp

# The kind of object that a picture stands for.
PILLOW, TENSOR, TV_IMAGE = "a Pillow image", "a tensor", "a tv_tensors.Image"


@dataclass
class Boxes:
    """K x 4, as x1, y1, x2, y2."""

    corners: Array
    clips: bool = True
    # Whether each step rounds them down, as torchvision does to boxes of integers.
    whole: bool = False

    def move(self, corners: Array, within: Size | None = None) -> None:
        if within and self.clips:
            corners = np.minimum(np.maximum(corners, 0), within[::-1] * 2)
        self.corners = np.trunc(corners) if self.whole else corners


class Picture:
    """Operations only add actions to it, and move its boxes. They never see a pixel."""

    def __init__(self, source: Array | Encoded | Image.Image, form: str) -> None:
        """An array is H x W x C. A Pillow image is of the mode RGB or L."""
        self.source, self.form = source, form
        if isinstance(source, Image.Image):
            self.size, self.channels = (source.height, source.width), len(source.mode)
        else:
            self.size, self.channels = (source.shape[0], source.shape[1]), source.shape[2]
        self.whole = self.size
        self.dtype = source.dtype if isinstance(source, np.ndarray) else np.dtype(np.uint8)
        # Each action comes with the name of the step that drew it, to which its time is counted.
        self.actions: list[tuple[str, Action]] = []
        self.step = self.scaled_by = ""
        # These come last: floats, and what is erased from them.
        self.scale: Scale | None = None
        self.erased: list[Erase] = []
        # H x W x C, of the image's size.
        self.masks: list[Array] = []
        self.mask_dtype: torch.dtype | None = None
        self.boxes: list[Boxes] = []

    def view(self) -> "Picture":
        """Another, whose further actions are its own."""
        other = copy.copy(self)
        other.actions, other.erased = [*self.actions], [*self.erased]
        other.boxes = [*map(replace, self.boxes)]
        return other

    def add(self, action: Action) -> None:
        """For an action that moves no pixel."""
        self.actions.append((self.step, action))

    @property
    def moves(self) -> bool:
        return any(type(action) in (Crop, Resize, Flip, Pad, Warp) for _, action in self.actions)

    def set_scale(self, scale: Scale) -> None:
        self.scaled_by = f"{self.scaled_by} + {self.step}" if self.scale else self.step
        self.scale = scale

    def crop(self, box: Crop) -> None:
        self.add(box)
        self.size = (box.height, box.width)
        for boxes in self.boxes:
            boxes.move(boxes.corners - (box.left, box.top) * 2, self.size)

    def resize(self, resize: Resize) -> None:
        if resize.size != self.size:
            self.add(resize)
            (height, width), self.size = self.size, resize.size
            for boxes in self.boxes:
                boxes.move(boxes.corners * ((self.size[1] / width, self.size[0] / height) * 2))

    def flip(self, axis: int) -> None:
        self.add(Flip(axis))
        for boxes in self.boxes:
            corners, low = boxes.corners.copy(), 1 - axis
            corners[:, [low, low + 2]] = self.size[axis] - corners[:, [low + 2, low]]
            boxes.move(corners)

    def pad(self, pad: Pad) -> None:
        (top, bottom), (left, right) = pad.margins
        if top or bottom or left or right:
            self.add(pad)
            self.size = (self.size[0] + top + bottom, self.size[1] + left + right)
            for boxes in self.boxes:
                boxes.move(boxes.corners + (left, top) * 2, self.size)

    def warp(self, warp: Warp) -> None:
        self.add(warp)
        for boxes in self.boxes:
            forward = np.linalg.inv(np.reshape([*warp.matrix, 0, 0, 1], (3, 3)))
            points = boxes.corners[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
            points = points @ forward[:2, :2].T + forward[:2, 2]
            boxes.move(np.concatenate([points.min(1), points.max(1)], 1), self.size)
