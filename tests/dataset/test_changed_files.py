"""Files that are not the ones that a dataset was opened with, or written with."""

import os
import shutil
from contextlib import nullcontext

import h5py
import numpy as np
import pytest
import torch
from helpers import readers_of

import fmtbench
from fmtbench.formats import EVERY_FORMAT, FORMATS
from fmtbench.storage.disk import Disk


def swap(first, second):
    first.rename(aside := first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def read(dataset):
    return torch.stack([sample["image"] for sample in dataset])


@pytest.fixture
def copy_of(converted, tmp_path):
    """Its shards 1 and 2 have as many samples, of one size."""
    return lambda name: shutil.copytree(converted("raw") / name, tmp_path / name)


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_swapped_shards_are_named(copy_of, name):
    folder = copy_of(name)
    for path in [*folder.glob("shard-00001*")]:
        swap(path, path.with_name(path.name.replace("shard-00001", "shard-00002")))
    for reader in readers_of(name):
        with pytest.raises(fmtbench.DatasetError, match=r"shard-0000[12]\S* is damaged"):
            read(fmtbench.open(folder, reader))


@pytest.mark.parametrize("reader", ["direct", "library"])
def test_swapped_files_within_a_zarr_shard(photos, tmp_path, monkeypatch, reader):
    monkeypatch.setattr("fmtbench.formats.zarr.write.CHUNK_BYTES", 1000)
    monkeypatch.setattr("fmtbench.formats.zarr.write.FILE_BYTES", 3000)
    fmtbench.convert(photos, tmp_path, formats="zarr", size=8, shards=1, workers=1)
    chunks = tmp_path / "zarr/shard-00000.zarr/image/c"
    swap(chunks / "1", chunks / "2")
    with pytest.raises(fmtbench.DatasetError, match=r"shard-00000\.zarr is damaged"):
        read(fmtbench.open(tmp_path / "zarr", reader))


def test_a_file_that_is_opened_again_is_checked_again(copy_of, monkeypatch):
    monkeypatch.setattr("fmtbench.storage.handles._share_of_descriptors", lambda part: 1)
    monkeypatch.setattr("fmtbench.storage.disk.brief_files", nullcontext)
    monkeypatch.setattr(Disk, "warm", False)
    dataset = fmtbench.open(folder := copy_of("hdf5"))
    indices = dataset.traits.order[[0, 30, 60]]
    expected = [dataset[index]["image"] for index in indices]
    for path in folder.iterdir():
        os.utime(path, (1, 1))  # As people do to keep files from a purge.
    torch.testing.assert_close([dataset[index]["image"] for index in indices], expected)
    swap(folder / "shard-00001.h5", folder / "shard-00002.h5")
    with pytest.raises(fmtbench.DatasetError, match=r"shard-00001\.h5 is damaged"):
        dataset[indices[1]]


def test_appended_shards_are_checked_too(photos, tmp_path):
    folder = fmtbench.open(photos)
    fmtbench.convert(
        fmtbench.subset(folder, range(41)), tmp_path, formats="hdf5", size=8, workers=1
    )
    fmtbench.convert(photos, tmp_path, append=True, shards=2, workers=1)
    assert len(read(fmtbench.open(tmp_path / "hdf5"))) == 61
    swap(tmp_path / "hdf5/shard-00001.h5", tmp_path / "hdf5/shard-00002.h5")
    with pytest.raises(fmtbench.DatasetError, match="swapped"):
        read(fmtbench.open(tmp_path / "hdf5"))


def test_overwriting_never_mixes_the_old_with_the_new(photos, tmp_path):
    fmtbench.convert(photos, tmp_path, size=8, workers=1)
    datasets = [fmtbench.open(tmp_path / name, r) for name in FORMATS for r in readers_of(name)]
    before = [*map(read, datasets)]
    fmtbench.convert(photos, tmp_path, size=8, seed=1, overwrite=True, workers=1)
    for dataset, pixels in zip(datasets, before, strict=True):
        replaced = f"{dataset.path} was replaced while it was open"
        for late in ("keys", "labels"):
            with pytest.raises(fmtbench.DatasetError, match=replaced):
                getattr(dataset, late)
        if dataset.reader == "direct":  # It holds the earlier files, and their labels.
            assert torch.equal(read(dataset), pixels)
            dataset.close()
        with pytest.raises(fmtbench.DatasetError, match=replaced):
            read(dataset)


@pytest.mark.parametrize("reader", ["direct", "library"])
def test_another_tools_file_that_is_written_again(tmp_path, reader):
    def write(value):
        with h5py.File(tmp_path / "theirs.h5", "w") as file:
            file["images"] = np.full((4, 8, 8, 3), value, np.uint8)
            file["labels"] = [value, 0] * 2
        os.utime(tmp_path / "theirs.h5", (value, value))

    write(1)
    dataset = fmtbench.open(tmp_path / "theirs.h5", reader)
    write(2)
    with pytest.raises(fmtbench.DatasetError, match=r"theirs\.h5 was changed while it was open"):
        dataset[0]


@pytest.mark.parametrize("array", ["image", "label"])
@pytest.mark.parametrize(
    "lose", [os.remove, lambda path: os.truncate(path, 0)], ids=["gone", "empty"]
)
def test_a_lost_zarr_chunk_is_not_read_as_zeros(copy_of, array, lose):
    dataset = fmtbench.open(folder := copy_of("zarr"), "library")
    first, second = dataset.traits.order[:2]
    if array == "image":
        dataset[first]
    lose(next(p for p in (folder / "shard-00000.zarr" / array / "c").rglob("*") if p.is_file()))
    with pytest.raises(fmtbench.DatasetError, match=f"{array}/c/0.* is missing or empty"):
        dataset[second]
    with pytest.raises(fmtbench.Error, match=f"{array}/c/0"):
        fmtbench.open(folder, "library")
