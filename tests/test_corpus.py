"""Real files that other people made. Set FMTBENCH_CORPUS to a folder of them to run these."""

import hashlib
import json
import os
import re
import tarfile
import warnings
from pathlib import Path

import jpegs
import numpy as np
import pytest
import torch
from helpers import readers_of
from PIL import Image
from webdataset import tenbin

import fmtbench
from fmtbench.images import jpeg

CORPUS = Path(os.environ.get("FMTBENCH_CORPUS", os.devnull))
pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason="FMTBENCH_CORPUS is not set")


@pytest.mark.parametrize("settings", [{}, {"size": 20, "fit": "pad"}, {"mode": "gray"}], ids=str)
def test_odd_images_read_alike_everywhere(tmp_path, settings):
    with pytest.raises(fmtbench.SourceError, match=r"16bit.*--mode rgb"):
        list(fmtbench.open(CORPUS / "odd"))
    settings = {"mode": "rgb"} | settings
    expected = list(fmtbench.open(CORPUS / "odd", "library", **settings))
    assert len(expected) == sum(path.is_file() for path in (CORPUS / "odd").rglob("*"))
    for encoding in ("raw", "original"):
        out = tmp_path / encoding
        fmtbench.convert(
            CORPUS / "odd",
            out,
            formats="webdataset",
            encoding=encoding,
            keep_order=True,
            **settings,
        )
        for reader in ("direct", "library"):
            found = list(fmtbench.open(out / "webdataset", reader))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_one_portrait_in_every_orientation():
    portraits = [sample["image"].float() for sample in fmtbench.open(CORPUS / "odd/exif", size=32)]
    assert len(portraits) == 9
    assert all((each - portraits[1]).abs().mean() < 2 for each in portraits)


def test_masks_splits_and_lists(tmp_path):
    membrane = fmtbench.open(CORPUS / "membrane/image", masks=CORPUS / "membrane/label", size=100)
    assert {int(value) for sample in membrane for value in sample["mask"].unique()} == {0, 255}
    blood = fmtbench.convert(
        CORPUS / "blood/images", tmp_path, formats="hdf5", size=16, columns="label:skip"
    )
    assert (blood.count, len(blood.datasets)) == (364, 3)
    assert fmtbench.open(CORPUS / "lists/comma/annotation.txt")[0]["label"] == 490


def test_a_table_of_boxes(tmp_path):
    table, settings = CORPUS / "blood/boxes.csv", {"columns": "boxes:boxes", "formats": "hdf5"}
    with pytest.raises(fmtbench.SourceError, match=r"boxes.csv, line \d+: its box.*has no size"):
        fmtbench.convert(table, tmp_path, **settings)
    result = fmtbench.convert(table, tmp_path, on_error="skip", keep_order=True, **settings)
    assert (result.count, len(result.skipped)) == (362, 2)
    first = fmtbench.open(tmp_path / "hdf5")[0]
    assert first["boxes"][0].tolist() == [260, 177, 491, 376]
    assert result.classes[first["labels"][0]] == "WBC"


def digest(values):
    return hashlib.sha256(np.ascontiguousarray(values).tobytes()).hexdigest()


def column(dataset, name):
    return np.stack([np.asarray(sample[name]) for sample in dataset])


def stored_image(dataset):
    return hashlib.sha256(dataset.read(np.array([0]))["image"][0]).hexdigest()


@pytest.fixture(params=["direct", "library"])
def foreign(request):
    """Opens a path in the corpus, and gives what its own library found there."""
    answers = json.loads((CORPUS / "expected.json").read_text())

    def opened(name, **options):
        with warnings.catch_warnings(action="ignore"):
            dataset = fmtbench.open(CORPUS / "foreign" / name, **options)
            if request.param in readers_of(dataset.format):
                dataset = fmtbench.open(CORPUS / "foreign" / name, request.param, **options)
        expected = answers.get(f"foreign/{name}", {"count": len(dataset)})
        assert len(list(dataset)) == expected["count"]
        return dataset, expected

    return opened


def test_caffes_hdf5_and_zarr(foreign):
    for name in ("sample_data.h5", "sample_data_2_gzip.h5"):
        dataset, expected = foreign(f"hdf5_caffe/{name}")
        for ours, theirs in (("image", "data"), ("label", "label"), ("label2", "label2")):
            field = expected["fields"][theirs]
            assert digest(column(dataset, ours).astype(field["dtype"])) == field["sha256"]
    both, _ = foreign("hdf5_caffe/sample_data_list.txt")
    assert np.array_equal(column(both, "image").ravel(), np.arange(4800))
    for name in ("zarr_v2_fortran.zarr", "zarr_v3_sharded.zarr"):
        dataset, expected = foreign(name)
        assert digest(column(dataset, "image")) == expected["array"]["sha256"]


def test_mindspores_records(foreign):
    dataset, expected = foreign("mindrecord_imagenet")
    first = expected["first_sample"]
    assert (stored_image(dataset), dataset.keys[0]) == (first["data"]["sha256"], first["file_name"])
    assert dataset.labels[:10].tolist() == expected["first_labels"]
    dataset, expected = foreign("mindrecord_old")
    assert dataset.labels[:10].tolist() == expected["first_labels"]
    for name in ("array_a", "array_b", "array_d"):
        value, known = dataset[0][name].numpy(), expected["first_sample"][name]
        assert (digest(value), [*value.shape]) == (known["sha256"], known["shape"])


def test_cifar_batches(foreign):
    for name in ("data_batch_0", "test_batch"):
        dataset, expected = foreign(f"pickle_cifar10_ms/{name}")
        assert digest(column(dataset, "image")) == expected["fields"]["data"]["sha256"]
        assert dataset.labels[:10].tolist() == expected["fields"]["labels"]["first"]
        assert dataset.keys[:10] == expected["fields"]["filenames"]["first"]
    dataset, _ = foreign("pickle_cifar10_datumaro/data_batch_1")
    assert (dataset.classes[0], dataset[0]["image"].unique().tolist()) == ("airplane", [1])
    dataset, expected = foreign("pickle_cifar10_datumaro/test_batch")
    assert digest(dataset[0]["image"]) == expected["fields"]["data"]["first"][0]["sha256"]
    assert (dataset[3]["image"].shape, dataset.labels.tolist()) == ((3, 2, 2), [1, 3, 2, 3])


def test_tensorflows_records(foreign):
    dataset, expected = foreign("tfrecord_ms/train-0000-of-0001.data")
    assert stored_image(dataset) == expected["first_sample"]["image"]["first"][0]["sha256"]
    assert dataset.labels.tolist() == [1, 2, 3]
    dataset, expected = foreign(
        "tfrecord_datumaro/train.tfrecord", fields="ids=image/object/class/label"
    )
    first = expected["first_sample"]
    assert stored_image(dataset) == first["image/encoded"]["first"][0]["sha256"]
    assert dataset[0]["xmax"].tolist() == first["image/object/bbox/xmax"]["first"]
    assert dataset[0]["ids"].tolist() == [3, 4, 0]


def test_webdatasets_shards(foreign):
    dataset, expected = foreign("webdataset/sample.tgz")
    assert stored_image(dataset) == expected["first_sample"]["png"]["sha256"]
    assert (dataset.keys[:10], dataset.labels[:10].tolist()) == (
        expected["first_keys"],
        expected["first_labels"],
    )
    dataset, _ = foreign("webdataset/mpdata.tar")
    assert dataset[5] == {"x": 5, "y": 25}
    dataset, _ = foreign("webdataset/tendata.tar")
    with tarfile.open(CORPUS / "foreign/webdataset/tendata.tar") as archive:
        arrays = tenbin.decode_buffer(archive.extractfile("000007.ten").read())
    assert np.array_equal([dataset[7]["xs"], dataset[7]["ys"]], arrays)


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("lmdb_tfio_text", "data (text)"),
        ("webdataset/compressed.tar", "txt (text)"),
        ("pickle_cifar10_datumaro/batches.meta", "label_names (text)"),
    ],
)
def test_what_makes_no_tensor(name, holds):
    with pytest.raises(fmtbench.SourceError, match=re.escape(holds)):
        fmtbench.open(CORPUS / "foreign" / name)


def test_fmtbenchs_own_decoder_gives_pillows_pixels():
    taken = 0
    for path in (path for path in CORPUS.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")):
        header = jpeg.size_and_colours(data := path.read_bytes())
        if header and (found := jpegs.decoded([data], header[:2])) is not None:
            assert np.array_equal(found[0], Image.open(path).convert("RGB")), path
            taken += 1
    assert taken > 100
