"""Each recipe, unchanged, under torch's DataLoader and under ours, on real photographs."""

from functools import partial
from time import perf_counter

import numpy as np
import pytest
import recipes
import torchvision
from PIL import Image
from torch.utils import data
from workloads import from_real, real_photographs

import fmtbench
from fmtbench.core.resources import usable_cores

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*not fused")


def masks():
    """For each photograph, its grey levels in eight classes."""

    def mask(image):
        coarse = image.convert("L").reduce(24).resize(image.size, Image.Resampling.BICUBIC)
        return Image.fromarray(np.array(coarse) // 32)

    return from_real("real-masks", ".png", mask)


def folder(transform):
    return lambda: [torchvision.datasets.ImageFolder(real_photographs(), transform())] * 2


def own(read):
    return lambda: [
        recipes.OwnDataset(real_photographs(), recipes.flat(), each)
        for each in (recipes.opened, read)
    ]


def segmentation():
    return [recipes.OwnMasks(real_photographs(), masks(), recipes.segmentation())] * 2


def segmentation_in_a_folder():
    paired = fmtbench.open(real_photographs(), masks=masks())
    return [segmentation()[0], fmtbench.ImageFolder(paired, transforms=recipes.segmentation())]


# Each makes torch's dataset and ours. It has a gain to reach, and the samples in torch's epoch.
RECIPES = {
    "flat": (folder(recipes.flat), 2.2, 1024),
    "preset": (folder(recipes.Preset), 2.2, 1024),
    "timm": (folder(recipes.timms), 2.5, 768),
    "two views": (folder(recipes.MultiCrop), 5, 256),
    "ten views": (folder(partial(recipes.MultiCrop, 8)), 5, 192),
    "two views, own blur": (folder(partial(recipes.MultiCrop, 0, recipes.PillowBlur())), 2.5, 256),
    "ten views, own blur": (folder(partial(recipes.MultiCrop, 8, recipes.PillowBlur())), 2.5, 192),
    "segmentation": (segmentation_in_a_folder, 2, 512),
    "segmentation, own dataset": (segmentation, 1.3, 512),
    "own dataset": (own(recipes.opened), 1.3, 1024),
    "own dataset, imread": (own(fmtbench.imread), 2.2, 1024),
    "unknown": (folder(lambda: recipes.unknown), 0.95, 768),
}


def rate(kind, dataset, count, workers):
    """Over a whole epoch, with the start of its workers."""
    start, sampler = perf_counter(), data.RandomSampler(dataset, num_samples=count)
    for _ in kind(dataset, 32, sampler=sampler, num_workers=workers):
        pass
    return count / (perf_counter() - start)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(alternate, target, name):
    make, gain, count = RECIPES[name]
    (theirs, ours), cores = make(), usable_cores()
    torchs = partial(rate, data.DataLoader, theirs, count)
    best = max((cores, 2 * cores), key=torchs)
    # Epochs of about equal length, so that their starts weigh the same.
    fused = partial(rate, fmtbench.DataLoader, ours, round(gain) * count, cores)
    rate(fmtbench.DataLoader, ours, 64, 0)  # Compiles, on a machine's first run.
    rates = alternate({"ours": fused, "torch": partial(torchs, best)}, 3, warm_up=0)
    target("against torch", rates["ours"], rates["torch"], at_least=gain)
