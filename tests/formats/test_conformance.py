"""What every format and reader must do. A format inherits all of it by being registered."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    flat,
    indices_of,
    make_coco,
    picture,
    pillow_pixels,
    readers_of,
    save,
    snapshot,
)
from PIL import Image

import fmtbench
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import ENCODINGS
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import Profile
from fmtbench.formats import EVERY_FORMAT, FORMATS, READERS

every_format = pytest.mark.parametrize("name", EVERY_FORMAT)
every_reader = pytest.mark.parametrize("reader", READERS)


@pytest.fixture(autouse=True)
def needs_its_library(request):
    given = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if given.get("reader", "direct") not in readers_of(given.get("name", FORMATS[0])):
        pytest.skip("its framework is not installed; `make interop` runs this")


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
    context = None if dataset.forkable else "spawn"
    batches = torch.utils.data.DataLoader(copy, 16, num_workers=1, multiprocessing_context=context)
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
    if (name, encoding) == ("caffe", "raw"):
        pytest.skip("it refuses raw images of several sizes")
    noise = np.random.default_rng(0).integers(0, 256, (1100, 1000, 3), dtype=np.uint8)
    images = [picture(0, 1, 1), picture(1).point(lambda _: 0), picture(2), picture(2)]
    for number, image in enumerate([*images, picture(3, 5, 40)]):
        save(tmp_path / "in" / f"a.b.{number}.png", image)
    save(tmp_path / "in" / "large.bmp", Image.fromarray(noise))
    fmtbench.convert(tmp_path / "in", tmp_path, formats=[name], encoding=encoding)
    for reader in readers_of(name):
        dataset = fmtbench.open(tmp_path / name, reader)
        assert (len(dataset), dataset.classes, list(dataset.fields)) == (6, [], ["image"])
        for key, sample in zip(dataset.keys, dataset, strict=True):
            assert torch.equal(sample["image"], pillow_pixels(tmp_path / "in" / key))


@every_format
@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_many_chunks_and_files_in_one_shard(photos, tmp_path, monkeypatch, name, encoding):
    monkeypatch.setattr("fmtbench.conversion.shard.CHUNK_SAMPLES", 7)
    monkeypatch.setattr("fmtbench.formats.arrays.SLAB_BYTES", 5000)
    monkeypatch.setattr("fmtbench.formats.mindrecord.write.PAGE_BYTES", 32768)
    monkeypatch.setattr("fmtbench.formats.parquet.write.GROUP_ROWS", 3)
    monkeypatch.setattr("fmtbench.formats.zarr.write.CHUNK_BYTES", 5000)
    monkeypatch.setattr("fmtbench.formats.zarr.write.FILE_BYTES", 14000)
    fmtbench.convert(photos, tmp_path, formats=[name], encoding=encoding, shards=1)
    for reader in readers_of(name):
        dataset = fmtbench.open(tmp_path / name, reader)
        assert_like_source(dataset, photos, in_order(dataset))


@every_format
@every_reader
@pytest.mark.filterwarnings("ignore:.*have no byte ranges")
@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_a_scan_finds_what_was_written(converted, tmp_path, name, reader, encoding):
    """With no manifest and no index, the files are as if another tool had written them."""
    if name == "lmdb":
        pytest.skip("its scanner knows a record for each sample, and this has one for each field")
    if (name, encoding) == ("mindrecord", "raw"):
        pytest.skip("its files do not hold the shape of raw pixels")
    written = converted(encoding) / name
    shutil.copytree(written, tmp_path / "bare", ignore=shutil.ignore_patterns("fmtbench*"))
    scanned = in_order(fmtbench.open(tmp_path / "bare", reader))
    dataset = fmtbench.open(written)
    as_stored = fmtbench.subset(dataset, dataset.traits.order)
    for expected, batch in zip(in_order(as_stored), scanned, strict=True):
        torch.testing.assert_close({key: batch[key] for key in expected}, expected, rtol=0, atol=0)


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


@pytest.mark.parametrize("name", [name for name in EVERY_FORMAT if name != "caffe"])
def test_every_type_of_field(tmp_path, name):
    def sample(number):
        rng = np.random.default_rng(number)
        integers = ["bool", "int8", "uint8", "uint64", "int32", "int64"]
        arrays = {
            f"{dtype}-{len(shape)}": np.asarray(rng.random(shape) * 100).astype(dtype)
            for dtype in [*integers, "float16", "float32", "float64"]
            for shape in ((), (3,), (20, 9))
        }
        pictures = {"image": np.asarray(picture(number)), "mask": np.full((24, 32), number, "u1")}
        return pictures | arrays | {"label": -(2**60) + number, "ragged": np.arange(number)}

    fmtbench.convert([*map(sample, range(5))], tmp_path, formats=name, keep_order=True)
    for reader in readers_of(name):
        for number, found in enumerate(fmtbench.open(tmp_path / name, reader)):
            found["image"] = found["image"].permute(1, 2, 0)
            for field, value in sample(number).items():
                np.testing.assert_array_equal(np.asarray(found[field]), value, strict=True)


@pytest.mark.parametrize("name", [name for name in EVERY_FORMAT if name != "caffe"])
def test_text_and_objects(tmp_path, name):
    """The first shard has only values of no length."""
    texts = ["", "", "猫 \U0001f408\r\n\0", "long " * 40_000]
    boxes = [[], [], [[1.5, 2, 9, 8]], [[0, 0, 32, 24], [3, 4, 5, 6]]]
    samples = [{"image": picture(0), "text": text, "other": "x"} for text in texts]
    settings = {"formats": name, "keep_order": True, "shards": 2}
    fmtbench.convert(samples, tmp_path / "text", **settings)
    fmtbench.convert(make_coco(tmp_path / "coco", boxes), tmp_path / "boxes", **settings)
    for reader in readers_of(name):
        captioned, boxed = (fmtbench.open(tmp_path / n / name, reader) for n in ("text", "boxes"))
        # Often enough for the direct reader to turn from reading to mapping.
        for _ in range(4):
            assert [(s["text"], s["other"]) for s in captioned] == [(text, "x") for text in texts]
            assert captioned[1]["text"] == ""
            [batch] = in_order(boxed)
            assert [each.tolist() for each in batch["boxes"]] == boxes
            assert [each.tolist() for each in batch["labels"]] == [[], [], [0], [0, 1]]
            assert boxed[0]["boxes"].shape == (0, 4)


def test_telling_formats_apart_imports_none_of_their_libraries(photos):
    code = "import fmtbench, sys; fmtbench.open(sys.argv[1]); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, photos], capture_output=True, check=True)
    modules = set(result.stdout.decode().split())
    assert {f"fmtbench.formats.{name}" for name in EVERY_FORMAT} <= modules
    assert not modules & {"h5py", "lmdb", "pyarrow", "webdataset", "zarr"}


def test_what_a_format_cannot_do_is_said(photos, converted, tmp_path, monkeypatch):
    with pytest.raises(fmtbench.UsageError, match="one 8-bit image and one whole label"):
        fmtbench.convert([(np.asarray(picture(0)), 0.5)], tmp_path / "out", formats="caffe")
    with pytest.raises(fmtbench.UsageError, match=r"Caffe Datum holds.*text \(str\)"):
        fmtbench.convert([{"image": picture(0), "text": "a"}], tmp_path / "out", formats="caffe")
    assert not os.listdir(tmp_path)
    with monkeypatch.context() as absent:
        absent.setitem(sys.modules, "pyarrow", None)
        absent.delitem(sys.modules, "fmtbench.formats.parquet.write", raising=False)
        with pytest.raises(fmtbench.UnsupportedError, match=r"needs pyarrow.*\[parquet\]"):
            fmtbench.convert(photos, tmp_path / "out", formats="parquet")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(fmtbench.UnsupportedError, match="tensorflow, which is not installed"):
        fmtbench.open(converted("raw") / "tfrecord", "library")


@pytest.mark.filterwarnings("ignore:.*have no byte ranges")
@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_every_pickle_protocol(photos, tmp_path, protocol, encoding):
    fmtbench.convert(
        photos, tmp_path, formats="pickle", encoding=encoding, pickle_protocol=protocol
    )
    data = (tmp_path / "pickle" / "shard-00000-00000.pkl").read_bytes()
    assert (data[1] if data[0] == 0x80 else int(data[:1] == b"}")) == protocol
    assert len(pickle.loads(data)["image"]) == 61
    dataset = fmtbench.open(tmp_path / "pickle")
    assert dataset.reader == ("direct" if protocol > 2 else "library")
    for each in (dataset, fmtbench.open(tmp_path / "pickle", "library")):
        assert_like_source(each, photos, in_order(each, shuffle="block"))
