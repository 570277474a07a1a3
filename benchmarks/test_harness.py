"""The harness against outside measures: the probe against fio, the advice against trying all."""

import json
import shutil
import subprocess
from functools import partial
from statistics import median

import pytest
from workloads import converted, epoch_rate, source

import fmtbench
from fmtbench.bench.results.advice import advise
from fmtbench.bench.results.summary import rows_of
from fmtbench.bench.schedule.run import Run
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.spec import parse_storage
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import PROFILES
from fmtbench.formats import FOLDER
from fmtbench.storage import pagecache
from fmtbench.storage.probe import DEPTHS, probe, write_probe_files


def with_fio(folder):
    def reads(pattern, size, depth):
        options = f"--rw={pattern} --bs={size} --iodepth={depth} --filename={folder / 'large'}"
        fixed = "--name=x --readonly --direct=1 --ioengine=libaio --time_based --runtime=1"
        arguments = ["fio", *fixed.split(), *options.split(), "--output-format=json"]
        return json.loads(subprocess.check_output(arguments))["jobs"][0]["read"]

    small = [reads("randread", "4k", depth) for depth in DEPTHS]
    return {
        "latency in us": small[0]["lat_ns"]["mean"] / 1e3,
        **{f"IOPS at {depth}": each["iops"] for depth, each in zip(DEPTHS, small, strict=True)},
        "MB/s": reads("read", "1m", 8)["bw_bytes"] / 1e6,
    }


def with_probe(folder):
    found = probe(folder, seconds=1)
    iops = {f"IOPS at {depth}": each for depth, each in zip(DEPTHS, found.iops, strict=True)}
    return {"latency in us": found.latency * 1e6, **iops, "MB/s": found.bandwidth / 1e6}


@pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")
@pytest.mark.parametrize("name", ["nfs-1g", "ebs-gp3", "slow-cloud"])
def test_probe_agrees_with_fio(alternate, target, tmp_path, name):
    write_probe_files(tmp_path)
    with EmulatedDisk(tmp_path, PROFILES[name]) as disk:
        rivals = {"probe": partial(with_probe, disk.path), "fio": partial(with_fio, disk.path)}
        ours, theirs = alternate(rivals, warm_up=0).values()
    for what in ours[0]:
        target(
            what,
            [each[what] for each in ours],
            [each[what] for each in theirs],
            at_least=0.85,
            at_most=1.15,
        )


def cold_rate(case, samples):
    """A case's own settings on the whole workload, which a run only took a sample of."""
    path = source("thumbnails")
    if case.format != FOLDER:
        path = converted({"raw": "W1", "jpeg": "W2"}[case.encoding], case.format)
    pagecache.load(pagecache.files_under(path))
    staffing = {name: case.setup[name] for name in ("workers", "executor")}
    profile = parse_storage(case.storage).profile
    with (
        EmulatedDisk(path, profile) as disk,
        fmtbench.open(disk.path, case.reader, **case.options) as dataset,
    ):
        loader = fmtbench.Loader(dataset, shuffle=case.shuffle, device="cpu", **staffing)
        loader.truncate(samples)
        return epoch_rate(loader)


@pytest.mark.parametrize("name", ["nfs-1g", "ebs-gp3", "slow-cloud"])
def test_the_advice_is_near_the_best_of_an_exhaustive_run(alternate, target, tmp_path, name):
    """The best of many noisy figures is partly luck, so the leaders meet the advice again."""

    def measured(**settings):
        fixed = {"size": "64", "reuse": (1,), "seconds": 0.5, "limit": 4096}
        run = Run(
            RunSettings(str(source("thumbnails")), {}, (f"network:{name}",), **fixed | settings)
        )
        run.measure(tmp_path, lambda *_: None)
        assert run.succeeded
        return run.results

    def way(row):
        return " ".join([row.case.format, row.case.encoding, row.case.reader, row.case.shuffle])

    advised = advise(measured())[0].choice
    everything = measured(encodings=("raw", "jpeg"), shuffles=("global", "block"), repeats=1)
    rows = [row for row in rows_of(everything, everything.cases) if row.ok]
    leaders = sorted(rows, key=lambda row: -row.fresh.median)[:4]
    samples = int(2 * leaders[0].fresh.median)
    rivals = {way(row): partial(cold_rate, row.case, samples) for row in [*leaders, advised]}
    rates = alternate(rivals, warm_up=0)
    best = max(rates, key=lambda each: median(rates[each]))
    what = f"{way(advised)} against {best}, the best of {len(rows)}"
    target(what, rates[way(advised)], rates[best], at_least=0.9)
