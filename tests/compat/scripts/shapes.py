"""Training scripts in the shapes that people write, which know nothing of fmtbench.

Usage: shapes.py PHOTOS OUT [SHAPE ...]. It saves every batch that each loop was given.
"""

import itertools
import json
import random
import sys
from pathlib import Path

import numpy as np
import timm.data
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T
from torchvision.transforms import v2

NORMALIZE = T.Normalize([0.5], [0.25])
AUGMENT = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor(), NORMALIZE])


def train(loader, epochs=2, steps=None, before=lambda epoch: None):
    """The model draws too, so a loader that drew at other times would show."""
    for epoch in range(epochs):
        before(epoch)
        for batch in itertools.islice(loader, steps):
            yield batch, torch.rand(()).item() + random.random() + np.random.rand()


def imagenet_example(root):
    folder = datasets.ImageFolder(root, AUGMENT)
    sampler = data.distributed.DistributedSampler(folder, 2, 1)
    loader = data.DataLoader(folder, 4, sampler=sampler, num_workers=2, pin_memory=True)
    yield from train(loader, before=sampler.set_epoch)
    steps = T.Compose([T.Resize(20), T.CenterCrop(16), T.ToTensor()])
    rest = data.Subset(datasets.ImageFolder(root, steps), range(3, 20))
    yield from train(data.DataLoader(rest, 4), 1)


class Preset:
    def __init__(self):
        steps = [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.PILToTensor()]
        steps += [v2.ToDtype(torch.float, scale=True), v2.RandomErasing(0.5), v2.ToPureTensor()]
        self.transforms = v2.Compose(steps)

    def __call__(self, image):
        return self.transforms(image)


def references(root):
    folder, mix = datasets.ImageFolder(root, Preset()), v2.MixUp(num_classes=3)

    def collate(items):
        return mix(*data.default_collate(items))

    sampler = data.RandomSampler(folder)
    yield from train(data.DataLoader(folder, 4, sampler=sampler, num_workers=2, collate_fn=collate))


def timms(root):
    options = {"is_training": True, "num_workers": 2, "device": torch.device("cpu"), "re_prob": 0.5}
    for several in (False, True):
        folder = timm.data.create_dataset("", root)
        loader = timm.data.create_loader(
            folder, 16, 4, color_jitter=None, use_multi_epochs_loader=several, **options
        )
        yield from train(loader, 3, steps=None if several else 2)


def diffusion(root):
    paths = sorted(Path(root).rglob("*.*"))
    steps = T.Compose([T.Resize(20), T.RandomCrop(16), T.ToTensor(), NORMALIZE])

    class Captioned(data.Dataset):
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            image = Image.open(paths[index])
            if image.mode != "RGB":
                image = image.convert("RGB")
            caption = random.choice([f"a {paths[index].parent.name}", paths[index].stem])
            return {"pixel_values": steps(image), "caption": caption}

    def collate(items):
        pixels = torch.stack([item["pixel_values"] for item in items])
        return {"pixel_values": pixels, "captions": [item["caption"] for item in items]}

    yield from train(data.DataLoader(Captioned(), 4, True, collate_fn=collate))


class Photos(data.Dataset):
    def __init__(self, root):
        self.paths = sorted(Path(root).rglob("*.*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return AUGMENT(Image.open(self.paths[index]).convert("RGB")), index


class Stream(data.IterableDataset):
    def __init__(self, root):
        self.photos = Photos(root)

    def __iter__(self):
        info = data.get_worker_info()
        return map(self.photos.__getitem__, range(info.id, len(self.photos), info.num_workers))


class Lazy:
    """It draws each key only when it is asked for it."""

    def __iter__(self):
        while True:
            yield int(torch.randint(9, ()))


class OwnIterator(data.DataLoader):
    def _get_iterator(self):
        return data.dataloader._SingleProcessDataLoaderIter(self)


def own(root):
    yield from train(data.DataLoader(Stream(root), 4, num_workers=2), 1)
    pair = [data.DataLoader(Photos(root), 2, sampler=Lazy(), num_workers=1) for _ in range(2)]
    yield from train(zip(*pair, strict=True), 1, steps=5)
    yield from train(OwnIterator(range(9), 2, True), 1)


if __name__ == "__main__":
    root, out, *names = sys.argv[1:]
    seen = {}
    torch.multiprocessing.set_start_method("fork")  # Some have closures, which do not pickle.
    for name in names:
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        seen[name] = [*globals()[name](root)]
    torch.save(seen, out)
    print(json.dumps([sys.argv[0], __name__, sys.path[0], sorted(vars(data.DataLoader([0])))]))
