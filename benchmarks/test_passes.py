"""What kept workers and lent batch memory are for, on cached HDF5."""

from functools import partial
from time import perf_counter

import psutil
import pytest
import torch
from workloads import converted

import fmtbench
from fmtbench.storage import pagecache
from fmtbench.transforms import Normalize, RandomHorizontalFlip, RandomResizedCrop

NORMALIZE = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def dataset_of(workload, count):
    path = converted(workload, "hdf5")
    pagecache.load(pagecache.files_under(path))
    return fmtbench.subset(fmtbench.open(path), range(count))


@pytest.mark.parametrize("workload", ["W1", "W2"])
def test_a_later_pass_starts_at_once(alternate, target, workload):
    """Of small images. A batch of photographs takes one worker longer than this to decode."""
    loader = fmtbench.Loader(dataset_of(workload, 768), device="cpu")

    def milliseconds():
        start, batches = perf_counter(), iter(loader)
        next(batches)
        waited = perf_counter() - start
        list(batches)
        return 1000 * waited

    target("ms to the first batch", alternate({"ms": milliseconds})["ms"], 1, at_most=50)


def test_memory_is_flat_over_50_passes(benchmark, target):
    steps = [RandomResizedCrop(64), RandomHorizontalFlip(), Normalize(*NORMALIZE)]
    loader, sizes = fmtbench.Loader(dataset_of("W2", 4096), transform=steps, device="cpu"), []

    def one_pass():
        for _ in loader:
            pass
        processes = [psutil.Process(), *psutil.Process().children()]
        sizes.append(sum(each.memory_full_info().pss for each in processes) / 1e6)

    benchmark.pedantic(one_pass, rounds=50)
    target("MB after the last, against the third", sizes[-1:], sizes[2], at_most=1.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_normalize_at_the_speed_of_memory(alternate, target, dtype):
    images = torch.zeros(128, 224, 224, 3, dtype=torch.uint8).random_().permute(0, 3, 1, 2)
    floats, threads = torch.zeros_like(images, dtype=dtype), torch.get_num_threads()

    def speed(call):
        start = perf_counter()
        for _ in range(10):
            call()
        return 10 * len(images) / (perf_counter() - start)

    normalize = partial(Normalize(*NORMALIZE, dtype), {"image": images})
    torch.set_num_threads(1)  # As in a worker.
    rates = alternate(
        {"ours": partial(speed, normalize), "copy": partial(speed, partial(floats.copy_, images))}
    )
    torch.set_num_threads(threads)
    target("against a bare converting copy", rates["ours"], rates["copy"], at_least=0.5)
