"""The direct reader on a cold, emulated ebs-gp3, on W1 in HDF5."""

from functools import partial
from time import perf_counter

from workloads import converted

import fmtbench
from fmtbench.bench.trial.checks import check_counts
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import PROFILES
from fmtbench.storage import pagecache

DISK = PROFILES["ebs-gp3"]


def cold_epoch(samples, shuffle, times=1):
    """On a new mount. Gives samples delivered, bytes and requests, each a second."""
    path = converted("W1", "hdf5")
    pagecache.load(pagecache.files_under(path))
    with EmulatedDisk(path, DISK) as disk, fmtbench.open(disk.path) as dataset:
        reuse = fmtbench.Reuse(times, capacity=4096)
        loader = fmtbench.Loader(
            dataset, shuffle=shuffle, reuse=reuse, device="cpu", read_ahead=False
        )
        loader.truncate(samples)
        before, start = disk.counters(), perf_counter()
        batches = [batch["index"].numpy() for batch in loader]
        seconds, after = perf_counter() - start, disk.counters()
    # Every sample exactly `times` times, and never twice in a batch.
    check_counts(batches, samples, times)
    counts = (samples * times, after.bytes - before.bytes, after.requests - before.requests)
    return dict(zip(("samples", "bytes", "requests"), (n / seconds for n in counts), strict=True))


def figure(what, *arguments):
    return cold_epoch(*arguments)[what]


def test_block_shuffle_fills_the_link(alternate, target):
    rates = alternate({"bytes": partial(figure, "bytes", 20_000, "block")}, 3, warm_up=0)
    target("of the link", rates["bytes"], DISK.bandwidth, at_least=0.9)


def test_global_shuffle_reaches_the_iops_cap(alternate, target):
    # Samples and not requests, which a wasteful reader could fill the cap with.
    rates = alternate({"samples": partial(figure, "samples", 5_000, "global")}, 3, warm_up=0)
    target("of the cap", rates["samples"], DISK.iops, at_least=0.85)


def test_reuse_multiplies_a_saturated_link(alternate, target):
    rivals = {f"reuse {n}": partial(figure, "samples", 20_000, "block", n) for n in (4, 1)}
    rates = alternate(rivals, 3, warm_up=0)
    target("against reuse 1", rates["reuse 4"], rates["reuse 1"], at_least=3.6)
