"""A sample is the same sample in a source and its conversions, and a split goes by that."""

import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
import torch
from helpers import flat, indices_of, make_photos, picture, readers_of, save
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import fmtbench
from fmtbench.formats import EVERY_FORMAT, FORMATS
from fmtbench.storage.base import Ranged
from fmtbench.storage.disk import Disk


def pictures_in(dataset):
    return {sample["image"].numpy().tobytes() for sample in dataset}


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_sample_i_is_the_same_in_a_folder_and_its_conversions(photos, converted, name):
    folder = fmtbench.open(photos)
    for reader in readers_of(name):
        dataset = fmtbench.open(converted("raw") / name, reader)
        assert dataset.traits.order is not None, "the files should hold the samples shuffled"
        assert (dataset.keys, dataset.labels.tolist()) == (folder.keys, folder.labels.tolist())
        torch.testing.assert_close([*dataset], [*folder])
        for options in ({"workers": 0}, {"workers": 2}, {"preload": True}):
            batches = [*fmtbench.Loader(dataset, 7, shuffle=False, **options)]
            assert flat(indices_of(batches)) == [*range(len(folder))]
            images = torch.cat([batch["image"] for batch in batches])
            assert torch.equal(images, torch.stack([sample["image"] for sample in folder]))


def test_torchs_random_split_and_a_tables_mask_pick_the_same_samples(photos, converted):
    both = [fmtbench.ImageFolder(path) for path in (photos, converted("original") / "hdf5")]
    parts = [data.random_split(d, [41, 20], torch.Generator().manual_seed(0))[1] for d in both]
    assert [image.tobytes() for image, _ in parts[0]] == [image.tobytes() for image, _ in parts[1]]
    fold = np.arange(61) % 5
    assert fmtbench.subset(both[1], fold == 0).keys == both[0].keys[::5]


def test_the_seed_of_the_stored_order_does_not_show(photos, converted, tmp_path):
    fmtbench.convert(photos, tmp_path, formats="hdf5", encoding="raw", seed=5)
    one, other = fmtbench.open(tmp_path / "hdf5"), fmtbench.open(converted("raw") / "hdf5")
    assert one.traits.order.tolist() != other.traits.order.tolist()
    assert (one.fingerprint, one.keys) == (other.fingerprint, other.keys)


def test_only_a_training_split_is_stored_shuffled(tmp_path):
    for split in ("train", "val"):
        make_photos(tmp_path / "in" / split, 12)
    fmtbench.convert(tmp_path / "in", tmp_path, formats="hdf5")
    assert fmtbench.open(tmp_path / "train/hdf5").traits.order is not None
    assert fmtbench.open(tmp_path / "val/hdf5").traits.order is None


@pytest.mark.parametrize("make", [fmtbench.Loader, fmtbench.DataLoader])
def test_reading_in_order_takes_few_requests_of_network_storage(many, monkeypatch, make):
    monkeypatch.setattr(Disk, "local", False)
    monkeypatch.setattr(Disk, "warm", False)
    monkeypatch.setattr(Ranged, "merge_gap", 0)
    dataset, spans = fmtbench.open(many / "hdf5"), []
    files = type(dataset._reader._files)
    joined = files._joined
    monkeypatch.setattr(files, "_joined", lambda self, own: spans.extend(own) or joined(self, own))
    if make is fmtbench.Loader:
        labels = [batch["label"] for batch in make(dataset, 50, shuffle=False, workers=0)]
    else:
        labels = [labels for _, labels in make(fmtbench.ImageFolder(dataset, np.array), 50)]
    assert torch.cat(labels).tolist() == dataset.labels.tolist()
    assert 0 < len(spans) <= 30


@pytest.mark.parametrize("name", ["pickle", "webdataset"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_does_not_fit_in_memory_comes_in_order(many, monkeypatch, name, workers):
    monkeypatch.setattr("fmtbench.loading.order.planner.spare_memory", lambda: 4 * 300 * 200)
    loader = fmtbench.Loader(
        fmtbench.open(many / name, "library"), 32, shuffle=False, workers=workers
    )
    assert loader._epochs.plan.schedule.windows > 3
    expected = torch.stack([sample["image"] for sample in fmtbench.open(many / name)])
    assert torch.equal(torch.cat([batch["image"] for batch in loader]), expected)
    assert [*loader.sampler] == [*range(1000)]


def write_captions(root, counts):
    images = [{"id": n, "file_name": f"{n}.png"} for n in range(len(counts))]
    for image in images:
        save(root / image["file_name"], picture(image["id"], 8, 8))
    each = [(n, f"caption {k} of {n}") for n, count in enumerate(counts) for k in range(count)]
    notes = [{"id": at, "image_id": n, "caption": text} for at, (n, text) in enumerate(each)]
    (root / "captions.json").write_text(json.dumps({"images": images, "annotations": notes}))
    return fmtbench.open(root / "captions.json")


@pytest.mark.parametrize("sizes", [[0.777, 0.223], [0.5, 0.3, 0.2], [233, 67]])
def test_all_captions_of_an_image_are_in_one_part(tmp_path, sizes):
    parts = fmtbench.split(write_captions(tmp_path, [5] * 60), sizes)
    assert sum(len({*part.keys}) for part in parts) == 60
    assert [*map(len, parts)] == pytest.approx(np.divide(sizes, sum(sizes)) * 300, abs=45)


def test_the_number_of_captions_moves_no_image(tmp_path):
    counts = ([1] * 40, [1 + n % 7 for n in range(40)])
    few, many = (fmtbench.split(write_captions(tmp_path, each), [0.7, 0.3]) for each in counts)
    assert {*few[1].keys} == {*many[1].keys} != set()


@pytest.fixture(scope="module")
def years(tmp_path_factory):
    """Three sources. Some names recur among them, with other pixels."""
    root = tmp_path_factory.mktemp("years")
    for year in range(3):
        for number in range(12):
            name = f"{'ab'[number % 2]}/{number + 6 * year}.png"
            save(root / str(year) / name, picture(100 * year + number, 8, 8))
    return [root / str(year) for year in range(3)]


@given(
    steps=st.lists(st.lists(st.integers(0, 2), min_size=1, unique=True), min_size=1, max_size=3),
    share=st.floats(0.2, 0.8),
    seed=st.integers(0, 9),
    name=st.sampled_from(FORMATS),
)
@settings(max_examples=20)
@pytest.mark.filterwarnings("ignore:A part of")
def test_parts_are_disjoint_under_any_order_of_convert_and_append(years, steps, share, seed, name):
    def parts(dataset):
        return [*map(pictures_in, fmtbench.split(dataset, [share, 1 - share], seed))]

    alone = [parts(fmtbench.open(year)) for year in years]
    with tempfile.TemporaryDirectory() as out:
        for done, step in enumerate(steps, 1):
            sources = [years[year] for year in step]
            fmtbench.convert(sources, out, formats=name, append=True, workers=0)
            dataset, given = fmtbench.open(Path(out, name)), {*flat(steps[:done])}
            assert len(dataset) == 12 * len(given)
            assert parts(dataset) == [{*flat(alone[y][n] for y in given)} for n in (0, 1)]


@pytest.mark.parametrize("options", [{}, {"stratify": True}])
def test_an_image_keeps_its_part_when_its_folder_grows(tmp_path, options):
    folder, sizes = make_photos(tmp_path / "in", 60, 8, 8), [0.8, 0.2]
    before = fmtbench.split(fmtbench.open(folder), sizes, **options)
    fmtbench.convert(folder, tmp_path, formats="hdf5")
    fmtbench.convert(make_photos(folder, 100, 8, 8), tmp_path, append=True)
    after = fmtbench.split(fmtbench.open(tmp_path / "hdf5"), sizes, **options)
    assert all({*old.keys} < {*new.keys} for old, new in zip(before, after, strict=True))
    if not options:
        assert {*after[1].keys} == {*fmtbench.split(fmtbench.open(folder), sizes)[1].keys}
    else:
        assert sorted(Counter(after[1].labels.tolist()).values()) == pytest.approx([7] * 3, abs=1)


def test_a_split_is_the_same_through_every_door(photos, tmp_path):
    torchvision = pytest.importorskip("torchvision")
    copy = shutil.copytree(photos, tmp_path / "in")
    (copy / "ant").rename(copy / normalize("NFD", "änt"))
    theirs = torchvision.datasets.ImageFolder(copy)
    fmtbench.convert(fmtbench.ImageFolder(copy), tmp_path, formats="hdf5")
    doors = [fmtbench.ImageFolder(copy), theirs, fmtbench.open(tmp_path / "hdf5")]
    found = [{normalize("NFC", k) for k in fmtbench.split(d, [0.7, 0.3])[1].keys} for d in doors]
    (copy / normalize("NFD", "änt")).rename(copy / "änt")
    assert found == [{*fmtbench.split(fmtbench.open(copy), [0.7, 0.3])[1].keys}] * 3


def test_a_part_that_comes_out_empty_is_reported():
    with pytest.warns(UserWarning, match="is empty.*exact numbers"):
        fmtbench.split(range(3), [0.999, 0.001])
    assert [*map(len, fmtbench.split(range(3), [2, 1]))] == [2, 1]
