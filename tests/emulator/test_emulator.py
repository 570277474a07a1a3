"""Delays are checked from below only: a busy machine can make the disk slower, never faster."""

import mmap
import os
import time

import numpy as np
import psutil
import pytest
from helpers import our_mounts, snapshot, wait_until

import fmtbench
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import PROFILES, Profile, parse_profile
from fmtbench.emulator.shaper import Shaper
from fmtbench.storage.mounts import mount_of


def test_latencies_overlap():
    shaper = Shaper(Profile(0.005, None, None, "file"))
    assert [shaper.due(1.0, 4096) for _ in range(32)] == [1.005] * 32


def test_an_object_store_has_a_link_for_each_connection():
    shaper = Shaper(Profile(0.02, 100e6, None, "object"))
    assert [shaper.due(1.0, 1_000_000) for _ in range(8)] == pytest.approx([1.03] * 8)


def test_the_caps_hold_and_idle_time_earns_no_credit():
    shaper = Shaper(PROFILES["ebs-gp3"])
    assert [shaper.due(0.0, 100) for _ in range(3000)][-1] == pytest.approx(1, rel=0.01)
    assert [shaper.due(50.0, 1_000_000) for _ in range(131)][-1] == pytest.approx(51.001)


@pytest.mark.parametrize("name", PROFILES)
def test_a_profile_reads_back_from_its_text(name):
    assert parse_profile(str(PROFILES[name])) == parse_profile(name)


def test_settings():
    assert parse_profile("latency=2ms,bandwidth=125MB/s,iops=3000") == Profile(
        0.002, 125e6, 3000, "file"
    )
    assert parse_profile("ebs-gp3,iops=16000") == Profile(0.001, 131e6, 16000, "block")


@pytest.mark.parametrize(
    "text",
    [
        "nfs",
        "latency=2",
        "latency=-1ms",
        "iops=0",
        "iops=nan",
        "speed=1",
        "kind=x",
        "bandwidth=1Gb/s",
    ],
)
def test_wrong_settings(text):
    with pytest.raises(fmtbench.UsageError):
        parse_profile(text)


@pytest.mark.mount
def test_shows_the_folder_read_only_and_leaves_nothing(many):
    with EmulatedDisk(many / "photos", Profile(0, None, None, "file")) as disk:
        assert snapshot(disk.path) == snapshot(many / "photos")
        assert not mount_of(disk.path).local
        assert not (disk.path / "absent").exists()
        with pytest.raises(OSError, match="Read-only"):
            (disk.path / "new").touch()
    assert str(disk.path) not in our_mounts()
    assert not disk.path.exists()


@pytest.mark.mount
@pytest.mark.parametrize(("kind", "requests"), [("file", 3), ("block", 1)])
def test_what_each_kind_charges(tmp_path, kind, requests):
    (tmp_path / "file").write_bytes(bytes(1000))
    with EmulatedDisk(tmp_path, Profile(0.03, None, None, kind)) as disk:
        start = time.perf_counter()
        (disk.path / "file").read_bytes()
        assert time.perf_counter() - start >= 0.03 * requests
        assert (disk.counters().requests, disk.counters().bytes) == (requests, 1000)
        (disk.path / "file").read_bytes()
        assert disk.counters().bytes == 1000


@pytest.mark.mount
def test_page_faults_are_delayed_too(tmp_path):
    (tmp_path / "file").write_bytes(b"x" * 1_000_000)
    disk = EmulatedDisk(tmp_path, Profile(0, 5e6, None, "block"))
    with disk, open(disk.path / "file", "rb") as file:
        start = time.perf_counter()
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            assert mapped.read() == b"x" * 1_000_000
        assert time.perf_counter() - start >= 0.2


@pytest.mark.mount
def test_a_server_that_dies_is_an_error_naming_the_file(many):
    with EmulatedDisk(many, PROFILES["nfs-10g"]) as disk:
        dataset = fmtbench.open(disk.path / "hdf5")
        # As they lie, so that the later shards have not been read yet.
        order = dataset.traits.indices_at(np.arange(len(dataset))).tolist()
        batches = iter(fmtbench.Loader(dataset, 8, sampler=order, read_ahead=False))
        next(batches)
        psutil.Process(disk._server.pid).kill()
        with pytest.raises(fmtbench.StorageError, match=r"shard-\d+\.h5"):
            list(batches)
        wait_until(lambda: str(disk.path) not in our_mounts())


def test_without_fuse_the_error_gives_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(fmtbench.StorageError, match=r"fusermount3 is not installed.*fuse3"):
        EmulatedDisk(tmp_path, PROFILES["nfs-1g"])
