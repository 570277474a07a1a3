"""The direct reader on cached data, with the Loader's defaults."""

from functools import partial

import numpy as np
import pytest
import torch
from workloads import bare_gather, converted, epoch_rate, source

import fmtbench
from fmtbench.bench.trial.baselines import BaselineLoader
from fmtbench.core.resources import usable_cores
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
        for workers in (usable_cores(), 2 * usable_cores())
    ]
    return partial(epoch_rate, max(loaders, key=epoch_rate))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    path = tmp_path_factory.mktemp("bare") / "pixels"
    path.write_bytes(np.random.default_rng(0).bytes(COUNT * SAMPLE_BYTES))
    return bare_gather(path)


def ours(workload, name):
    path = converted(workload, name)
    pagecache.load(pagecache.files_under(path))
    return partial(epoch_rate, fmtbench.Loader(fmtbench.open(path), device="cpu"))


def test_w1(alternate, target, folder, bare):
    formats = {name: ours("W1", name) for name in FORMATS}
    rates = alternate(formats | {"folder": folder, "bare": bare})
    for name in formats:
        target(f"{name} against the folder", rates[name], rates["folder"], at_least=20)
        target(f"{name} against a bare gather", rates[name], rates["bare"], at_least=0.5)


def test_w2(alternate, target, folder):
    """Decoding takes nearly all the time, so one format stands for the rest."""
    rates = alternate({"ours": ours("W2", "hdf5"), "folder": folder})
    target("against the folder", rates["ours"], rates["folder"], at_least=3)
