"""`convert --append` on a disk. test_buckets.py has it in a bucket."""

import itertools
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import make_photos, picture, pillow_pixels, readers_of, save, snapshot

import fmtbench
from fmtbench.conversion.names import SKIPPED
from fmtbench.conversion.verify import damage_in
from fmtbench.core.manifest import Manifest
from fmtbench.formats import EVERY_FORMAT


@pytest.fixture
def root(tmp_path):
    return make_photos(tmp_path / "photos", 9)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def grow(root, **size):
    """One new class sorts before the others, and so would take the number 0."""
    for number, name in enumerate(["aardvark", "bee", "aardvark", "dog"]):
        save(root / name / f"new{number}.png", picture(100 + number, **size))
    return root


def append(source, out, **options):
    return fmtbench.convert(source, out, append=True, workers=1, **options)


def assert_holds(dataset, root):
    for key, sample in zip(dataset.keys, dataset, strict=True):
        assert torch.equal(sample["image"], pillow_pixels(root / key))
        assert dataset.classes[sample["label"]] == key.partition("/")[0]


@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_new_samples_follow_the_old_in_every_format(cli, root, out, encoding):
    fmtbench.convert(root, out, formats=EVERY_FORMAT, encoding=encoding, shards=2, workers=1)
    keys = list(fmtbench.open(out / "lmdb").keys)
    shards = {p: p.stat().st_mtime_ns for p in out.glob("*/shard*")}
    said = cli("convert", grow(root), out, "--append", "--workers", 1).out
    assert "Converted 4 samples" in said and "there already (9)" in said
    assert shards == {path: path.stat().st_mtime_ns for path in shards}
    for name in EVERY_FORMAT:
        for reader in readers_of(name):
            with fmtbench.open(out / name, reader) as dataset:
                assert (len(dataset), dataset.keys[:9]) == (13, keys)
                assert dataset.classes == ["ant", "bee", "cat", "aardvark", "dog"]
                assert_holds(dataset, root)
    assert len({Manifest.read(out / name).fingerprint for name in EVERY_FORMAT}) == 1
    assert '"version": 3' in (out / "hdf5/fmtbench.json").read_text()
    assert cli("verify", out, "--source", root).status == 0
    before = snapshot(out)
    assert (append(root, out).count, snapshot(out)) == (0, before)


def test_settings_are_inherited_and_others_refused(root, out, tmp_path):
    options = {"size": 8, "fit": "crop", "mode": "gray", "encoding": "jpeg", "quality": 50}
    append(root, out, formats="hdf5,pickle", pickle_protocol=2, **options)
    for wrong in ({"size": 9}, {"mode": "rgb"}, {"encoding": "raw"}, {"quality": 60}):
        with pytest.raises(fmtbench.UsageError, match="was converted with another"):
            append(root, out, **wrong)
    with pytest.raises(fmtbench.DatasetError, match=r"no dataset to append to at .*zarr"):
        append(root, out, formats="zarr")
    with pytest.raises(fmtbench.UsageError, match="folder that holds it"):
        append(root, out / "hdf5")
    with pytest.raises(fmtbench.UsageError, match="one of them"):
        append(root, out, overwrite=True)
    append(grow(tmp_path / "more"), out)
    fmtbench.convert(grow(root), tmp_path / "whole", formats="hdf5", **options)
    whole = fmtbench.open(tmp_path / "whole/hdf5")
    expected = dict(zip(whole.keys, whole, strict=True))
    assert sorted(os.listdir(out)) == ["hdf5", "pickle"]
    for dataset in (fmtbench.open(out / "hdf5"), fmtbench.open(out / "pickle", "library")):
        assert len(dataset) == 13
        for key, sample in zip(dataset.keys, dataset, strict=True):
            assert torch.equal(sample["image"], expected[key]["image"])


def test_another_size_fits_files_and_not_dense_pixels(root, out, tmp_path):
    fmtbench.convert(root, out, formats="lmdb", encoding="raw")
    fmtbench.convert(root, tmp_path / "files", formats="lmdb")
    before = snapshot(out)
    with pytest.raises(fmtbench.SourceError, match=r"image of \w+/new\d.png .* not 24x32x3"):
        append(grow(root, height=10), out)
    assert snapshot(out) == before
    append(root, tmp_path / "files")
    dataset = fmtbench.open(tmp_path / "files/lmdb")
    assert dataset.fields["image"].shape is None
    assert_holds(dataset, root)


def test_other_fields_damage_and_strays_are_refused(root, out, tmp_path):
    fmtbench.convert(root, out, formats="hdf5")
    with pytest.raises(fmtbench.SourceError, match=r"gives image .* holds image .* label"):
        append(save(tmp_path / "flat/a.png", picture(0)).parent, out)
    stray = out / "hdf5/shard-00001.h5"
    stray.write_text("mine")
    with pytest.raises(fmtbench.DatasetError, match=r"shard-00001\.h5"):
        append(grow(root), out)
    assert stray.read_text() == "mine"
    stray.unlink()
    index = out / "hdf5/fmtbench-index.npz"
    index.write_bytes(index.read_bytes().replace(b"PK\x01\x02\x2d", b"PK\x01\x02\x2e"))
    with pytest.raises(fmtbench.DatasetError, match=r"index\.npz is damaged"):
        append(root, out)


def test_splits_keep_one_numbering(tmp_path, out):
    root = tmp_path / "in"
    for split in ("train", "val"):
        make_photos(root / split, 3)
    fmtbench.convert(root, out, formats="zarr")
    for split, name in (("train", "dog"), ("val", "cow")):
        save(root / split / name / "1.png", picture(7))
        assert append(root, out).count == 1
    val = fmtbench.open(out / "val/zarr")
    assert val.classes == ["ant", "bee", "cat", "dog", "cow"]
    assert_holds(val, root / "val")
    with pytest.raises(fmtbench.DatasetError, match="give its folder"):
        append(root / "val", out)


def test_a_converted_dataset_is_appended_by_the_names_of_its_classes(root, out, tmp_path):
    fmtbench.convert(root, out, formats="lmdb")
    fmtbench.convert(grow(tmp_path / "more"), tmp_path / "other", formats="hdf5")
    assert append(tmp_path / "other/hdf5", out).count == 4
    assert_holds(fmtbench.open(out / "lmdb"), grow(root))


def test_skipped_samples_stay_listed_until_they_are_repaired(cli, root, out):
    for name in ("ant/x.png", "bee/y.png"):
        (root / name).write_text("not an image")
    fmtbench.convert(root, out, formats="lmdb", on_error="skip")
    assert "Skipped 2" in cli("convert", root, out, "--append", "--on-error", "skip").out
    save(root / "ant/x.png", picture(1))
    (root / "cat/z.png").write_text("not an image")
    assert append(root, out, on_error="skip").count == 1
    rows = (out / "lmdb" / SKIPPED).read_text().splitlines()
    assert [row.split("\t")[0] for row in rows] == ["key", "bee/y.png", "cat/z.png"]
    assert damage_in(out / "lmdb") == []


@pytest.mark.parametrize("reader", ["direct", "library"])
def test_an_open_dataset_outlives_an_append_and_not_an_overwrite(root, out, reader):
    fmtbench.convert(root, out, formats="hdf5")
    early, late = (fmtbench.open(out / "hdf5", reader) for _ in range(2))
    append(grow(root), out)
    assert (len(early.keys), len(early.labels)) == (9, 9)
    assert_holds(early, root)
    fmtbench.convert(root, out, formats="hdf5", overwrite=True)
    with pytest.raises(fmtbench.DatasetError, match="replaced while it was open"):
        late.keys  # noqa: B018


def test_a_kill_at_any_step_leaves_whole_datasets(root, out, tmp_path, monkeypatch):
    """Before each change to a folder, the output is copied as a kill would have left it."""
    formats, numbers, busy = ("lmdb", "hdf5"), itertools.count(), []
    (root / "ant/x.png").write_text("not an image")
    fmtbench.convert(root, out, formats=formats, on_error="skip")
    (root / "bee/y.png").write_text("not an image")

    def copying(real):
        def step(*arguments, **options):
            if not busy:
                busy.append(True)
                shutil.copytree(out, tmp_path / f"killed{next(numbers)}")
                busy.clear()
            return real(*arguments, **options)

        return step

    grow(root)
    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, copying(getattr(os, name)))
        append(root, out, on_error="skip")
    seen = set()
    for killed in tmp_path.glob("killed*"):
        assert [damage_in(killed / name) for name in formats] == [[], []]
        seen.add(tuple(len(fmtbench.open(killed / name).labels) for name in formats))
        append(root, killed, on_error="skip")
        assert sorted(os.listdir(killed)) == sorted(formats)
        for name in formats:
            assert sorted(os.listdir(killed / name)) == sorted(os.listdir(out / name))
            assert damage_in(killed / name) == []
            dataset = fmtbench.open(killed / name)
            assert dataset.fingerprint == Manifest.read(out / name).fingerprint
            assert np.bincount(dataset.labels).tolist() == [3, 4, 3, 2, 1]
    assert seen == {(9, 9), (9, 13)}
