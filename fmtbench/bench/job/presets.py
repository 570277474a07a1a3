"""`train` and `eval`: the usual ImageNet transforms, in fmtbench's steps and in Pillow's."""

import random
import re
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from fmtbench.bench.job.code import Code
from fmtbench.core.schema import Resize
from fmtbench.transforms import RandomResizedCrop
from fmtbench.transforms.dice import PYTHON

SIDE = 224
# ImageNet's means and deviations, by the number of channels.
_STATISTICS = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}


def side_before_crop(side: int) -> int:
    """256 for 224, as is the custom."""
    return round(side * 8 / 7)


@dataclass(frozen=True)
class Preset:
    """Called with a Pillow image, it takes the steps that torchvision would, for the baseline."""

    name: str
    side: int = SIDE
    channels: int = 3

    @classmethod
    def named(cls, label: str, channels: int) -> "Preset | None":
        match = re.fullmatch(r"(train|eval)(?::(\d+))?", label)
        return match and cls(match[1], Resize.of(match[2] or SIDE).height, channels)

    def code(self, label: str) -> Code:
        steps = [f"RandomResizedCrop({self.side})", "RandomHorizontalFlip()"]
        if self.name == "eval":
            resize = f"Resize({side_before_crop(self.side)})"
            steps = [resize, f"CenterCrop({self.side})"]
        steps.append(f"Normalize{_STATISTICS[self.channels]}")
        listed = "".join(f"    T.{step},\n" for step in steps)
        lines = f"from fmtbench import transforms as T\ntransform = [\n{listed}]"
        return Code("transform", label, lines)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        image = self._train(image) if self.name == "train" else self._eval(image)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in _STATISTICS[self.channels])
        return pixels.float().div_(255).sub_(mean).div_(std)

    def _train(self, image: Image.Image) -> Image.Image:
        crop = RandomResizedCrop(self.side)
        top, left, height, width = crop.operation().box((image.height, image.width), PYTHON)
        image = image.crop((left, top, left + width, top + height))
        image = image.resize(crop.size, Image.Resampling.BILINEAR)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image

    def _eval(self, image: Image.Image) -> Image.Image:
        width, height = (side_before_crop(self.side) * n // min(image.size) for n in image.size)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        left, top = round((width - self.side) / 2), round((height - self.side) / 2)
        return image.crop((left, top, left + self.side, top + self.side))
