"""Albumentations, which keeps a generator of its own, in the workers."""

import albumentations
import numpy as np
import pytest
import torch
import torchvision
from helpers import make_photos
from torch.utils import data

import fmtbench


@pytest.mark.parametrize("seed", [None, 137])
def test_albumentations_draws_as_under_torchs_loader(tmp_path, seed):
    folder = make_photos(tmp_path, 3)

    def distinct(loader_class, folder_class):
        augment = albumentations.Compose([albumentations.GaussNoise(p=1)], seed=seed)
        dataset = folder_class(folder, lambda image: augment(image=np.array(image))["image"])
        loader = loader_class(dataset, 4, sampler=[0] * 32, num_workers=2)
        return len(torch.cat([images for _ in range(3) for images, _ in loader]).unique(dim=0))

    theirs = distinct(data.DataLoader, torchvision.datasets.ImageFolder)
    assert distinct(fmtbench.DataLoader, fmtbench.ImageFolder) == theirs
