"""What every format and reader must do. A format inherits all of it by being registered."""

import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import CLASSES, flat, indices_of, picture, pillow_pixels, save, snapshot
from PIL import Image

import fmtbench
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import ENCODINGS
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import Profile
from fmtbench.formats import FORMATS, READERS

every_format = pytest.mark.parametrize("name", FORMATS)
every_reader = pytest.mark.parametrize("reader", READERS)


def assert_like_source(dataset, photos, batches, tolerance=0):
    seen = 0
    for batch in batches:
        assert batch["image"].dtype == torch.uint8
        assert batch["label"].dtype == batch["index"].dtype == torch.int64
        for image, label, index in zip(batch["image"], batch["label"], batch["index"], strict=True):
            key = dataset.keys[index]
            assert dataset.classes[label] == key.split("/")[0]
            error = (image.float() - pillow_pixels(photos / key)).abs().mean()
            assert error <= tolerance
            seen += 1
    assert seen >= len(dataset)


def in_order(dataset, **settings):
    settings = {"batch_size": 16, "shuffle": False, "workers": 0, "device": "cpu"} | settings
    return fmtbench.Loader(dataset, **settings)


def largest_file(folder):
    shards = [file for file in Manifest.read(folder).files if file.name.startswith("shard")]
    return folder / max(shards, key=lambda file: file.size).name


@every_format
@every_reader
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_delivers_the_source(photos, converted, name, reader, encoding):
    dataset = fmtbench.open(converted(encoding) / name, reader)
    assert (len(dataset), dataset.classes, list(dataset.fields)) == (
        61,
        CLASSES,
        ["image", "label"],
    )
    assert sorted(dataset.keys) == list(fmtbench.open(photos).keys)
    assert_like_source(dataset, photos, in_order(dataset), tolerance=8 * (encoding == "jpeg"))


@every_reader
def test_the_plain_folder_delivers_the_source(photos, reader):
    dataset = fmtbench.open(photos, reader)
    assert_like_source(dataset, photos, in_order(dataset, shuffle="block"))


@every_format
@every_reader
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("size", [None, 6])
def test_all_give_identical_batches(converted, name, reader, encoding, size):
    reference = in_order(fmtbench.open(converted(encoding) / FORMATS[0]), size=size)
    ours = in_order(fmtbench.open(converted(encoding) / name, reader), size=size)
    for expected, batch in zip(reference, ours, strict=True):
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)


@every_format
@every_reader
@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_reads_any_indices_in_any_order(photos, converted, name, reader, encoding):
    dataset = fmtbench.open(converted(encoding) / name, reader)
    indices = [60, 0, 7, 7, 8, -1, 21, 20, 3]
    # Often enough for the direct reader to turn from reading to mapping.
    for _ in range(10):
        for index, sample in zip(indices, dataset.__getitems__(indices), strict=True):
            assert torch.equal(sample["image"], pillow_pixels(photos / dataset.keys[index]))
    with pytest.raises(IndexError):
        dataset[61]


@every_format
@every_reader
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_block_shuffle_and_reuse_after_the_parent_has_read(
    photos, converted, name, reader, executor
):
    dataset = fmtbench.open(converted("raw") / name, reader)
    dataset[0]
    settings = {"batch_size": 4, "shuffle": "block", "reuse": fmtbench.Reuse(3, capacity=24)}
    batches = list(in_order(dataset, workers=4, executor=executor, **settings))
    assert_like_source(dataset, photos, batches)
    assert indices_of(batches) == indices_of(in_order(dataset, **settings))
    assert sorted(flat(indices_of(batches))) == sorted([*range(61)] * 3)


@every_format
@every_reader
def test_works_under_torchs_dataloader_and_pickles(converted, name, reader):
    dataset = fmtbench.open(converted("raw") / name, reader)
    expected = torch.stack([sample["image"] for sample in dataset])
    copy = pickle.loads(pickle.dumps(dataset))
    batches = torch.utils.data.DataLoader(copy, batch_size=16, num_workers=1)
    assert torch.equal(torch.cat([batch["image"] for batch in batches]), expected)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(converted, start_method, method):
    every = [fmtbench.open(converted("raw") / n, reader) for n in FORMATS for reader in READERS]
    expected = torch.stack([sample["image"] for dataset in every for sample in dataset])
    start_method(method)
    loader = in_order(torch.utils.data.ConcatDataset(every), workers=1, executor="process")
    assert torch.equal(torch.cat([batch["image"] for batch in loader]), expected)


@every_format
@every_reader
def test_a_global_shuffle_is_real_or_refused(converted, name, reader):
    dataset = fmtbench.open(converted("raw") / name, reader)
    if dataset.traits.streams is None:
        reference = in_order(fmtbench.open(converted("raw") / name), shuffle="global")
        assert indices_of(in_order(dataset, shuffle="global")) == indices_of(reference)
    else:
        with pytest.raises(fmtbench.UnsupportedError, match="shuffle='block'"):
            in_order(dataset, shuffle="global")


@pytest.mark.mount
@every_format
@every_reader
def test_reads_from_a_read_only_mount(photos, converted, name, reader):
    disk = EmulatedDisk(converted("raw"), Profile(0, None, None, "file"))
    with disk, fmtbench.open(disk.path / name, reader) as dataset:
        assert_like_source(dataset, photos, in_order(dataset, shuffle="block", workers=2))


@every_format
@every_reader
def test_reading_writes_nothing(converted, tmp_path, name, reader):
    folder = shutil.copytree(converted("raw") / name, tmp_path / "copy")
    before = snapshot(folder)
    assert len(list(fmtbench.open(folder, reader))) == 61
    assert snapshot(folder) == before


@every_format
@every_reader
def test_a_truncated_or_missing_shard_is_named(converted, tmp_path, name, reader):
    folder = shutil.copytree(converted("raw") / name, tmp_path / "copy")
    shard = largest_file(folder)
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(fmtbench.DatasetError, match="truncated") as caught:
        fmtbench.open(folder, reader)
    assert str(shard) in str(caught.value)
    shard.unlink()
    with pytest.raises(fmtbench.Error, match="No such file") as caught:
        fmtbench.open(folder, reader)
    assert str(shard) in str(caught.value)


@every_format
@pytest.mark.parametrize(("reader", "epochs"), [("direct", 0), ("direct", 5), ("library", 0)])
def test_truncation_after_opening_is_an_error(converted, tmp_path, name, reader, epochs):
    folder = shutil.copytree(converted("raw") / name, tmp_path / "copy")
    loader = in_order(fmtbench.open(folder, reader))
    for _ in range(epochs):
        list(loader)
    os.truncate(largest_file(folder), 9000)
    with pytest.raises(fmtbench.Error, match="shard-0"):
        list(loader)


@every_format
@pytest.mark.parametrize("encoding", ["raw", "original", "png"])
def test_awkward_values(tmp_path, name, encoding):
    """Sizes that differ, black and repeated images, and a value of several megabytes."""
    noise = np.random.default_rng(0).integers(0, 256, (1100, 1000, 3), dtype=np.uint8)
    images = [picture(0, 1, 1), picture(1).point(lambda _: 0), picture(2), picture(2)]
    for number, image in enumerate([*images, picture(3, 5, 40)]):
        save(tmp_path / "in" / f"a.b.{number}.png", image)
    save(tmp_path / "in" / "large.bmp", Image.fromarray(noise))
    fmtbench.convert(tmp_path / "in", tmp_path, formats=[name], encoding=encoding)
    for reader in READERS:
        dataset = fmtbench.open(tmp_path / name, reader)
        assert (len(dataset), dataset.classes, list(dataset.fields)) == (6, [], ["image"])
        for key, sample in zip(dataset.keys, dataset, strict=True):
            assert torch.equal(sample["image"], pillow_pixels(tmp_path / "in" / key))


@every_format
@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_many_chunks_and_files_in_one_shard(photos, tmp_path, monkeypatch, name, encoding):
    monkeypatch.setattr("fmtbench.conversion.shard.CHUNK_SAMPLES", 7)
    monkeypatch.setattr("fmtbench.formats.spool.SLAB_BYTES", 5000)
    monkeypatch.setattr("fmtbench.formats.zarr.CHUNK_BYTES", 5000)
    monkeypatch.setattr("fmtbench.formats.zarr.FILE_BYTES", 14000)
    fmtbench.convert(photos, tmp_path, formats=[name], encoding=encoding, shards=1)
    for reader in READERS:
        dataset = fmtbench.open(tmp_path / name, reader)
        assert_like_source(dataset, photos, in_order(dataset))


@every_format
def test_the_output_does_not_depend_on_the_workers(photos, converted, tmp_path, name):
    fmtbench.convert(photos, tmp_path, formats=[name], encoding="raw", shards=3, workers=1)
    ours, theirs = (Manifest.read(out / name) for out in (tmp_path, converted("raw")))
    assert ours.fingerprint == theirs.fingerprint
    assert [(f.name, f.size) for f in ours.files] == [(f.name, f.size) for f in theirs.files]


@every_format
@every_reader
def test_a_dataset_replaced_while_open_is_an_error(photos, tmp_path, name, reader):
    fmtbench.convert(photos, tmp_path, formats=name, size=8)
    loader = in_order(fmtbench.open(tmp_path / name, reader), workers=1, executor="process")
    os.utime(tmp_path / name / "fmtbench.json", (1, 1))
    assert len(list(loader)) == 4
    fmtbench.convert(photos, tmp_path, formats=name, size=8, seed=1, overwrite=True)
    with pytest.raises(fmtbench.DatasetError, match="replaced while it was open"):
        list(loader)
