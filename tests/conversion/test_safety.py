import datetime
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from helpers import command, is_gone, make_photos, picture, save, snapshot, wait_until

import fmtbench
from fmtbench.conversion.leases import STAGING
from fmtbench.conversion.names import SKIPPED
from fmtbench.conversion.verify import damage_in
from fmtbench.core.manifest import MANIFEST, Manifest
from fmtbench.core.schema import ENCODINGS
from fmtbench.formats import EVERY_FORMAT, FORMATS

DAMAGE = {
    "cut": lambda data: data[: len(data) * 6 // 10],
    "cut, with an end marker": lambda data: data[: len(data) * 6 // 10] + b"\xff\xd9",
    "empty": lambda data: b"",
}


def fingerprints(out):
    assert not any(damage_in(out / name) for name in FORMATS)
    assert not (out / STAGING).exists()
    return {Manifest.read(out / name).fingerprint for name in FORMATS}


def spoil(root, name, damage):
    path = save(root / name, picture(0, 200, 200))
    path.write_bytes(damage(path.read_bytes()))
    return path


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_image_fails_by_name_and_leaves_nothing(tmp_path, encoding, damage):
    bad = spoil(make_photos(tmp_path / "in", 6), "bee/bad.jpg", DAMAGE[damage])
    with pytest.raises(fmtbench.SourceError, match="--on-error skip") as caught:
        fmtbench.convert(tmp_path / "in", tmp_path / "a" / "b", encoding=encoding, size=8, shards=3)
    assert str(bad) in str(caught.value)
    assert os.listdir(tmp_path) == ["in"]


def test_skipping_leaves_the_same_samples_in_every_format(cli, tmp_path):
    root = make_photos(tmp_path / "in", 6)
    good = list(fmtbench.open(root).keys)
    for number, damage in enumerate(DAMAGE.values()):
        spoil(root, f"=cmd/{number}.jpg", damage)
    result = cli("convert", root, tmp_path / "out", "--on-error", "skip", "--shards", 9)
    assert "Skipped 3 unreadable samples" in result.out
    assert len(fingerprints(tmp_path / "out")) == 1
    assert sorted(fmtbench.open(tmp_path / "out/zarr").keys) == good
    lines = (tmp_path / "out/hdf5" / SKIPPED).read_text().splitlines()
    assert [line.split("\t")[0] for line in lines[1:]] == [f"'=cmd/{n}.jpg" for n in range(3)]
    assert cli("verify", tmp_path / "out", "--source", root).status == 0


def test_each_image_is_decoded_once_for_all_formats(photos, tmp_path, monkeypatch):
    from fmtbench.images import codec

    real, log = codec.decode, tmp_path / "log"

    def counting(*arguments):
        with open(log, "ab") as file:
            file.write(b".")
        return real(*arguments)

    monkeypatch.setattr(codec, "decode", counting)
    fmtbench.convert(photos, tmp_path / "out", size=8, shards=2)
    assert log.stat().st_size == 61


def test_the_lmdb_map_grows(tmp_path):
    volumes = [np.full(3_000_000, number, np.uint8) for number in range(16)]
    fmtbench.convert(volumes, tmp_path, formats="lmdb", keep_order=True)
    assert [int(sample["image"][-1]) for sample in fmtbench.open(tmp_path / "lmdb")] == [*range(16)]


@pytest.fixture(scope="module")
def unbroken(many, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    fmtbench.convert(many / "photos", out, size=32, shards=40)
    return fingerprints(out)


def receipts(out):
    return {path.name: path.stat().st_mtime_ns for path in out.glob(f"{STAGING}/*/shard-*.npz")}


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_conversion_resumes(cli, many, photos, unbroken, tmp_path, ending):
    source, out = many / "photos", tmp_path / "out"
    fmtbench.convert(photos, out, formats="hdf5")
    earlier, originals = snapshot(out / "hdf5"), snapshot(source)
    arguments = ("convert", source, out, "--size", 32, "--shards", 40, "--overwrite")
    with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(receipts(out)) >= 5)
        workers = psutil.Process(process.pid).children()
        process.send_signal(ending)
        err = process.communicate(timeout=30)[1]
    wait_until(lambda: all(map(is_gone, workers)))
    assert "Traceback" not in err
    assert ending == signal.SIGKILL or "--resume" in err
    assert sorted(os.listdir(out)) == [STAGING, "hdf5"]
    assert (snapshot(out / "hdf5"), snapshot(source)) == (earlier, originals)
    assert not list(out.glob(f"{STAGING}/**/{MANIFEST}"))
    finished = {name[:-4] for name in receipts(out)}
    written = {s: next(out.glob(f"{STAGING}/*/hdf5/{s}.h5")).stat().st_mtime_ns for s in finished}

    assert "unfinished conversion" in cli(*arguments[:-1]).err
    assert "the setting resize" in cli(*arguments, "--resume", "--size", 16).err
    assert cli(*arguments, "--resume").status == 0

    assert fingerprints(out) == unbroken
    assert {s: (out / "hdf5" / f"{s}.h5").stat().st_mtime_ns for s in finished} == written
    assert cli(*arguments[:-1], "--resume").status == 0


KILLER = """
import os, sys, fmtbench
from fmtbench.core import libc
source, out, settings = sys.argv[1], sys.argv[2], dict(formats="lmdb,zarr", size=8, overwrite=True)
fmtbench.convert(source, out + "/reference", **settings)
for moment in range(1, 1000):
    target = f"{out}/{moment}"
    fmtbench.convert(source, target, formats="lmdb", size=4)
    if (pid := os.fork()) == 0:
        me, count, exchange = os.getpid(), [0], libc.exchange
        def step(event="os.rename", arguments=()):
            if os.getpid() == me and event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
                count[0] += 1
                if count[0] == moment:
                    os.kill(me, 9)
        sys.addaudithook(step)
        libc.exchange = lambda *paths: (step(), exchange(*paths), step())[1]
        fmtbench.convert(source, target, **settings)
        os._exit(0)
    if os.waitpid(pid, 0)[1] == 0:
        break
"""


def test_a_kill_at_every_step_that_changes_a_folder(photos, tmp_path):
    subprocess.run([sys.executable, "-c", KILLER, photos, tmp_path], check=True)
    expected = Manifest.read(tmp_path / "reference" / "lmdb").fingerprint
    outs, sizes = list(tmp_path.glob("[0-9]*")), set()
    assert len(outs) > 15
    for out in outs:
        assert damage_in(out / "lmdb") == []
        assert not (out / "zarr").exists() or damage_in(out / "zarr") == []
        sizes.add(fmtbench.open(out / "lmdb").fields["image"].shape[0])
        fmtbench.convert(photos, out, formats="lmdb,zarr", size=8, overwrite=True, resume=True)
        assert sorted(os.listdir(out)) == ["lmdb", "zarr"]
        for name in ("lmdb", "zarr"):
            assert (damage_in(out / name), Manifest.read(out / name).fingerprint) == ([], expected)
    assert sizes == {4, 8}


def test_resume_refuses_a_changed_source(tmp_path):
    root, out = make_photos(tmp_path / "in", 200), tmp_path / "out"

    def interrupt(done, total):
        if done > 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fmtbench.convert(root, out, shards=20, progress=interrupt)
    save(root / "ant" / "0000.png", picture(999))
    with pytest.raises(fmtbench.DatasetError, match="the source has changed"):
        fmtbench.convert(root, out, shards=20, resume=True)
    assert receipts(out)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "small", disk]).returncode:
        pytest.skip("mounting a small filesystem needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_free_space_is_checked_first(many, small_disk):
    with pytest.raises(fmtbench.StorageError, match=r"has 33\.\d MB of free space.*needs about"):
        fmtbench.convert(many / "photos", small_disk / "out", size=128)
    assert not os.listdir(small_disk)


@pytest.mark.parametrize("name", FORMATS)
def test_a_disk_that_fills(many, unbroken, small_disk, name):
    out, ballast = small_disk / "out", small_disk / "ballast"
    settings = {"formats": name, "size": 32, "shards": 40}

    def fill(done, total):
        if not ballast.exists():
            ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - 1_500_000))

    with pytest.raises(fmtbench.StorageError, match=r"No space left.*--resume"):
        fmtbench.convert(many / "photos", out, progress=fill, **settings)
    assert os.listdir(out) == [STAGING]
    assert receipts(out)
    ballast.unlink()
    fmtbench.convert(many / "photos", out, resume=True, **settings)
    assert (damage_in(out / name), {Manifest.read(out / name).fingerprint}) == ([], unbroken)


def test_overwrite_replaces_only_what_fmtbench_made(photos, tmp_path):
    fmtbench.convert(photos, tmp_path, formats="hdf5,zarr", size=8)
    (tmp_path / "notes.txt").write_text("mine")
    fmtbench.convert(photos, tmp_path, formats="hdf5", size=4, overwrite=True)
    assert [fmtbench.open(tmp_path / n)[0]["image"].shape[1] for n in ("hdf5", "zarr")] == [4, 8]
    (tmp_path / "hdf5" / "model.pt").write_text("mine")
    (tmp_path / "lmdb").mkdir()
    (tmp_path / "lmdb" / "shard-00000.lmdb").write_text("mine")
    (tmp_path / "zarr" / "shard-00007.zarr").write_text("mine")
    before = snapshot(tmp_path)
    for name in ("hdf5", "lmdb", "zarr"):
        with pytest.raises(fmtbench.DatasetError, match="did not make"):
            fmtbench.convert(photos, tmp_path, formats=name, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", FORMATS)
def test_verify_finds_a_flipped_byte_in_any_file(converted, tmp_path, name):
    folder, rng = (
        shutil.copytree(converted("raw") / name, tmp_path / name),
        np.random.default_rng(0),
    )
    for relative, data in snapshot(folder).items():
        places = rng.integers(len(data), size=200 if relative == MANIFEST else 2)
        for place in (0, len(data) - 1, *places):
            flipped = bytearray(data)
            flipped[place] ^= 1 << rng.integers(8)
            (folder / relative).write_bytes(flipped)
            assert str(folder / relative) in damage_in(folder)[0]
        (folder / relative).write_bytes(data)
    assert damage_in(folder) == []


def test_verify_names_every_bad_shard(cli, converted, tmp_path):
    out = shutil.copytree(converted("png"), tmp_path / "out")
    (out / "hdf5/shard-00000.h5").unlink()
    os.truncate(out / "hdf5/shard-00002.h5", 100)
    result = cli("verify", out)
    assert result.status == 1
    assert "shard-00000.h5 is missing" in result.out
    assert "shard-00002.h5 is truncated" in result.out
    assert result.out.count(": ok") == len(EVERY_FORMAT) - 1


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_verify_compares_with_the_source(cli, tmp_path, encoding):
    root = make_photos(tmp_path / "in", 9)
    fmtbench.convert(root, tmp_path / "out", formats="pickle", encoding=encoding, size=8)
    assert cli("verify", tmp_path / "out", "--source", root).status == 0
    save(root / "ant/0000.png", picture(99))
    (root / "bee/0001.jpg").rename(root / "bee/new.jpg")
    result = cli("verify", tmp_path / "out", "--source", root)
    assert result.status == 1
    assert [line.strip() for line in result.out.splitlines()[1:]] == [
        "ant/0000.png differs from the source",
        "bee/0001.jpg is no longer in the source",
        "bee/new.jpg is only in the source",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=99), "Upgrade fmtbench"),
        (lambda m: m.update(version="1"), "damaged"),
        (lambda m: m.pop("fields"), "lacks 'fields'"),
        (lambda m: m.update(count=10**12), "do not add up"),
        (lambda m: m.update(format="os"), "unknown format"),
        (lambda m: m["files"][0].update(name="../lmdb/fmtbench.json"), "not inside"),
        (lambda m: m["files"][0].update(name=5), "damaged"),
        (lambda m: m["parts"][0].update(name="/tmp/x.h5"), "not inside"),
        (lambda m: m["fields"][0].update(name="../x"), "cannot name a field"),
        (lambda m: m["fields"][0].update(dtype="object"), "must hold numbers"),
        (lambda m: m["fields"][0].update(shape=[240, 32, 3]), "does not agree"),
    ],
)
def test_a_damaged_manifest(converted, tmp_path, change, message):
    path = shutil.copytree(converted("raw") / "hdf5", tmp_path / "hdf5") / MANIFEST
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(fmtbench.DatasetError, match=message):
        fmtbench.open(path.parent)


def test_a_pickle_that_names_a_class_is_refused(converted, tmp_path):
    folder = shutil.copytree(converted("raw") / "pickle", tmp_path / "pickle")
    batch = folder / "shard-00000-00000.pkl"
    batch.write_bytes(pickle.dumps(datetime.date.min).ljust(batch.stat().st_size))
    with pytest.raises(fmtbench.DatasetError, match=rf"{batch.name}: it names datetime\.date"):
        list(fmtbench.open(folder, "library"))


def test_inspect(cli, converted, tmp_path):
    facts = json.loads(cli("inspect", converted("raw") / "lmdb", "--json").out)
    assert (facts["count"], facts["class_counts"]) == (61, [21, 20, 20])
    assert facts["fields"]["image"]["shape"] == [24, 32, 3]
    assert facts["payload_bytes"] == 61 * (24 * 32 * 3 + 8)
    assert facts["overhead"] > 0.7
    sheet = tmp_path / "sheet.png"
    for _ in range(2):
        result = cli("inspect", converted("raw"), "--sheet", sheet)
        assert (result.status, result.out.count("24x32x3")) == (0, len(EVERY_FORMAT))
    assert sheet.stat().st_size > 10_000
    save(sheet, picture(0))
    assert "did not write it" in cli("inspect", converted("raw"), "--sheet", sheet).err
