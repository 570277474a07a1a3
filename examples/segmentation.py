"""Segmentation. Each crop and flip moves the mask together with its image."""

import torch
from shapes import WORK, draw_shapes, train
from torch import nn
from torch.nn.functional import cross_entropy

import fmtbench
from fmtbench.transforms import Normalize, RandomHorizontalFlip, RandomResizedCrop

if __name__ == "__main__":
    fmtbench.convert(draw_shapes(), WORK / "data", formats=["zarr"], masks=WORK / "masks")
    loader = fmtbench.Loader(
        fmtbench.open(WORK / "data/zarr"),
        batch_size=32,
        transform=[RandomResizedCrop(24, scale=(0.5, 1)), RandomHorizontalFlip()],
        batch_transform=Normalize(mean=0.5, std=0.25),
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 2, 1))
    train(model, loader, lambda b: cross_entropy(model(b["image"]), b["mask"].long()), epochs=4)
