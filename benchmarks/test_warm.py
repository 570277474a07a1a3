"""The direct reader on cached data, with the Loader's defaults."""

import mmap
from functools import partial
from time import perf_counter

import numpy as np
import pytest
import torch
from workloads import converted, epoch_rate, source

import fmtbench
from fmtbench.bench.baseline import BaselineLoader
from fmtbench.core.processes import usable_cores
from fmtbench.formats import FORMATS
from fmtbench.storage import pagecache

COUNT, SAMPLE_BYTES, BATCH = 40_000, 64 * 64 * 3, 128


@pytest.fixture(scope="module")
def folder():
    """Pillow under torch's DataLoader, with whichever number of workers is fastest."""
    dataset = fmtbench.open(source("thumbnails"), reader="library")
    pagecache.load(pagecache.files_under(dataset.path))
    loaders = [
        BaselineLoader(dataset, BATCH, workers, 0, torch.device("cpu"))
        for workers in (0, usable_cores(), 2 * usable_cores())
    ]
    return partial(epoch_rate, max(loaders, key=epoch_rate))


@pytest.fixture(scope="module")
def bare_gather(tmp_path_factory):
    """One fancy index for each batch into one mapped file of the same size, and nothing else."""
    path, rng = tmp_path_factory.mktemp("bare") / "pixels", np.random.default_rng(0)
    path.write_bytes(rng.bytes(COUNT * SAMPLE_BYTES))
    with open(path, "rb") as file:
        pixels = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    path.unlink()
    windows = np.lib.stride_tricks.sliding_window_view(pixels, SAMPLE_BYTES)

    def rate():
        start = perf_counter()
        offsets = rng.permutation(COUNT) * SAMPLE_BYTES
        count = sum(len(windows[offsets[at : at + BATCH]]) for at in range(0, COUNT, BATCH))
        return count / (perf_counter() - start)

    return rate


def ours(workload, name):
    path = converted(workload, name)
    pagecache.load(pagecache.files_under(path))
    return partial(epoch_rate, fmtbench.Loader(fmtbench.open(path), device="cpu"))


@pytest.mark.parametrize("name", FORMATS)
def test_w1(alternate, target, folder, bare_gather, name):
    rates = alternate({"ours": ours("W1", name), "folder": folder, "bare": bare_gather})
    target("against the folder", rates["ours"], rates["folder"], at_least=20)
    target("against a bare gather", rates["ours"], rates["bare"], at_least=0.5)


@pytest.mark.parametrize("name", FORMATS)
def test_w2(alternate, target, folder, name):
    rates = alternate({"ours": ours("W2", name), "folder": folder})
    target("against the folder", rates["ours"], rates["folder"], at_least=3)
