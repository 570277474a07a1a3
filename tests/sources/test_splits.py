"""Every way to reach a split gives the same samples."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from exports import CLASSES, FOLDERS, WRITERS, advised_path, class_folders, own, refusal, seen
from helpers import make_photos
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fmtbench
from fmtbench.dataset.opening import read_source
from fmtbench.sources.options import SourceOptions
from fmtbench.sources.splits import split_folders

pytestmark = pytest.mark.filterwarnings("ignore")
PLAIN = [("train", "val"), ("train", "valid", "test")]
OTHERS = [("train_data", "test_data"), ("seg_train", "seg_test"), ("Training", "Validation")]
SPLITS = {"train": ["cat", "ant", "bee"], "val": ["cat", "cat"]}


@st.composite
def splits_named(draw, names):
    """Later splits may lack classes, or have one that the first lacks."""
    first, *rest = draw(st.sampled_from(names))
    some = st.lists(st.sampled_from(CLASSES), max_size=2)
    return {first: ["cat", "ant", *draw(some)]} | {name: ["cat", *draw(some)] for name in rest}


def assert_same(dataset, other):
    assert (dataset.classes, [*dataset.keys]) == (other.classes, [*other.keys])
    for ours, theirs in zip(dataset, other, strict=True):
        assert ours.pop("text", None) == theirs.pop("text", None)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("layout", WRITERS)
def test_every_way_to_a_split_gives_the_same_samples(tmp_path, layout):
    @settings(max_examples=2)
    @example(SPLITS)
    @given(splits_named(PLAIN + OTHERS * (layout in FOLDERS)))
    def check(splits):
        root = Path(tempfile.mkdtemp(dir=tmp_path)) / "pets"
        ways, reading = WRITERS[layout](root, splits), read_source([root], SourceOptions())
        assert len(reading.splits) == len(splits)
        assert seen(fmtbench.open(advised_path(refusal(root)))) == own(splits, next(iter(splits)))
        wholes = {
            seen(whole)[0][0]: name for name in reading.splits for whole in [reading.dataset(name)]
        }
        for split in splits:
            name = wholes[own(splits, split)[0][0]]
            whole = reading.dataset(name)
            assert seen(whole) == own(splits, split)
            assert whole.classes == reading.dataset(reading.main).classes
            for path in {reading.paths[name], *map(str, ways[split])}:
                assert_same(fmtbench.open(path), whole)
                if "label" in whole.fields:
                    folder = fmtbench.ImageFolder(path)
                    named = [folder.classes[target] for target in folder.targets]
                    assert named == [whole.classes[label] for label in whole.labels]

    check()


@pytest.mark.parametrize("layout", ["metadata on top", "Roboflow's YOLO", "HDF5 side by side"])
def test_the_commands_read_what_open_does(cli, tmp_path, layout):
    ways = WRITERS[layout](root := tmp_path / "pets", SPLITS)
    fmtbench.convert(root, tmp_path / "out", formats="hdf5", workers=1)
    facts = json.loads(cli("inspect", root, "--json").out)
    assert sorted(each["count"] for each in facts) == [2, 3]
    for split, (path, *_) in ways.items():
        assert_same(fmtbench.open(tmp_path / "out" / split), fmtbench.open(path))
        if "HDF5" not in layout:
            assert cli("verify", tmp_path / "out" / split, "--source", path).status == 0
    if "HDF5" not in layout:
        archive = shutil.make_archive(tmp_path / "pets", "zip", tmp_path, "pets")
        assert_same(fmtbench.open(f"{archive}/val"), fmtbench.open(root / "val"))


@pytest.mark.parametrize(
    ("names", "count"),
    [
        ("train_data test_data", 2),
        ("Training PublicTest PrivateTest", 3),
        ("trainA trainB testA testB", 4),
        ("mnist_tr mnist_te", 2),
        ("bounding_box_train bounding_box_test query", 2),
        ("bullet_train test_tube", 0),
        ("train_cats train_dogs", 0),
        ("ka te tr va", 0),
    ],
)
def test_which_folders_are_splits(names, count):
    assert split_folders(names.split()) == names.split()[:count]


def test_the_training_split_decides_the_numbers(tmp_path):
    class_folders(tmp_path, {"train": ["ant", "cat"], "val": ["bee", "cat"]})
    assert fmtbench.open(tmp_path / "train").labels.tolist() == [0, 1]
    with pytest.warns(match="training lacks: 'bee'"):
        assert fmtbench.open(tmp_path / "val").labels.tolist() == [2, 1]


def test_torchvisions_own_numbers_come_with_a_warning(tmp_path):
    class_folders(tmp_path, {"train": CLASSES, "val": ["bee", "cat"]})
    with pytest.warns(match=r"otherwise than train.*ImageFolder\(fmtbench.open\(path\)\)"):
        assert fmtbench.ImageFolder(tmp_path / "val").targets == [0, 1]
    assert fmtbench.ImageFolder(fmtbench.open(tmp_path / "val")).targets == [1, 2]


def test_a_split_of_other_people_keeps_its_own_classes(tmp_path):
    people = {"train": ["n0002", "n0003"], "test": ["n0001", "n0004"]}
    class_folders(tmp_path / "in", people)
    fmtbench.convert(tmp_path / "in", tmp_path / "out", formats="hdf5", workers=1)
    for split, names in people.items():
        for path in (tmp_path / "in" / split, tmp_path / "out" / split / "hdf5"):
            assert (fmtbench.open(path).classes, fmtbench.open(path).labels.tolist()) == (
                names,
                [0, 1],
            )


@pytest.mark.parametrize("name", ["train", "my_test_photos"])
def test_a_split_is_opened_with_no_look_into_unrelated_folders(tmp_path, monkeypatch, name):
    make_photos(tmp_path / name, 6)
    (tmp_path / "projects/deep").mkdir(parents=True)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    assert len(fmtbench.open(tmp_path / name)) == 6
    assert listed and not any("projects" in path for path in listed)
