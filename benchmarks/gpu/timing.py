"""The steady rate of a loader, and the loaders that are compared."""

from contextlib import closing
from itertools import islice
from statistics import median
from time import perf_counter

from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder

import fmtbench
from fmtbench.loading.collate import map_tensors
from fmtbench.loading.device import synchronize

# With many workers, a pass over a few thousand samples would be all start and end.
SAMPLES_IN_A_PASS = 200_000
# Each worker has two batches under way. By then their memory has been pinned too.
_WARM_ROUNDS = 3


def batch_size(device):
    return 128 if device.type == "cuda" else 4


class Feed:
    """A loader's images and labels on the device, without end."""

    def __init__(self, loader, workers, device):
        self.loader, self.workers, self.device = loader, workers, device

    def __iter__(self):
        while True:
            for batch in self.loader:
                if isinstance(batch, dict):
                    yield batch["image"], batch["label"]
                else:
                    yield map_tensors(lambda x: x.to(self.device, non_blocking=True), batch)


def _long_pass(dataset):
    return RandomSampler(dataset, num_samples=SAMPLES_IN_A_PASS)


def ours(path, device, size_of_batch, **options):
    dataset = fmtbench.open(path)
    sampler = _long_pass(dataset)
    loader = fmtbench.Loader(dataset, size_of_batch, sampler=sampler, device=device, **options)
    return Feed(loader, loader.workers, device)


def torchs(folder, device, size_of_batch, transform, workers):
    dataset = ImageFolder(folder, transform)
    options = {"num_workers": workers, "pin_memory": device.type == "cuda"}
    loader = DataLoader(dataset, size_of_batch, sampler=_long_pass(dataset), **options)
    return Feed(loader, workers, device)


def rates(feed, timings=3, seconds=1.0, step=lambda images, labels: None):
    """Samples a second, each over whole rounds of the workers, whose batches come in bursts."""

    def rate(least_rounds, least_seconds):
        start, rounds, samples = perf_counter(), 0, 0
        while rounds < least_rounds or perf_counter() < start + least_seconds:
            for images, labels in islice(batches, feed.workers):
                step(images, labels)
                samples += len(labels)
            rounds += 1
        synchronize(feed.device)
        return samples / (perf_counter() - start)

    if feed.device.type == "cpu":  # A rehearsal.
        seconds /= 5
    with closing(iter(feed)) as batches:
        rate(_WARM_ROUNDS, seconds / 2)
        return [rate(1, seconds) for _ in range(timings)]


def spread(figures):
    return f"{(max(figures) - min(figures)) / median(figures):.0%}"
