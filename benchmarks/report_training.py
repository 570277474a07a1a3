"""Does reuse help training? Fashion-MNIST, from a disk that cannot keep up."""

import copy
import gzip
import math
import tempfile
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import numpy as np
import torch
from publishing import panels, publish
from torch import nn

import fmtbench
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import Profile
from fmtbench.report.charts import COLOURS
from fmtbench.report.document import Section, Table, Text, number
from fmtbench.storage import pagecache

# Where Debian's dataset-fashion-mnist puts it.
FASHION = Path("/usr/share/datasets/fashion-mnist")
BATCH, CAPACITY, SEEDS, CHECKS = 128, 8192, (0, 1, 2), 40
# The shuffle, the reuse, and how often the deque repeats each sample.
WAYS = {
    "no reuse": ("block", 1, 1),
    "reuse 2": ("block", 2, 1),
    "reuse 4": ("block", 4, 1),
    "reuse 8": ("block", 8, 1),
    "naive deque, 4 times": ("block", 1, 4),
    "no reuse, global shuffle": ("global", 1, 1),
    "reuse 4, global shuffle": ("global", 4, 1),
}


def read(split):
    images, labels = (
        np.frombuffer(
            gzip.decompress(next(FASHION.glob(f"{split}-{part}-*")).read_bytes()), "u1", offset=at
        )
        for part, at in (("images", 16), ("labels", 8))
    )
    return torch.tensor(images).view(-1, 1, 28, 28), torch.tensor(labels).long()


def learner(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 49, 10)),
    ).to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)

    def step(images, labels):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images / 255), labels).backward()
        optimiser.step()

    return model, step


def step_seconds(images, labels):
    _, step = learner(0)
    times = []
    for _ in range(200):
        start = perf_counter()
        step(images[:BATCH], labels[:BATCH])
        times.append(perf_counter() - start)
    return median(times)


def trained(folder, profile, way, seed, test):
    """One pass over the disk. Gives seconds, fresh samples and test accuracy along the way."""
    (shuffle, times, repeats), (model, step), checks = way, learner(seed), []
    with EmulatedDisk(folder, profile) as disk, fmtbench.open(disk.path) as dataset:
        settings = {"seed": seed, "shuffle": shuffle, "device": "cpu", "read_ahead": False}
        loader = fmtbench.Loader(
            dataset, batch_size=BATCH, reuse=fmtbench.Reuse(times, CAPACITY), **settings
        )
        due, start = (
            set(np.linspace(0, len(loader) - 1, CHECKS + 1).astype(int)[1:]),
            perf_counter(),
        )
        for count, batch in enumerate(loader):
            # A deque serves its front until that is used up, so a batch holds few samples.
            repeated = (
                batch[name].repeat_interleave(repeats, 0).split(BATCH)
                for name in ("image", "label")
            )
            for images, labels in zip(*repeated, strict=True):
                step(images, labels)
            if count in due:
                checks.append((perf_counter() - start, loader.stats.fresh, copy.deepcopy(model)))
    # Tested afterwards, or the disk would read ahead while the clock was stopped.
    with torch.no_grad():
        right = [
            sum(
                (each(x / 255).argmax(1) == y).sum().item()
                for x, y in zip(*(t.split(250) for t in test), strict=True)
            )
            for *_, each in checks
        ]
    return np.array(
        [(*check[:2], count / len(test[1])) for check, count in zip(checks, right, strict=True)]
    )


def reached(curve, target):
    """The time and the fresh samples at the first check that meets the target."""
    met = curve[curve[:, 2] >= target]
    return met[0, :2] if len(met) else (math.inf, math.inf)


def chart(curves, target):
    figure, all_axes = panels(2, 10, 4.6, sharey=True)
    for across, (axes, label) in enumerate(
        zip(all_axes, ("seconds", "fresh samples read"), strict=True)
    ):
        for colour, (name, runs) in zip(COLOURS, curves.items(), strict=True):
            places, accuracy = np.mean(runs, 0)[:, across], 100 * np.array(runs)[:, :, 2]
            axes.plot(
                places,
                accuracy.mean(0),
                "--" if "global" in name else "-",
                color=colour,
                label=name,
            )
            axes.fill_between(
                places, accuracy.min(0), accuracy.max(0), color=colour, alpha=0.12, lw=0
            )
        axes.axhline(100 * target, color="black", linestyle=":", linewidth=1, label="target")
        axes.set(xlabel=label, xlim=(0, None), ylim=(74, 91))
    all_axes[0].set_ylabel("test accuracy, % (mean and range of 3 seeds)")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure


def main(scratch):
    torch.set_num_threads(1)
    training, test = read("train"), read("t10k")
    folder = fmtbench.convert(
        torch.utils.data.TensorDataset(*training), scratch, formats="hdf5"
    ).datasets["hdf5"]
    pagecache.load(pagecache.files_under(folder))
    step = step_seconds(*training)
    profile = Profile(0.001, BATCH * 28 * 28 / (5 * step), None, "block")
    curves = {name: [] for name in WAYS}
    for seed in SEEDS:
        for name, way in WAYS.items():
            curves[name].append(trained(folder, profile, way, seed, test))
    # The highest whole percent that every run without reuse reaches.
    target = math.floor(100 * min(run[:, 2].max() for run in curves["no reuse"])) / 100
    rows, plain = [], [reached(run, target)[0] for run in curves["no reuse"]]
    for name, runs in curves.items():
        seconds, fresh = np.transpose([reached(run, target) for run in runs])
        gains, finals = plain / seconds, [run[-1, 2] for run in runs]
        figures = [number(median(seconds), "{:.1f}"), number(median(fresh))]
        rows.append(
            [
                name,
                *(figures if math.isfinite(median(seconds)) else [number(None)] * 2),
                f"{median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})",
                f"{mean(finals):.1%} ({min(finals):.1%} to {max(finals):.1%})",
                number(mean(run[-1, 0] for run in runs), "{:.1f}"),
            ]
        )
    method = (
        "A network of two convolutions learns Fashion-MNIST (by Zalando Research) with Adam, in "
        f"batches of {BATCH} with no augmentation, for one pass over a new emulated disk. A step "
        f"takes {1000 * step:.1f} ms, and the disk ({profile}) takes five times that for a batch. "
        f"The ring holds {CAPACITY:,} samples, and the shuffle is block unless it says otherwise. "
        f"The target, {target:.0%}, is the highest whole percent that every run without reuse "
        f"reaches in {CHECKS} checks. Times are medians of three seeds, and brackets hold "
        "their range. A gain of 0 is a run that never got there."
    )
    header = [
        "way",
        "seconds to the target",
        "fresh samples to it",
        "gain",
        "final accuracy",
        "seconds in all",
    ]
    sections = [Section("Time to a target accuracy", [Text(method), Table(header, rows)])]
    publish(
        "training",
        "Does reuse help training?",
        "make report-training",
        sections,
        chart(curves, target),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
