"""Writers and readers that meet on a disk. test_buckets.py has the same in a bucket."""

import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import make_photos, picture, save, snapshot
from rivals import Scene

import fmtbench
from fmtbench.conversion import verify
from fmtbench.conversion.verify import damage_in
from fmtbench.core import libc
from fmtbench.core.index import IndexFile
from fmtbench.storage import disk


@pytest.fixture
def scene(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # For speed alone.
    return Scene(tmp_path / "out", tmp_path, monkeypatch)


@pytest.mark.parametrize("first", ["append", "overwrite", "convert"])
@pytest.mark.parametrize("second", ["append", "overwrite"])
def test_a_second_writer_is_refused(scene, first, second):
    scene.second_is_refused(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("append", "append"),
        ("overwrite", "append"),
        ("convert", "convert"),
    ],
)
def test_a_writer_that_stalls_at_any_step(scene, first, second):
    steps = [(os, "rename"), (os, "replace"), (os, "link"), (libc, "exchange")]
    assert False in scene.stall_at_each(steps, first, second)


def test_a_stalled_writer_leaves_the_next_ones_work_alone(scene):
    out, write = scene.fresh("append"), scene.write

    def by_one_output(who, action, out):
        write("old" if who == "second" else who, "overwrite" if who == "second" else action, out)

    scene.write, scene.keys["second"] = by_one_output, scene.keys["old"]
    steps = [(os, "mkdir"), (os, "unlink"), (os, "replace")]
    assert scene.stall_at_each(steps, "append", "overwrite", stride=5) == {True, False}
    assert scene.holds(out) == scene.keys["old"]


@pytest.mark.parametrize("action", ["append", "overwrite"])
def test_a_reader_sees_before_or_after(scene, action):
    assert len(scene.write_at_each([(disk, "check_size"), (IndexFile, "arrays")], action)) == 2


def test_a_killed_writer_is_not_waited_for_long(scene):
    scene.kill_then_write()


@pytest.mark.parametrize(("first", "second"), [("overwrite", "append"), ("append", "convert")])
def test_unfinished_work_is_no_reason_to_replace_a_dataset(scene, first, second):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scene.write("first", first, out := scene.fresh(first), progress=interrupt)
    if second == "convert":
        with pytest.raises(fmtbench.DatasetError, match=r"already exists\. Pass --append"):
            scene.write("first", second, out)
    scene.write("first", "append", out)
    assert scene.holds(out) == scene.keys["old"] | scene.keys["first"]
    assert sorted(os.listdir(out)) == ["train", "val"]


def test_a_link_to_a_dataset_leads_to_the_same_lease(scene, tmp_path):
    out, other = scene.fresh("append"), tmp_path / "other"
    (other / "train").mkdir(parents=True)
    (other / "train/hdf5").symlink_to(out / "train/hdf5")

    def intrude(*_):
        with pytest.raises(fmtbench.DatasetError, match="Another conversion"):
            scene.write("second", "append", other)

    scene.write("first", "append", out, progress=intrude)
    scene.write("second", "append", other)
    assert len(scene.holds(out)) == 6


def test_appends_at_once_with_readers(scene, tmp_path):
    out = tmp_path / "data"
    fmtbench.convert(make_photos(tmp_path / "in", 3), out, formats="hdf5,pickle", size=4)

    def append(number):
        source = save(tmp_path / f"{number}/ant/new{number}.png", picture(50 + number)).parents[1]
        while True:
            try:
                formats = [None, "hdf5"][number % 2]
                return fmtbench.convert(source, out, append=True, formats=formats, workers=1).count
            except fmtbench.DatasetError as error:
                assert "Another conversion is writing" in str(error)

    with ThreadPoolExecutor(4) as pool:
        appends = [pool.submit(append, number) for number in range(4)]
        while not all(each.done() for each in appends):
            with fmtbench.open(out / "hdf5") as dataset:
                assert len([*dataset]) == len(dataset.keys)
    assert [each.result() for each in appends] == [1] * 4
    assert [len(fmtbench.open(out / name)) for name in ("hdf5", "pickle")] == [7, 5]
    assert damage_in(out / "hdf5") == damage_in(out / "pickle") == []


@pytest.mark.parametrize("manifest", ['{"version": 99}', "cut sh", None])
def test_a_failed_overwrite_leaves_a_dataset_in_any_state(tmp_path, manifest):
    photos, out = make_photos(tmp_path / "photos", 6), tmp_path / "out"
    fmtbench.convert(photos, out, formats="hdf5")
    path = out / "hdf5/fmtbench.json"
    path.write_text(manifest) if manifest else path.unlink()
    before = snapshot(out)
    (photos / "cat/z.jpg").write_text("not an image")
    with pytest.raises(fmtbench.SourceError, match=r"z\.jpg"):
        fmtbench.convert(photos, out, formats="hdf5", overwrite=True)
    assert snapshot(out) == before


def test_a_dataset_that_a_kill_left_aside_comes_back(tmp_path, monkeypatch):
    """Storage that cannot swap two folders takes two renames."""
    photos, out, killed = make_photos(tmp_path / "in", 6), tmp_path / "out", tmp_path / "killed"
    fmtbench.convert(photos, out, formats="hdf5")
    before, rename = snapshot(out), os.rename

    def copying(old, new):
        rename(old, new)
        if str(new).endswith(".old"):
            shutil.copytree(out, killed)

    with monkeypatch.context() as patch:
        patch.setattr(libc, "exchange", lambda *_: False)
        patch.setattr(os, "rename", copying)
        fmtbench.convert(photos, out, formats="hdf5", size=4, overwrite=True)
    (photos / "cat/z.jpg").write_text("not an image")
    with pytest.raises(fmtbench.SourceError):
        fmtbench.convert(photos, killed, formats="hdf5", overwrite=True)
    assert snapshot(killed) == before


def test_a_dataset_that_is_replaced_while_it_is_checked_is_not_called_damaged(
    tmp_path, monkeypatch
):
    photos, out = make_photos(tmp_path / "photos", 6), tmp_path / "out"
    difference = verify._difference
    fmtbench.convert(photos, out, formats="hdf5", size=8)

    def overwritten_first(store, file):
        if file.name.endswith(".h5"):
            monkeypatch.setattr(verify, "_difference", difference)
            fmtbench.convert(photos, out, formats="hdf5", size=9, overwrite=True, workers=0)
        return difference(store, file)

    monkeypatch.setattr(verify, "usable_cores", lambda: 1)
    monkeypatch.setattr(verify, "_difference", overwritten_first)
    assert damage_in(out / "hdf5") == []
    assert fmtbench.open(out / "hdf5")[0]["image"].shape == (3, 9, 9)
