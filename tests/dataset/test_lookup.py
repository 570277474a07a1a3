"""Samples by key, columns by name, splits by group, and sizes with no decoding."""

import pickle
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
import torch
import torchvision
from helpers import picture, save
from PIL import Image

import fmtbench
from fmtbench.core.index import IndexFile
from fmtbench.images import codec

COUNT = 24


def write_list(root, numbers):
    lines = ["path,label,fold,Age,patient"]
    for n in numbers:
        exif = Image.Exif()
        exif[0x112] = 6 if n % 4 == 1 else 1
        name = f"é/{n}.{'jpg' if n % 3 else 'png'}"
        save(root / name, picture(n, 8 + n % 5, 16 - n % 3), exif=exif)
        lines.append(f"{name},{n % 2},{n % 5},{20.5 + n},p{n // 3}")
    (root / "list.csv").write_text("\n".join(lines))
    return root / "list.csv"


@pytest.fixture(scope="module")
def doors(tmp_path_factory):
    """The same samples, reached in every way."""
    root = tmp_path_factory.mktemp("listed")
    source, options = (
        fmtbench.open(write_list(root, range(COUNT))),
        {"formats": "hdf5", "workers": 1},
    )
    fmtbench.convert(root / "list.csv", root / "whole", **options)
    fmtbench.convert(fmtbench.subset(source, range(10)), root / "grown", encoding="raw", **options)
    fmtbench.convert(root / "list.csv", root / "grown", append=True, **options)
    whole, grown = (fmtbench.open(root / name / "hdf5") for name in ("whole", "grown"))
    halves = [fmtbench.subset(whole, range(7)), fmtbench.subset(source, range(7, COUNT))]
    return [source, whole, grown, fmtbench.concat(halves), fmtbench.ImageFolder(whole)]


def test_samples_are_found_by_their_keys(doors):
    for dataset in doors:
        keys = [normalize("NFD", "é/7.jpg"), Path("é/0.png"), ".\\é\\2.jpg"]
        assert dataset.index_of(keys).tolist() == [7, 0, 2] and dataset.index_of("é/1.jpg") == 1
        assert fmtbench.subset(dataset, keys).keys == [dataset.keys[n] for n in (7, 0, 2)]
        assert fmtbench.subset(dataset, [5, 4]).index_of(["é/4.jpg"]).tolist() == [1]
        with pytest.raises(KeyError, match=r"No sample has the key '7\.jpg'\. Keys are like 'é/0"):
            dataset.index_of(["7.jpg"])


def test_a_key_of_several_samples_gives_them_all_to_a_subset(doors):
    twice = fmtbench.concat([doors[0], doors[1]])
    assert fmtbench.subset(twice, ["é/2.jpg"]).indices.tolist() == [2, COUNT + 2]
    with pytest.raises(fmtbench.UsageError, match="2 samples have the key"):
        twice.index_of(["é/2.jpg"])


def test_columns_have_their_names_in_a_source_and_its_conversions(doors):
    for dataset in doors:
        columns = pickle.loads(pickle.dumps(dataset)).columns
        assert columns["fold"].tolist() == [n % 5 for n in range(COUNT)]
        assert columns["Age"].tolist() == [20.5 + n for n in range(COUNT)]
        assert fmtbench.subset(dataset, columns["patient"] == "p1").keys == doors[0].keys[3:6]
        with pytest.raises(fmtbench.UsageError, match=r"no column 'sex'.*fold"):
            columns["sex"]


def test_a_group_stays_together_through_every_door(doors):
    found = [fmtbench.split(each, [0.6, 0.4], groups="patient") for each in doors]
    first, second = ({*part.columns["patient"]} for part in found[0])
    assert first and second and not first & second
    assert all(parts[1].keys == found[0][1].keys for parts in found)
    patients = [f"p{n // 3}" for n in range(COUNT)]
    assert fmtbench.split(doors[1], [0.6, 0.4], groups=patients)[1].keys == found[0][1].keys
    # With fewer samples, as before an append, no group is anywhere else.
    fewer = fmtbench.split(
        fmtbench.subset(doors[0], range(1, COUNT, 2)), [0.6, 0.4], groups="patient"
    )
    assert {*fewer[1].columns["patient"]} == second


@pytest.mark.parametrize("options", [{}, {"stratify": True}, {"sizes": [30, 18]}])
def test_groups_that_share_an_image_stay_together(doors, options):
    twice, numbers = fmtbench.concat(doors[:2]), np.arange(COUNT)
    groups = np.concatenate([numbers // 2, 100 + (numbers + 1) // 2 + numbers // 4 * 10])
    parts = fmtbench.split(twice, **{"sizes": [0.5, 0.5]} | options, groups=groups)
    assert all(map(len, parts)) and not {*parts[0].keys} & {*parts[1].keys}
    assert not {*groups[parts[0].indices]} & {*groups[parts[1].indices]}


def test_groups_go_by_value_and_must_all_be_given():
    spellings = (np.arange(40), np.arange(40.0), [f"{n:03d}" for n in range(40)], torch.arange(40))
    parts = [fmtbench.split(range(40), [0.5, 0.5], groups=each)[0].keys for each in spellings]
    assert parts == parts[:1] * 4
    for groups, message in (([1, np.nan], "'1' has no group"), ([1], "one value for each")):
        with pytest.raises(fmtbench.UsageError, match=message):
            fmtbench.split(range(2), [0.5, 0.5], groups=groups)


def test_sizes_are_those_delivered_and_nothing_is_decoded(doors, monkeypatch):
    path = doors[0].path / "list.csv"
    datasets = [*doors[:4], *(fmtbench.open(path, size=6, fit=fit) for fit in ("shorter", "pad"))]
    expected = [[[*sample["image"].shape[1:]] for sample in dataset] for dataset in datasets]
    monkeypatch.setattr(codec, "decode", None)
    with monkeypatch.context() as patch:
        patch.setattr(type(doors[1]), "read", None)
        assert [dataset.sizes.tolist() for dataset in datasets] == expected
    # As in a dataset that an earlier release wrote.
    monkeypatch.setattr(IndexFile, "sizes", lambda self, own: np.zeros((own.count, 2), int))
    assert [fmtbench.open(each.path).sizes.tolist() for each in doors[1:3]] == expected[1:3]


def test_sizes_of_other_datasets(doors, tmp_path):
    for n in range(3):
        (tmp_path / "a" / f"{n}.jpg").parent.mkdir(exist_ok=True)
        (tmp_path / "a" / f"{n}.jpg").write_bytes((doors[0].path / doors[0].keys[n]).read_bytes())
    theirs = torchvision.datasets.ImageFolder(tmp_path)
    expected = [[image.height, image.width] for image, _ in theirs]
    assert fmtbench.subset(theirs, range(3)).sizes.tolist() == expected
    assert fmtbench.subset([*theirs], range(3)).sizes.tolist() == expected
    (tmp_path / "a/1.jpg").write_text("broken")
    with pytest.raises(fmtbench.SourceError, match=r"Cannot decode .*1\.jpg"):
        fmtbench.open(tmp_path / "a").sizes  # noqa: B018


def test_groups_that_become_one_favour_no_part():
    twice = fmtbench.concat([range(600)] * 4)
    first, _ = fmtbench.split(twice, [0.5, 0.5], groups=np.arange(2400))
    assert len(first) == pytest.approx(1200, abs=150)
