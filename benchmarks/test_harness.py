"""The harness against outside measures: the probe against fio, the advice against trying all."""

import json
import shutil
import subprocess
from functools import partial

import pytest

from fmtbench.bench.advice import advise
from fmtbench.bench.run import Run
from fmtbench.bench.settings import SAMPLE_SECONDS, RunSettings
from fmtbench.bench.summary import rows_of
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import PROFILES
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
def test_probe_agrees_with_fio(benchmark, target, tmp_path, name):
    write_probe_files(tmp_path)
    with EmulatedDisk(tmp_path, PROFILES[name]) as disk:
        ours, theirs = benchmark.pedantic(partial(with_probe, disk.path)), with_fio(disk.path)
    for what in ours:
        target(what, [ours[what]], theirs[what], at_least=0.85, at_most=1.15)


def test_the_advice_is_near_the_best_of_an_exhaustive_run(benchmark, target, tmp_path):
    def measured(**settings):
        storages = ("network:nfs-1g", "network:ebs-gp3", "network:slow-cloud")
        run = Run(
            RunSettings(
                storages=storages, reuse=(1,), seconds=SAMPLE_SECONDS, limit=4096, **settings
            )
        )
        run.measure(tmp_path, lambda *_: None)
        assert run.succeeded
        return run.results

    usual = benchmark.pedantic(measured)
    everything = measured(encodings=("raw", "jpeg"), shuffles=("global", "block"))
    for advice in advise(usual):
        rows = [
            r for r in rows_of(everything, everything.cases) if r.ok and r.storage == advice.storage
        ]
        ways = {
            (r.case.format, r.case.encoding, r.case.reader, r.case.shuffle): r.fresh.median
            for r in rows
        }
        case, best = advice.choice.case, max(ways, key=ways.get)
        advised = (case.format, case.encoding, case.reader, case.shuffle)
        what = f"{case.storage}, {' '.join(advised)} against {' '.join(best)}"
        target(what, [ways[advised]], ways[best], at_least=0.9)
