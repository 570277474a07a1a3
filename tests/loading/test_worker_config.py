import os

import pytest
import torch

import fmtbench
from fmtbench.core import processes, resources
from fmtbench.storage.disk import Mount


@pytest.mark.parametrize(
    ("encoding", "cores", "ranks", "local", "expected"),
    [
        ("raw", 16, 1, True, (2, "thread")),
        ("raw", 16, 1, False, (6, "thread")),
        ("jpeg", 2, 1, True, (2, "process")),
        ("jpeg", 2, 1, False, (6, "process")),
        ("jpeg", 16, 1, True, (16, "process")),
        ("jpeg", 16, 8, True, (2, "process")),
        ("jpeg", 64, 1, False, (32, "process")),
    ],
)
def test_default_workers_follow_the_work_the_cores_and_the_storage(
    converted, monkeypatch, encoding, cores, ranks, local, expected
):
    path = converted(encoding) / "hdf5"
    monkeypatch.setattr(resources, "usable_cores", lambda: cores)
    monkeypatch.setattr(resources, "spare_memory", lambda: 64 << 30)
    monkeypatch.setattr(processes, "can_fork", lambda: True)
    monkeypatch.setattr(Mount, "local", local)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    loader = fmtbench.Loader(fmtbench.open(path))
    assert (loader.workers, loader.executor) == expected


@pytest.mark.parametrize(
    ("environment", "gpus", "expected"),
    [
        ("", 8, 32),
        ("WORLD_SIZE=4 LOCAL_RANK=1", 8, 8),
        ("WORLD_SIZE=4 LOCAL_RANK=1", 0, 8),
        ("WORLD_SIZE=64 LOCAL_RANK=1", 8, 4),
        ("WORLD_SIZE=64 LOCAL_WORLD_SIZE=2", 8, 16),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4", 1, 8),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_CPUS_ON_NODE=32", 1, 8),
        ("SLURM_STEP_TASKS_PER_NODE=4 SLURM_CPUS_ON_NODE=128", 1, 32),
    ],
)
def test_ranks_share_the_cores_under_any_launcher(photos, monkeypatch, environment, gpus, expected):
    monkeypatch.setattr(resources, "usable_cores", lambda: 32)
    monkeypatch.setattr(resources, "spare_memory", lambda: 64 << 30)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for setting in environment.split():
        monkeypatch.setenv(*setting.split("="))
    assert fmtbench.Loader(fmtbench.open(photos), device="cpu").workers == expected


def test_workers_fit_in_memory(photos, monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 32)
    monkeypatch.setattr(resources, "spare_memory", lambda: 4 << 30)
    # Four batches of 61 such images take 190 MB.
    assert fmtbench.Loader(fmtbench.open(photos), size=512).workers == 9


CGROUPS = {
    "a container": (
        "0::/",
        {"cpu.max": "250000 100000", "memory.max": "5000", "memory.stat": "anon 900\nfile 4000"},
        (3, 4100),
    ),
    "limits further up": (
        "0::/slurm/job/step",
        {
            "slurm/job/step/cpu.max": "max 100000",
            "slurm/job/step/memory.max": "max",
            "slurm/cpu.max": "400000 100000",
            "slurm/job/memory.max": "9000",
            "slurm/job/memory.high": "7000",
        },
        (4, 7000),
    ),
    "version 1, with the host's paths": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "5000",
            "memory/memory.stat": "shmem 5\ntotal_rss 1000\ntotal_shmem 10",
        },
        (1, 3990),
    ),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CGROUPS.values(), ids=CGROUPS)
def test_cgroups_limit_cores_and_memory(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert (resources.usable_cores(), resources.spare_memory()) == expected
