"""`fmtbench probe` against fio, on an emulated disk."""

import json
import shutil
import subprocess
from functools import partial

import pytest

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
def test_probe_agrees_with_fio(alternate, target, tmp_path):
    write_probe_files(tmp_path)
    with EmulatedDisk(tmp_path, PROFILES["ebs-gp3"]) as disk:
        rivals = {"probe": partial(with_probe, disk.path), "fio": partial(with_fio, disk.path)}
        ours, theirs = alternate(rivals, rounds=2, warm_up=0).values()
    for what in ours[0]:
        target(
            what,
            [each[what] for each in ours],
            [each[what] for each in theirs],
            at_least=0.85,
            at_most=1.15,
        )
