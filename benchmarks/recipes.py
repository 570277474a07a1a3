"""Training recipes in the shapes that public scripts give them."""

import random
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageFilter
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def flat():
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor()]
    return T.Compose([*steps, T.Normalize(MEAN, STD)])


class Preset:
    """A class around its steps, as torchvision's reference scripts have."""

    def __init__(self):
        bilinear = T.InterpolationMode.BILINEAR
        cut = [T.RandomResizedCrop(176), T.RandomHorizontalFlip()]
        floats = [T.PILToTensor(), T.ConvertImageDtype(torch.float), T.Normalize(MEAN, STD)]
        changed = T.TrivialAugmentWide(interpolation=bilinear)
        self.steps = T.Compose([*cut, changed, *floats, T.RandomErasing(0.1)])

    def __call__(self, image):
        return self.steps(image)


def timms():
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return timm.data.create_transform(224, True, interpolation="bicubic", **options)


class PillowBlur:
    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def view(side, scale, blur):
    return T.Compose(
        [
            T.RandomResizedCrop(side, scale, interpolation=T.InterpolationMode.BICUBIC),
            T.RandomHorizontalFlip(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            T.RandomGrayscale(0.2),
            T.RandomApply([blur], 0.5),
            T.RandomSolarize(128, 0.2),
            T.ToTensor(),
            T.Normalize(MEAN, STD),
        ]
    )


class MultiCrop:
    def __init__(self, small=0, blur=None):
        blur = blur or T.GaussianBlur(9)
        self.large, self.small = view(224, (0.4, 1), blur), view(96, (0.05, 0.4), blur)
        self.count = small

    def __call__(self, image):
        return [
            self.large(image),
            self.large(image),
            *(self.small(image) for _ in range(self.count)),
        ]


multi_crop = MultiCrop(8)


def segmentation():
    cut = [v2.RandomResizedCrop(224, (0.25, 1)), v2.RandomHorizontalFlip()]
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    floats = [v2.ToDtype(dtypes, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose([v2.ToImage(), *cut, v2.ColorJitter(0.3, 0.3, 0.3), *floats])


def opened(path):
    return Image.open(path).convert("RGB")


class OwnDataset(torch.utils.data.Dataset):
    def __init__(self, root, augment, read=opened):
        self.paths, self.augment, self.read = sorted(Path(root).glob("*/*.jpg")), augment, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.augment(self.read(self.paths[index])), index


class OwnMasks(OwnDataset):
    def __init__(self, root, masks, augment):
        super().__init__(root, augment)
        self.masks = [Path(masks, p.parent.name, f"{p.stem}.png") for p in self.paths]

    def __getitem__(self, index):
        mask = tv_tensors.Mask(np.array(Image.open(self.masks[index])))
        return self.augment(opened(self.paths[index]), mask)


def unknown(image):
    """Nothing in it can be fused."""
    return torch.from_numpy(np.array(image.resize((224, 224)))).permute(2, 0, 1) / 255
