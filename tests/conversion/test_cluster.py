"""Conversion on executors, and on a real Dask scheduler with workers of its own."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from helpers import make_photos
from others import WRITERS
from servers import free_ports, running

import fmtbench
from fmtbench.conversion.verify import damage_in
from fmtbench.core.manifest import Manifest
from fmtbench.formats import FORMATS


@pytest.fixture(scope="module")
def cluster():
    (port,) = free_ports(1)
    address, dask = f"tcp://127.0.0.1:{port}", (sys.executable, "-m", "dask")
    local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2]))}
    with ExitStack() as stack:
        stack.enter_context(running(*dask, "scheduler", *local, "--port", port, env=environment))
        for _ in range(2):
            worker = (*dask, "worker", address, *local, "--no-nanny", "--nthreads", 1)
            stack.enter_context(running(*worker, env=environment))
        yield address


def assert_like(out, expected):
    assert sorted(os.listdir(out)) == sorted(FORMATS)
    for name in FORMATS:
        ours, theirs = Manifest.read(out / name), Manifest.read(expected / name)
        assert (ours.fingerprint, ours.parts, damage_in(out / name)) == (
            theirs.fingerprint,
            theirs.parts,
            [],
        )
        assert len(os.listdir(out / name)) == len(os.listdir(expected / name))


def test_any_executor(photos, converted, tmp_path):
    with ThreadPoolExecutor(2) as executor:
        fmtbench.convert(photos, tmp_path / "a", encoding="raw", shards=3, executor=executor)
        assert_like(tmp_path / "a", converted("raw"))
        with pytest.raises(fmtbench.UsageError, match="no byte ranges"):
            fmtbench.convert(
                WRITERS["tgz"][0](tmp_path / "b.tgz"), tmp_path / "c", executor=executor
            )


def test_dask_gives_what_the_local_pool_does(cli, cluster, photos, converted, tmp_path):
    options = ("--encoding", "raw", "--shards", 3, "--scheduler", cluster)
    assert cli("convert", photos, tmp_path / "out", *options).status == 0
    assert_like(tmp_path / "out", converted("raw"))
    (make_photos(tmp_path / "in", 9) / "bee" / "bad.jpg").write_text("not an image")
    failed = cli("convert", tmp_path / "in", tmp_path / "failed", *options)
    assert (failed.status, "bad.jpg" in failed.err, (tmp_path / "failed").exists()) == (
        1,
        True,
        False,
    )


class Deadly:
    """Kills the first worker that asks for its last sample, which is past its first chunk."""

    def __init__(self, note):
        self.note, self.home = note, os.getpid()

    def __len__(self):
        return 2200

    def __getitem__(self, index):
        if index == 2199 and os.getpid() != self.home and not self.note.exists():
            self.note.touch()
            os.kill(os.getpid(), 9)
        return np.full(200, index, np.int16), index


def test_a_worker_killed_in_the_middle_of_a_shard(cluster, tmp_path):
    source, settings = Deadly(tmp_path / "killed"), {"shards": 2, "keep_order": True}
    fmtbench.convert(source, tmp_path / "out", scheduler=cluster, **settings)
    assert source.note.exists()
    fmtbench.convert(source, tmp_path / "local", **settings)
    assert_like(tmp_path / "out", tmp_path / "local")
    assert [int(s["image"][0]) for s in fmtbench.open(tmp_path / "out/lmdb")] == [*range(2200)]
