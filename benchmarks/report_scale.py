"""A million samples from a cold disk, with a small budget. It needs 14 GB, which it gives back."""

import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import psutil
from publishing import publish
from workloads import GENERATED

import fmtbench
from fmtbench.bench.trial.epoch import private_bytes
from fmtbench.bench.trial.launcher import in_fresh_process
from fmtbench.core.units import show_bytes, show_seconds
from fmtbench.report.document import Section, Table, Text, number
from fmtbench.report.wording import rate
from fmtbench.storage import pagecache

BUDGET, ROUNDS, COUNTS = 256_000_000, 3, (100_000, 1_000_000)


class Noise:
    """Raw pixels cost the same whatever they show, and no disk can compress these."""

    def __init__(self, count):
        self.count, self.pixels = (
            count,
            np.random.default_rng(0).integers(0, 256, 1 << 26, np.uint8),
        )

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.pixels[index * 61 :][: 64 * 64 * 3].reshape(64, 64, 3), index % 1000


def cold_epoch(case):
    path, shuffle = case
    assert pagecache.evict(pagecache.files_under(path)) < 0.02
    process, open_dataset, loader_for = psutil.Process(), fmtbench.open, fmtbench.Loader
    start, before, count, peak = perf_counter(), private_bytes(process), 0, 0
    dataset = open_dataset(path)
    # Reading ahead would help only the smaller one, which fits in memory.
    settings = {"shuffle": shuffle, "device": "cpu", "read_ahead": False}
    for place, batch in enumerate(
        loader_for(dataset, reuse=fmtbench.Reuse(1, str(BUDGET)), **settings)
    ):
        if not place:
            first = perf_counter() - start
        if place % 100 == 0:
            peak = max(peak, private_bytes(process) - before)
        count += len(batch["index"])
    assert count == len(dataset)
    return count / (perf_counter() - start), peak, first


def main(scratch):
    paths = {
        n: fmtbench.convert(Noise(n), scratch / str(n), formats="hdf5").datasets["hdf5"]
        for n in COUNTS
    }
    cases = [(count, shuffle) for shuffle in ("block", "global") for count in COUNTS]
    rounds = [
        {
            (n, shuffle): in_fresh_process(cold_epoch, (paths[n], shuffle), 600)
            for n, shuffle in cases
        }
        for _ in range(ROUNDS)
    ]
    rows = []
    for count, shuffle in cases:
        rates, peaks, firsts = np.transpose([each[count, shuffle] for each in rounds])
        ratios = rates / [each[COUNTS[0], shuffle][0] for each in rounds]
        ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        speed = f"{rate(median(rates))} ({rate(min(rates))} to {rate(max(rates))})"
        figures = (number(max(peaks), show_bytes), number(median(firsts), show_seconds))
        rows.append([shuffle, number(count), speed, ratio if count > COUNTS[0] else "-", *figures])
    method = (
        f"Whole epochs of raw 64x64 images in HDF5, 12.3 GB for the million, from the local disk "
        f"after eviction, each in a fresh process with a budget of {show_bytes(BUDGET)}. "
        f"Medians of {ROUNDS} alternating rounds, with their range. Memory is the greatest growth "
        "of the process's own, which includes the index and the epoch's order. The first batch "
        "counts from opening the dataset."
    )
    header = ["shuffle", "samples", "samples/s", "against 100,000", "memory", "first batch"]
    publish(
        "scale",
        "A million samples",
        "make report-scale",
        [Section("Cold epochs", [Text(method), Table(header, rows)])],
    )


if __name__ == "__main__":
    GENERATED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=GENERATED) as scratch:
        main(Path(scratch))
