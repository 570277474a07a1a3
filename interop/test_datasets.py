"""Parquet and metadata files against Hugging Face's `datasets`, in both directions."""

import json
import os

import numpy as np
import pytest
from helpers import CLASSES, make_coco, make_photos, picture, save

import fmtbench

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
import datasets


@pytest.fixture
def load(tmp_path):
    return lambda *names, **options: datasets.load_dataset(
        *map(str, names), split="train", cache_dir=tmp_path / "cache", **options
    )


def assert_same_image(theirs, ours):
    assert np.array_equal(theirs.convert("RGB"), ours.permute(1, 2, 0))


@pytest.mark.parametrize("settings", [{}, {"size": 16}, {"size": 16, "encoding": "jpeg"}], ids=str)
def test_datasets_loads_images_and_class_names(tmp_path, load, settings):
    photos = make_photos(tmp_path / "in", 250)
    fmtbench.convert(photos, tmp_path / "out", formats="parquet", shards=2, **settings)
    theirs, ours = load(tmp_path / "out/parquet"), fmtbench.open(tmp_path / "out/parquet")
    assert isinstance(theirs.features["image"], datasets.Image)
    assert theirs.features["label"].names == CLASSES
    # The files hold the samples in a random order.
    for row, sample in zip(theirs, map(ours.__getitem__, ours.traits.order), strict=True):
        assert_same_image(row["image"], sample["image"])
        assert row["label"] == sample["label"]


def test_datasets_loads_boxes(tmp_path, load):
    boxes = [[[1.5, 2, 9, 8], [0, 0, 4, 4]], []]
    path = make_coco(tmp_path / "in", boxes)
    result = fmtbench.convert(path, tmp_path / "out", formats="parquet", keep_order=True)
    theirs = load(tmp_path / "out/parquet")
    assert theirs.features["labels"].feature.names == result.classes
    assert [(row["boxes"], row["labels"]) for row in theirs] == [(boxes[0], [0, 1]), ([], [])]


@pytest.mark.filterwarnings("ignore:.*have no byte ranges")
@pytest.mark.parametrize("reader", ["direct", "library"])
def test_what_datasets_writes_is_read(tmp_path, reader):
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["zebra", "ant"]),
        "caption": datasets.Value("string"),
    }
    columns = {
        "image": [picture(number) for number in range(250)],
        "label": [number % 2 for number in range(250)],
        "caption": [f"第 {number}\n张" * number for number in range(250)],
    }
    theirs = datasets.Dataset.from_dict(columns, datasets.Features(features))
    theirs.to_parquet(tmp_path / "train-00000-of-00001.parquet")
    ours = fmtbench.open(tmp_path, reader)
    assert (ours.classes, ours.reader) == (["zebra", "ant"], reader)
    for row, sample in zip(theirs, ours, strict=True):
        assert_same_image(row["image"], sample["image"])
        assert (row["label"], row["caption"]) == (sample["label"], sample["text"])


def test_metadata_and_captions_agree(tmp_path, load):
    rows = [{"file_name": f"deep/{n}.png", "text": f' "猫", {n}\n', "rank": n} for n in range(5)]
    for row in rows:
        save(tmp_path / "in" / row["file_name"], picture(row["rank"]))
    (tmp_path / "in/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    fmtbench.convert(tmp_path / "in", tmp_path / "out", formats="parquet", keep_order=True)
    for theirs in (load("imagefolder", data_dir=tmp_path / "in"), load(tmp_path / "out/parquet")):
        for row, sample in zip(theirs, fmtbench.open(tmp_path / "in"), strict=True):
            assert_same_image(row["image"], sample["image"])
            assert (row["text"], row["rank"]) == (sample["text"], sample["rank"])


@pytest.mark.parametrize("held", ["paths", "bytes", "undecoded"])
def test_converting_a_dataset_keeps_its_files_and_class_names(tmp_path, held):
    paths = sorted(make_photos(tmp_path / "in", 12).rglob("*.*"))
    features = {"image": datasets.Image(decode=held != "undecoded")}
    features["label"] = datasets.ClassLabel(names=CLASSES)
    columns = {
        "image": [str(path) if held == "paths" else path.read_bytes() for path in paths],
        "label": [path.parent.name for path in paths],
    }
    theirs = datasets.Dataset.from_dict(columns, datasets.Features(features))
    fmtbench.convert(theirs, tmp_path, formats="hdf5", encoding="original", keep_order=True)
    ours = fmtbench.open(tmp_path / "hdf5")
    assert ours.read(np.arange(12))["image"].tolist() == [path.read_bytes() for path in paths]
    assert [ours.classes[label] for label in ours.labels] == columns["label"]


def test_a_transform_of_a_dataset_is_not_passed_over(tmp_path):
    theirs = datasets.Dataset.from_dict({"image": [picture(0), picture(1)]})
    small = theirs.with_transform(lambda rows: {"image": [i.reduce(2) for i in rows["image"]]})
    assert "raw pixels" in fmtbench.convert(small, tmp_path, formats="hdf5").notes[0]
    assert fmtbench.open(tmp_path / "hdf5")[0]["image"].shape == (3, 12, 16)


def test_the_splits_of_a_folder_are_those_that_datasets_finds(tmp_path):
    for number, split in enumerate(["train_data", "train_data", "test_data"]):
        save(tmp_path / "in" / split / f"{number}.png", picture(number))
        with open(tmp_path / "in" / split / "metadata.jsonl", "a") as file:
            print(json.dumps({"file_name": f"{number}.png", "text": f"no. {number}"}), file=file)
    theirs = datasets.load_dataset(str(tmp_path / "in"), cache_dir=tmp_path / "cache")
    result = fmtbench.convert(tmp_path / "in", tmp_path / "out", formats="hdf5")
    assert len(result.datasets) == len(theirs) == 2
    for split, rows in theirs.items():
        ours = fmtbench.open(result.datasets[f"{split}_data/hdf5"])
        assert [sample["text"] for sample in ours] == [*rows["text"]]
