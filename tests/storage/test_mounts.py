"""Mounts that are not as a local disk is. ZFS and Lustre are stand-ins, and FUSE is real."""

import errno
import fcntl
import os
import shutil
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from servers import SFTP_SERVER, sshfs

import fmtbench
from fmtbench.bench.data.source import SourceData
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.probe import describe_storage
from fmtbench.bench.storage.spec import Storage
from fmtbench.bench.trial.checks import check_bytes
from fmtbench.bench.trial.client import run_trial
from fmtbench.bench.trial.spec import Case, Setup, Sizing, TrialSpec
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import Profile
from fmtbench.sources.folders.scan import scan_folder
from fmtbench.storage import pagecache
from fmtbench.storage.probe import probe
from fmtbench.storage.unpacked import unpacked, unpacking_briefly

needs_sshfs = pytest.mark.skipif(
    not (SFTP_SERVER and shutil.which("sshfs")), reason="sshfs is not installed"
)


@pytest.fixture
def pretend(monkeypatch):
    def every_path_is_on(filesystem):
        mount = SimpleNamespace(device="pool", mountpoint="/", fstype=filesystem)
        monkeypatch.setattr(psutil, "disk_partitions", lambda **_: [mount])

    return every_path_is_on


@pytest.fixture(scope="module")
def spec(photos, tmp_path_factory):
    settings = RunSettings(formats=("hdf5",), readers=("direct",), size="16")
    data = SourceData(scan_folder(photos), settings).build(
        tmp_path_factory.mktemp("r") / "data", print
    )
    case = Case(data.copies[1], Storage("ssd"), "direct", "cold", "block", reuse=1)
    return TrialSpec(
        case, Setup(), Sizing(4, 24), data.folder, None, "cpu", 48, 0.01, 1, data.folder
    )


def warm(spec):
    return replace(spec, case=replace(spec.case, page_cache="warm"))


@pytest.mark.mount
def test_links_into_a_network_mount_are_not_local(many, tmp_path):
    with EmulatedDisk(many, Profile(0, None, None, "file")) as disk:
        shards = shutil.copytree(disk.path / "hdf5", tmp_path / "shards", copy_function=os.symlink)
        one = shutil.copytree(many / "hdf5", tmp_path / "one")
        (one / "shard-00007.h5").unlink()
        (one / "shard-00007.h5").symlink_to(disk.path / "hdf5/shard-00007.h5")
        (classes := tmp_path / "classes").mkdir()
        (classes / "ant").symlink_to(many / "photos/ant")
        (classes / "bee").symlink_to(disk.path / "photos/bee")
        (tmp_path / "list.txt").write_text(f"{disk.path}/photos/ant/0000.png 0\n")
        foreign = str(one / "shard-0000[67].h5")
        for place in (shards, one, classes, tmp_path / "list.txt", foreign):
            with fmtbench.open(place) as dataset:
                assert not dataset.traits.local, place
    assert fmtbench.open(many / "hdf5").traits.local
    assert fmtbench.open(many / "photos").traits.local


@pytest.mark.parametrize("filesystem", ["zfs", "gpfs"])
def test_a_cache_of_its_own_allows_warm_trials_alone(
    spec, pretend, monkeypatch, filesystem, tmp_path
):
    pretend(filesystem)
    with pytest.raises(fmtbench.UnsupportedError, match="cannot be shown to be cold"):
        run_trial(spec)
    with pytest.raises(fmtbench.StorageError, match="cache of its own"):
        probe(tmp_path, 0.01)
    monkeypatch.setattr(pagecache, "_cached_pages", lambda descriptor: (0, 1))
    assert run_trial(warm(spec))[0].cached_share is None


def test_an_unknown_file_system_must_be_seen_to_use_the_page_cache(spec, pretend, monkeypatch):
    pretend("novelfs")
    assert run_trial(spec)[0].cached_share == 0
    monkeypatch.setattr(pagecache, "_cached_pages", lambda descriptor: (0, 1))
    with pytest.raises(fmtbench.UnsupportedError, match="cannot be shown to be cold"):
        run_trial(spec)


@needs_sshfs
@pytest.mark.mount
@pytest.mark.parametrize("options", ["", "direct_io", "kernel_cache"])
def test_trials_on_every_kind_of_fuse_mount(spec, tmp_path, options, monkeypatch):
    monkeypatch.setattr("fmtbench.bench.storage.probe.probe_storage", lambda *_: os.stat(""))
    with sshfs(spec.data, tmp_path, options=options):
        storage = Storage("nas", tmp_path)
        spec = replace(spec, data=tmp_path, case=replace(spec.case, storage=storage))
        cold, _ = run_trial(spec)
        check_bytes(spec, cold)
        assert (cold.fresh, cold.cached_share) == (48, 0)
        keeps = options == "kernel_cache"
        assert run_trial(warm(spec))[0].cached_share == (1 if keeps else None)
        description = describe_storage(storage, tmp_path, tmp_path).description
        assert ("keeps no file" in description) != keeps
        assert pagecache.is_bypassed(next(spec.case.copy.files(tmp_path))) == (
            options == "direct_io"
        )


@needs_sshfs
@pytest.mark.mount
def test_lmdb_where_files_cannot_be_mapped(many, tmp_path):
    with sshfs(many, tmp_path, options="direct_io"):
        with fmtbench.open(tmp_path / "lmdb") as dataset:
            torch.testing.assert_close(dataset[5], fmtbench.open(many / "lmdb")[5])
        with pytest.raises(fmtbench.UnsupportedError, match=r"direct_io.*direct reader"):
            fmtbench.open(tmp_path / "lmdb", "library")[5]


def test_reads_overlap_where_hints_are_ignored(many, pretend, monkeypatch):
    indices, real, hints = [0, 50, 99], os.preadv, []
    expected = fmtbench.open(many / "hdf5").__getitems__(indices)
    pretend("lustre")
    dataset = fmtbench.open(many / "hdf5")
    monkeypatch.setattr(dataset._reader._files, "merge_gap", 0)
    calls, together = iter([lambda: time.sleep(0.01)]), threading.Barrier(2, timeout=20)

    def slow(*arguments):
        """After the first, a read ends only if another is under way."""
        next(calls, together.wait)()
        return real(*arguments)

    monkeypatch.setattr(os, "preadv", slow)
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: hints.append(arguments[-1]))
    torch.testing.assert_close(dataset.__getitems__(indices), expected)
    assert os.POSIX_FADV_WILLNEED not in hints


@pytest.mark.parametrize("code", [524, errno.ENOSYS])
def test_storage_without_locks(photos, tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    archive = tmp_path / "photos.zip"
    shutil.make_archive(archive.with_suffix(""), "zip", photos)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", refuse)
    with unpacking_briefly():
        with monkeypatch.context() as another_process:
            another_process.setattr(os, "getpid", lambda: 0)
            theirs = unpacked(archive)
        assert fmtbench.convert(archive, tmp_path / "out", formats="lmdb", workers=1).count == 61
        assert len([*theirs.rglob("*.*")]) == 61
        assert len([*tmp_path.glob("fmtbench/unpacked/*/files")]) == 1
