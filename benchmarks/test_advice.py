"""Whether the advice of a run comes true, on real photographs."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from time import perf_counter

import jobs
import pytest
import timm
import torch
from workloads import real_photographs

import fmtbench
from fmtbench.bench.results.advice import advise
from fmtbench.bench.results.file import Results
from fmtbench.bench.settings import MIN_PSNR
from fmtbench.bench.storage.spec import parse_storage
from fmtbench.formats import FORMATS
from fmtbench.storage import pagecache

HERE = Path(__file__).parent
# The flags of each run, and the dataset that its user has today.
JOBS = {
    "train": (["--transform", "train"], "torchvision.datasets.ImageFolder(path, jobs.train)"),
    "dataset": (
        ["--dataset", f"{HERE / 'jobs.py'}:Photos", "--storage", "ssd"],
        "jobs.Photos(path)",
    ),
}
TORCH = """
import jobs, torch, torchvision
def make_loader(path):
    return torch.utils.data.DataLoader({dataset}, {batch}, True, num_workers={workers})
"""
# A whole epoch, with the start of its workers.
EPOCH = """
import sys, time
loader = make_loader(sys.argv[1])
start = time.perf_counter()
print(sum(len(labels) for _, labels in loader) / (time.perf_counter() - start))
"""


def command(*arguments):
    return subprocess.check_output(
        [sys.executable, "-m", "fmtbench", *map(str, arguments)], text=True
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives a run's folder, its seconds, and those that it estimated."""

    @cache
    def measured(job):
        out, start = tmp_path_factory.mktemp(job), perf_counter()
        said = command("run", real_photographs(), *JOBS[job][0], "--out", out)
        print(said)
        estimate, unit = re.search(r"in about ([\d.]+) (min|s)", said).groups()
        return out, perf_counter() - start, float(estimate) * (60 if unit == "min" else 1)

    return measured


@pytest.fixture(scope="module")
def follow(tmp_path_factory):
    """Converts as the advice says, and gives a function that times its code."""

    @cache
    def converted(*flags):
        out = tmp_path_factory.mktemp("converted")
        command("convert", real_photographs(), out, *flags)
        return out

    def timed(storage, flags, code):
        return partial(cold_rate, storage, converted(*flags) if flags else real_photographs(), code)

    return timed


def cold_rate(storage, folder, code):
    storage = parse_storage(storage)
    (pagecache.load if storage.profile else pagecache.evict)(pagecache.files_under(folder))
    with storage.emulate(folder) if storage.profile else nullcontext() as disk:
        arguments = [sys.executable, "-Wignore", "-c", code + EPOCH, disk.path if disk else folder]
        return float(subprocess.check_output(arguments, cwd=HERE))


@pytest.mark.parametrize("job", JOBS)
def test_a_run_takes_five_minutes_and_keeps_its_estimate(run, benchmark, target, job):
    out, seconds, estimate = benchmark.pedantic(run, (job,))
    measured = {(c.format, c.storage, c.reuse) for c in Results.read(out).cases if c.trials}
    every = {(f, s, n) for f in FORMATS for s in ("ssd", "network") for n in (1, 4)}
    assert job != "train" or measured >= every
    target("minutes", [seconds / 60], 1, at_most=5)
    target("against its estimate", [seconds], estimate, at_least=0.75, at_most=1.25)


@pytest.mark.parametrize(
    "job, storage", [("train", "ssd"), ("train", "network"), ("dataset", "ssd")]
)
def test_the_promise_holds(run, follow, alternate, target, job, storage):
    out = run(job)[0]
    advice, results = json.loads((out / "advice.json").read_text())[storage], Results.read(out)
    # The run has searched for torch's best number of workers.
    found = next(each for each in advise(results) if each.storage.name == storage)
    workers = found.baseline.case.trials[0].workers
    code = TORCH.format(dataset=JOBS[job][1], batch=results.data.batch_size, workers=workers)
    promises = {"advice": advice, "offer": advice["with_loss"]}
    rivals = {name: follow(storage, way["convert"], way["code"]) for name, way in promises.items()}
    rates = alternate(rivals | {"torch": follow(storage, None, code)}, warm_up=0)
    for name, way in promises.items():
        gains = [ours / theirs for ours, theirs in zip(rates[name], rates["torch"], strict=True)]
        target(f"the {name}'s gain against its promise", gains, way["speedup"], 0.8, 1.2)


@torch.inference_mode()
def test_psnr_against_a_classifiers_answers(tmp_path, benchmark, target):
    """For docs/choosing.md: how often a loss of so many dB changes the top answer."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    some = fmtbench.subset(fmtbench.open(real_photographs()), range(0, 3072, 12))
    unscaled = jobs.T.Compose(jobs.eval.transforms[:-1])

    def crops(dataset):
        return torch.stack([image for image, _ in fmtbench.ImageFolder(dataset, unscaled)])

    def answers(images):
        return torch.cat([model(jobs.FLOATS[1](part)).argmax(1) for part in images.split(16)])

    originals = crops(some)
    expected, agreement = benchmark.pedantic(answers, (originals,)), {}
    for size, quality in [(256, 95), (256, 90), (160, 90), (96, 50)]:
        out, settings = tmp_path / f"{size}-{quality}", {"size": size, "quality": quality}
        fmtbench.convert(some, out, formats="hdf5", fit="shorter", keep_order=True, **settings)
        stored = crops(out / "hdf5")
        psnr = float(-10 * (stored - originals).square().mean().log10())
        agreement[psnr] = float((answers(stored) == expected).float().mean())
        print(f"{size} at quality {quality}: {psnr:.1f} dB, {agreement[psnr]:.0%} the same")
    benchmark.extra_info["agreement by PSNR"] = {f"{k:.1f}": v for k, v in agreement.items()}
    best, worst = agreement[max(agreement)], agreement[min(agreement)]
    assert min(agreement) < MIN_PSNR + 2 < max(agreement)
    target("the same answers at the highest PSNR, against the lowest", [best], worst, at_least=1)
