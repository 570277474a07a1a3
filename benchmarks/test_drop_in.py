"""Two names changed in a torchvision script."""

from functools import partial
from time import perf_counter

import numpy as np
import pytest
import timm
import torch
import torchvision
from jobs import FLOATS
from torch.utils import data
from torchvision import transforms as T
from torchvision.transforms import v2
from workloads import GENERATED, real_photographs, source

import fmtbench
from fmtbench.core.resources import usable_cores
from fmtbench.storage import pagecache

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

CROP = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]


def rate(loader):
    start = perf_counter()
    count = sum(len(labels) for _, labels in loader)
    return count / (perf_counter() - start)


def torchs_best(dataset, batch_size):
    cores = usable_cores()
    loaders = [
        data.DataLoader(dataset, batch_size, True, num_workers=n) for n in (0, cores, 2 * cores)
    ]
    return max(loaders, key=rate)


def stored(encoding):
    out = GENERATED / f"real-256-{encoding}"
    if not out.exists():
        settings = {"size": 256, "fit": "shorter", "encoding": encoding}
        fmtbench.convert(real_photographs(), out, formats="hdf5", **settings)
    pagecache.load(pagecache.files_under(out))
    return out / "hdf5"


def test_converted_photographs(alternate, target):
    transform, count = T.Compose(CROP + FLOATS), 1024
    folder = torchvision.datasets.ImageFolder(real_photographs(), transform)
    rivals = {"torch": partial(rate, torchs_best(data.Subset(folder, range(0, 3 * count, 3)), 32))}
    goals = {"jpeg": 5, "raw": 15}
    for name, gain in goals.items():
        dataset = fmtbench.ImageFolder(stored(name), transform)
        # So that each epoch takes about as long as torch's, and its start weighs the same.
        sampler = data.RandomSampler(dataset, num_samples=gain * count)
        loader = fmtbench.DataLoader(dataset, 32, sampler=sampler, num_workers=usable_cores())
        rivals[name] = partial(rate, loader)
    rates = alternate(rivals, warm_up=0)
    for name, gain in goals.items():
        target(f"{name} against torch", rates[name], rates["torch"], at_least=gain)


class Wrapper(data.Dataset):
    """It asks for one item at a time, so nothing can be done for a whole batch."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def first(count, dataset):
    return data.Subset(dataset, range(count))


# Each makes a dataset from an ImageFolder class, and has a batch size.
UNFAVOURABLE = {
    "tensors in memory": (
        lambda _: data.TensorDataset(torch.ones(50_000, 3, 32, 32), torch.ones(50_000)),
        128,
    ),
    "batches of one": (lambda _: data.TensorDataset(torch.ones(8000, 8), torch.ones(8000)), 1),
    "steps that are not fused": (
        lambda kind: first(
            512,
            kind(
                real_photographs(),
                T.Compose([T.RandAugment(), T.Lambda(T.Resize((64, 64))), T.Lambda(FLOATS[0])]),
            ),
        ),
        32,
    ),
    "small images one by one": (
        lambda kind: Wrapper(
            first(
                3000,
                kind(
                    source("thumbnails"),
                    T.Compose([T.RandomCrop(64, 4), T.RandomHorizontalFlip(), *FLOATS]),
                ),
            )
        ),
        128,
    ),
    "small images with little to do": (
        lambda kind: Wrapper(first(3000, kind(source("thumbnails"), T.PILToTensor()))),
        128,
    ),
}


@pytest.mark.parametrize("name", UNFAVOURABLE)
def test_never_slower(alternate, target, name):
    make, batch_size = UNFAVOURABLE[name]
    theirs = torchs_best(make(torchvision.datasets.ImageFolder), batch_size)
    ours = fmtbench.DataLoader(
        make(fmtbench.ImageFolder), batch_size, True, num_workers=theirs.num_workers
    )
    rates = alternate({"ours": partial(rate, ours), "torch": partial(rate, theirs)}, 5)
    target(f"with {theirs.num_workers} workers", rates["ours"], rates["torch"], at_least=0.95)


def test_validation_gives_a_classifier_the_same_answers(benchmark, target):
    transform = T.Compose([T.Resize(256), T.CenterCrop(224), T.ToTensor()])
    kinds = (fmtbench.ImageFolder, torchvision.datasets.ImageFolder)
    datasets = [kind(real_photographs(), transform) for kind in kinds]
    loaders = [data.DataLoader(each, 50, sampler=range(0, len(each), 6)) for each in datasets]
    model, errors, agreed = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), [], []

    @torch.inference_mode()
    def compare():
        for (ours, _), (theirs, _) in zip(*loaders, strict=True):
            errors.extend((ours - theirs).square().mean((1, 2, 3)))
            answers = [model(FLOATS[1](images)).argmax(1) for images in (ours, theirs)]
            agreed.extend((answers[0] == answers[1]).tolist())

    benchmark.pedantic(compare)
    target("the worst image's PSNR", [float(-10 * max(errors).log10())], 1, at_least=40)
    target("the same top-1 answer", [sum(agreed)], len(agreed), at_least=0.99)


def test_colour_jitter(alternate, target):
    amounts, threads = (0.4, 0.4, 0.4, 0.1), torch.get_num_threads()
    dataset = torchvision.datasets.ImageFolder(real_photographs(), CROP[0])
    images = [dataset[index][0] for index in range(0, len(dataset), 30)]
    tensors = [*map(T.PILToTensor(), images)]
    jitter, rng = fmtbench.transforms.ColorJitter(*amounts), np.random.default_rng(0)

    def speed(step, values):
        start = perf_counter()
        for value in values:
            step(value)
        return len(values) / (perf_counter() - start)

    rivals = {
        "ours": partial(speed, lambda image: jitter({"image": image}, rng), tensors),
        "v1 on Pillow images": partial(speed, T.ColorJitter(*amounts), images),
        "v2 on tensors": partial(
            speed, v2.ColorJitter(*amounts), [t.contiguous() for t in tensors]
        ),
    }
    torch.set_num_threads(1)  # As in a worker.
    rates = alternate(rivals)
    torch.set_num_threads(threads)
    for name in [*rivals][1:]:
        target(f"against {name}", rates["ours"], rates[name], at_least=3)
