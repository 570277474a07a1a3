"""A user's script, for test_exec.py. For each case that it is told, it prints an epoch's rate.

With --edited it is the same script after the edits that the docs would have its author make.
"""

import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import timm.data
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T

ROOT, EDITED = sys.argv[1], "--edited" in sys.argv
if EDITED:
    from fmtbench import DataLoader, fuse, imread
else:
    DataLoader, fuse = data.DataLoader, lambda transform: transform

    def imread(path):
        return Image.open(path).convert("RGB")


def steps(crop):
    return T.Compose([crop, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.25])])


PATHS = sorted(Path(ROOT).glob("*/*.jpg"))
AUGMENT = fuse(steps(T.RandomResizedCrop(224)))


class Photos(data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(PATHS)

    def __getitem__(self, index):
        return self.make(index), index


def in_a_closure():
    augment = fuse(steps(T.RandomResizedCrop(224)))
    return Photos(lambda index: augment(imread(PATHS[index])))


def timms():
    folder = timm.data.create_dataset("", ROOT)
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic"}
    folder.transform = timm.data.create_transform(224, True, **options)
    return folder


def unfusable(index):
    return torch.from_numpy(np.array(imread(PATHS[index]).resize((224, 224)))) / 255


def small_arrays():
    """As CIFAR's, where the loader's own cost weighs most."""
    pixels = np.random.default_rng(0).integers(0, 256, (len(PATHS), 32, 32, 3), np.uint8)
    augment = fuse(steps(T.RandomCrop(32, 4)))
    return Photos(lambda index: augment(Image.fromarray(pixels[index])))


CASES = {
    "folder": datasets.ImageFolder(ROOT, steps(T.RandomResizedCrop(224))),
    "global": Photos(lambda index: AUGMENT(imread(PATHS[index]))),
    "closure": in_a_closure(),
    "timm": timms(),
    "unfusable": Photos(unfusable),
    "small arrays": small_arrays(),
    "tensors": data.TensorDataset(torch.rand(len(PATHS), 784), torch.arange(len(PATHS))),
}

for line in sys.stdin:
    name, count, workers = line.split(",")
    start, sampler = perf_counter(), data.RandomSampler(CASES[name], num_samples=int(count))
    for _ in DataLoader(CASES[name], 32, sampler=sampler, num_workers=int(workers)):
        pass
    print(int(count) / (perf_counter() - start), flush=True)
