"""Conversion at scale. It needs about 10 GB of disk, which it gives back."""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from time import perf_counter

import numpy as np
import psutil
import pytest
from workloads import GENERATED, source

import fmtbench
from fmtbench.formats import FORMATS, READERS

pytestmark = pytest.mark.scale


@pytest.fixture
def scratch():
    folder = GENERATED / "scratch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    yield folder
    shutil.rmtree(folder)


def linked(folder, count):
    """A folder of `count` names for the thumbnails, as hard links."""
    files = sorted(source("thumbnails").glob("*/*"))
    for number in range(count):
        if number < 100:
            (folder / f"class{number:02d}").mkdir(parents=True)
        (folder / f"class{number % 100:02d}/{number:07d}.jpg").hardlink_to(
            files[number % len(files)]
        )
    return folder


def convert(images, out):
    """Seconds, and the peak memory of the command with its workers, shared pages counted once."""
    arguments = ["convert", images, out, "--size", "64", "--format", "hdf5"]
    start, peak = perf_counter(), 0
    with psutil.Popen(
        [sys.executable, "-m", "fmtbench", *arguments], stderr=subprocess.DEVNULL
    ) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in (job, *job.children())))
            time.sleep(0.25)
    assert job.returncode == 0
    return perf_counter() - start, peak


def test_ten_times_the_images(benchmark, target, scratch):
    tenth, many = linked(scratch / "tenth", 40_000), linked(scratch / "many", 400_000)
    before, _ = convert(tenth, scratch / "before")
    seconds, peak = benchmark.pedantic(convert, (many, scratch / "out"))
    after, _ = convert(tenth, scratch / "after")
    # Naming it imports torch, which a training script has done already.
    open_dataset = fmtbench.open
    start = perf_counter()
    dataset = open_dataset(scratch / "out" / "hdf5")
    assert (len(dataset), dataset[-1]["image"].shape) == (400_000, (3, 64, 64))
    target("seconds to open", [perf_counter() - start], 1, at_most=1)
    target("time against a tenth as many", [seconds], (before + after) / 2, at_most=12)
    target("memory in GB", [peak / 1e6], 1000, at_most=1)


class Volumes:
    def __len__(self):
        return 1100

    def __getitem__(self, index):
        return np.arange(index, index + 1_000_000, dtype=np.int32), index


@pytest.mark.parametrize("name", FORMATS)
def test_a_shard_over_4_gib(benchmark, scratch, name):
    settings = {"formats": name, "shards": 1, "keep_order": True}
    benchmark.pedantic(fmtbench.convert, (Volumes(), scratch), settings)
    for reader in READERS:
        with fmtbench.open(scratch / name, reader) as dataset:
            assert dataset.manifest.payload > 4 << 30
            # Past 2 GiB, across 4 GiB and at the end, by reading and then by mapping.
            for index in [0, 537, 1073, 1074, *[1099] * 10]:
                assert np.array_equal(dataset[index]["image"], Volumes()[index][0])
                assert dataset[index]["label"] == index


def test_memory_and_open_files_over_10_000_shards(benchmark, target, scratch):
    samples = [(np.full(4096, n % 251, np.uint8), n) for n in range(20_000)]
    fmtbench.convert(samples, scratch, formats="hdf5", shards=10_000)
    process = psutil.Process()

    def epochs(reader, count):
        loader = fmtbench.Loader(fmtbench.open(scratch / "hdf5", reader), executor="thread")
        files, memory = [], []
        for _ in range(count):
            files.append(max(process.num_fds() for _ in loader))
            # Mapped pages belong to the page cache.
            memory.append((process.memory_info().rss - process.memory_info().shared) / 1e6)
        target(f"{reader}: open files", [max(files)], 256, at_most=1)
        target(f"{reader}: last memory against second", memory[-1:], memory[1], at_most=1.05)

    benchmark.pedantic(epochs, ("direct", 10))
    epochs("library", 2)
