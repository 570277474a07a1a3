"""Datasets that other tools wrote."""

import csv
import datetime
import json
import os
import pickle
import struct

import h5py
import numpy as np
import pytest
import torch
from helpers import picture, readers_of, save, snapshot
from others import (
    COUNT,
    LABELS,
    PIXELS,
    PLANES,
    WRITERS,
    datum,
    npy,
    png,
    python2_pickle,
    without_manifest,
    write_hdf5,
    write_lmdb,
    write_pickle,
    write_tar,
    write_zarr,
)

import fmtbench
from fmtbench import formats
from fmtbench.formats.webdataset.scan import Scanner

pytestmark = pytest.mark.filterwarnings("ignore:.*have no byte ranges")
IN_ORDER = {"shuffle": False, "workers": 0, "device": "cpu"}


def assert_the_samples(dataset, order=slice(None)):
    (batch,) = fmtbench.Loader(dataset, **IN_ORDER)
    assert torch.equal(batch["image"], torch.from_numpy(PLANES[order]))
    torch.testing.assert_close(batch["label"], torch.from_numpy(LABELS[order]))


def refusal(path, kind=fmtbench.SourceError, **options):
    with pytest.raises(kind) as caught:
        fmtbench.open(path, **options)
    return str(caught.value)


@pytest.mark.parametrize("name", WRITERS)
def test_reads_and_converts(tmp_path, monkeypatch, name):
    # The name has no suffix to go by.
    (tmp_path / "in").mkdir()
    path, ranged = WRITERS[name][0](tmp_path / "in" / "data"), WRITERS[name][1]
    before, dataset = snapshot(tmp_path / "in"), fmtbench.open(path)
    assert dataset.reader == ("direct" if ranged else "library")
    assert dataset.format == name.split()[0].replace("tar", "webdataset").replace(
        "tgz", "webdataset"
    )
    for reader in readers_of(dataset.format):
        assert_the_samples(pickle.loads(pickle.dumps(fmtbench.open(path, reader))))
    # Often enough for the direct reader to turn to mapping.
    for index in [7, 0, 11, 3] * 3:
        assert torch.equal(dataset[index]["image"], torch.from_numpy(PLANES[index]))
    fmtbench.convert(path, tmp_path / "out", formats="hdf5", workers=2, shards=2)
    again = fmtbench.open(tmp_path / "out" / "hdf5")
    assert_the_samples(again, [list(dataset.keys).index(key) for key in again.keys])
    assert os.listdir(tmp_path / "out") == ["hdf5"]
    assert snapshot(tmp_path / "in") == before


def test_a_fallback_says_so_and_never_fakes_a_global_shuffle(cli, tmp_path):
    path = WRITERS["tgz"][0](tmp_path / "a.tgz")
    with pytest.warns(UserWarning, match="no byte ranges"):
        dataset = fmtbench.open(path)
    with pytest.raises(fmtbench.UnsupportedError, match="shuffle='block'"):
        fmtbench.Loader(dataset)
    assert "no byte ranges" in cli("inspect", path).out


def test_labels_from_1_are_kept_and_remarked_on(cli, tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"data": PLANES, "label": LABELS[:, None] + 1.0})
    assert fmtbench.open(path).labels.tolist() == (LABELS + 1).tolist()
    assert "Labels run from 1 to 3" in cli("inspect", path).out
    assert "not shifted" in cli("convert", path, tmp_path / "out", "--format", "lmdb").out
    assert "which count from 0" in refusal(path, classes=["a", "b", "c"])


@pytest.mark.parametrize(
    ("stored", "delivered"),
    [
        (PIXELS[..., 0], PLANES[:, :1]),
        (PLANES[:, :1].astype(np.uint16), PLANES[:, :1].astype(np.uint16)),
        (PIXELS.astype(">f4"), PLANES.astype("f4")),
        (PLANES.astype("f4"), PLANES.astype("f4")),
        (np.arange(12 * 120, dtype="i2").reshape(12, 4, 5, 6),) * 2,
    ],
    ids=["gray", "16 bits", "floats, last", "floats, first", "volumes"],
)
def test_layouts(tmp_path, stored, delivered):
    path = write_hdf5(tmp_path / "a.h5", {"data": stored})
    for reader in ("direct", "library"):
        (batch,) = fmtbench.Loader(fmtbench.open(path, reader), **IN_ORDER)
        torch.testing.assert_close(batch["image"], torch.from_numpy(delivered), rtol=0, atol=0)


def test_unusual_names_need_the_flag(cli, tmp_path):
    arrays = {"left": PIXELS[::-1], "right": PIXELS, "digit": LABELS, "mean": PIXELS[:1, 0, 0]}
    path = write_hdf5(tmp_path / "a.h5", arrays)
    message = refusal(path)
    assert all(word in message for word in ("--fields image=", "left (uint8 8x10x3)", "digit"))
    assert "digit (int64)" in refusal(path, fmtbench.UsageError, fields="image=rigth")
    dataset = fmtbench.open(path, fields={"image": "right", "label": "digit"})
    assert_the_samples(dataset)
    assert (list(dataset.fields), "mean" in dataset.notes[0]) == (["image", "label", "left"], True)
    shown = json.loads(cli("inspect", path, "--fields", "image=left", "--json").out)
    assert (shown["count"], shown["fields"]["image"]["kind"]) == (COUNT, "image")


def test_masks_text_labels_and_files_of_any_length(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        images = file.create_dataset("jpeg", (COUNT,), h5py.vlen_dtype(np.uint8))
        for row, pixels in enumerate(PIXELS):
            images[row] = np.frombuffer(png(pixels), np.uint8)
        file["class"], file["masks"] = [b"ant", b"bee", b"cat"] * 4, PIXELS[..., 0]
    dataset = fmtbench.open(tmp_path / "a.h5")
    assert_the_samples(dataset)
    assert (dataset.classes, dataset.fields["mask"].kind) == (["ant", "bee", "cat"], "mask")
    assert fmtbench.open(tmp_path / "a.h5", mode="gray")[0]["image"].shape == (1, 8, 10)


def test_a_pass_decodes_each_large_chunk_once(tmp_path, monkeypatch):
    pixels = np.tile(PIXELS, (8, 1, 1, 1))
    path = write_hdf5(tmp_path / "a", {"x": pixels}, chunks=(48, 8, 10, 3), compression="gzip")
    dataset, real, reads = fmtbench.open(path), h5py.Dataset.__getitem__, []
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: reads.append(a[1]) or real(*a))
    images = [batch["image"] for batch in fmtbench.Loader(dataset, batch_size=7, **IN_ORDER)]
    assert np.array_equal(torch.cat(images).permute(0, 2, 3, 1), pixels)
    assert len(reads) == 2


def test_caffes_list_of_hdf5_files(tmp_path):
    for name, rows in (("a b.h5", slice(5)), ("c.h5", slice(5, None))):
        write_hdf5(tmp_path / name, {"data": PLANES[rows], "label": LABELS[rows].astype("u1")})
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbfexamples\\data\\a b.h5\r\n\r\n./c.h5\r\n")
    assert_the_samples(fmtbench.open(tmp_path / "list.txt"))
    (tmp_path / "list.txt").write_text("c.h5\nd.h5\n")
    assert "line 2: there is no 'd.h5'" in refusal(tmp_path / "list.txt")


def test_lmdb_of_plain_images_and_of_several_sizes(tmp_path):
    plain = fmtbench.open(write_lmdb(tmp_path / "plain", map(png, PIXELS)))
    assert (list(plain.fields), plain.keys[3]) == (["image"], "00000003")
    assert torch.equal(plain[3]["image"], torch.from_numpy(PLANES[3]))
    planes = [PLANES[0], PLANES[1][:, :7, :9]]
    path = write_lmdb(tmp_path / "sizes", [datum(1, p[::-1].tobytes(), p.shape) for p in planes])
    for reader in ("direct", "library"):
        for sample, expected in zip(fmtbench.open(path, reader), planes, strict=True):
            assert np.array_equal(sample["image"], expected)


@pytest.mark.parametrize("hundred", [False, True], ids=["CIFAR-10", "CIFAR-100"])
def test_cifar_keeps_its_splits_apart(cli, tmp_path, hundred):
    planes = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), dtype=np.uint8)
    prefix, folder = "fine_" * hundred, tmp_path / "cifar"
    files = ["train", "test", "meta"] if hundred else ["data_batch_1", "test_batch", "batches.meta"]
    batches = [
        {"data": planes[rows].reshape(-1, 3072), f"{prefix}labels": [2, 0, 1, 1, 0, 2][rows]}
        | {"filenames": list("abcdef")[rows], "batch_label": "one"}
        | ({"coarse_labels": [0, 0, 1, 1, 0, 0][rows]} if hundred else {})
        for rows in (slice(4), slice(4, 6))
    ]
    folder.mkdir()
    (folder / "readme.html").write_text("<p>")
    for name, value in zip(files, [*batches, {f"{prefix}label_names": list("xyz")}], strict=True):
        write_pickle(folder / name, value, python2_pickle, 2)
    assert f"splits train, test. Open one, such as {folder / files[0]}" in refusal(folder)
    train = fmtbench.open(folder / files[0])
    assert (train.classes, list(train.keys), train.reader) == (list("xyz"), list("abcd"), "direct")
    assert (train.labels.tolist(), "coarse_labels" in train.fields) == ([2, 0, 1, 1], hundred)
    assert np.array_equal(train[3]["image"], planes[3])
    assert sorted(fmtbench.convert(folder, tmp_path / "out", formats="lmdb").datasets) == [
        "test/lmdb",
        "train/lmdb",
    ]
    assert [each["count"] for each in json.loads(cli("inspect", folder, "--json").out)] == [4, 2]


def test_a_batch_of_images_and_values(tmp_path):
    batch = [[pixels, [0.5, number, 2]] for number, pixels in enumerate(PIXELS)]
    dataset = fmtbench.open(write_pickle(tmp_path / "0.pkl", batch, python2_pickle, 0))
    assert dataset[4]["values"].tolist() == [0.5, 4, 2]


@pytest.fixture
def shards(tmp_path):
    for number in range(3):
        rows = range(4 * number, 4 * number + 4)
        samples = [{"png": png(PIXELS[n]), "json": b'{"label": %d}' % LABELS[n]} for n in rows]
        samples[0] |= {"dir/._0000.png": b"litter", "dir/README": b"", "txt": b"a caption"}
        write_tar(tmp_path / f"part-{number + 8}.tar", samples)
    (tmp_path / "part-8.idx").write_text("an index")
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "part-*", "part-{8..10}.tar", "part-{8,9,1*}.tar"])
@pytest.mark.parametrize("reader", ["direct", "library"])
def test_shards_by_folder_glob_and_braces(shards, pattern, reader):
    assert_the_samples(fmtbench.open(shards / pattern, reader))


def test_patterns_that_cannot_be_met(shards):
    assert "part-11.tar does not exist" in refusal(shards / "part-{8..11}.tar")
    assert "limit of 100,000" in refusal(shards / "part-{0..99999999999}.tar")
    assert "does not exist" in refusal(f"pipe:touch {shards / 'ran'}")
    assert not (shards / "ran").exists()


@pytest.mark.parametrize(("at", "words"), [(257, "does not begin as"), (2048 + 148, "header")])
def test_a_damaged_shard_is_never_passed_over(shards, at, words):
    with open(shards / "part-9.tar", "r+b") as file:
        file.seek(at)
        file.write(b"x" * 6)
    assert all(each in refusal(shards) for each in ("part-9.tar", words))


def test_a_label_that_some_samples_lack(tmp_path):
    path = write_tar(
        tmp_path / "a.tar", [{"png": png(PIXELS[0]), "cls": b"1"}, {"png": png(PIXELS[1])}]
    )
    assert "2 samples, and 1 values of cls" in refusal(path)


def test_what_makes_no_tensor_is_refused_with_what_it_holds(tmp_path):
    assert "only: txt (text)" in refusal(write_tar(tmp_path / "a.tar", [{"txt": b"words"}]))
    assert "only: data (text)" in refusal(write_lmdb(tmp_path / "b", [b"a", b"b"]))
    assert "image (bytes)" in refusal(without_manifest(tmp_path, "mindrecord"))


def test_an_image_folder_with_an_archive_in_it_is_still_one(tmp_path):
    save(tmp_path / "cats/a/b/c/d/e.png", picture(0))
    write_pickle(tmp_path / "means.pkl", [1, 2])
    assert fmtbench.open(tmp_path).format == "folder"
    assert "another tool's dataset" in refusal(tmp_path, fmtbench.UsageError, fields="image=x")


class _Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_opening_runs_no_code(tmp_path):
    code = pickle.dumps([_Runs(tmp_path / "ran")])
    (tmp_path / "a.pkl").write_bytes(code)
    write_tar(tmp_path / "b.tar", [{"npy": npy(PIXELS[0]), "pyd": code}])
    write_pickle(tmp_path / "c.pkl", {"data": PIXELS, "made": datetime.date(2020, 1, 1)})
    store = write_zarr(tmp_path / "d", {"x": LABELS}, 2)
    metadata = json.loads((store / "x/.zarray").read_text()) | {"compressor": {"id": "pickle"}}
    (store / "x/.zarray").write_text(json.dumps(metadata))
    (store / "x/0").write_bytes(code)
    for name in ("a.pkl", "b.tar", "c.pkl", "d"):
        assert all(each in refusal(tmp_path / name) for each in (name, "may not run code"))
    write_tar(tmp_path / "e.tar", [{"npy": npy(np.array([_Runs(tmp_path / "ran")]))}])
    assert "not numbers" in refusal(tmp_path / "e.tar")
    assert not (tmp_path / "ran").exists()


def test_the_index_is_kept_elsewhere_until_it_is_stale(tmp_path, monkeypatch):
    path, real, scans = WRITERS["tar"][0](tmp_path / "a.tar"), Scanner.scan, []
    monkeypatch.setattr(Scanner, "scan", lambda *arguments: scans.append(1) or real(*arguments))
    first = fmtbench.open(path)
    assert (fmtbench.open(path).fingerprint, len(scans)) == (first.fingerprint, 1)
    # The same size and the same time, as `cp -p` can leave it.
    status = path.stat()
    write_tar(path, [{"png": png(pixels), "cls": b"7"} for pixels in PIXELS])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (path.stat().st_size, set(fmtbench.open(path, fields="label=cls").labels)) == (
        status.st_size,
        {7},
    )
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert (len(fmtbench.open(path, fields="label=cls")), os.listdir(tmp_path)) == (
        COUNT,
        ["a.tar"],
    )


def test_mindrecord_3_packs_integers():
    packed = struct.pack(">I", 5) + b"\x06\xc0" + struct.pack("<bbhiq", 1, -1, 300, -70000, 2**40)
    layout = json.dumps(["blob", "3.0", {"a": {"type": "int64", "shape": [-1]}}, ["a"]])
    assert formats.load("mindrecord").scanner.parse(layout, packed)["a"].tolist() == [
        1,
        -1,
        300,
        -70000,
        2**40,
    ]


@pytest.mark.mount
def test_run_measures_it_as_it_is(cli, tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"a": PIXELS, "b": PIXELS[::-1], "y": LABELS})
    options = ("--fields", "image=a", "--repeats", 1, "--seconds", 0.01, "--reuse", 1)
    result = cli("run", path, *options, "--storage", "network", "--out", tmp_path / "out")
    with open(tmp_path / "out" / "results.csv") as file:
        rows = [(row["format"], row["reader"], row["status"]) for row in csv.DictReader(file)]
    # A global shuffle has a row of its own if it is the one advised.
    assert rows[0] == ("hdf5", "library", "ok") and set(rows[1:]) == {("hdf5", "direct", "ok")}
    assert "fields='image=a'" in result.out


@pytest.mark.parametrize(
    "labels", [LABELS, LABELS[:, None], LABELS.tolist()], ids=["flat", "N x 1", "list"]
)
def test_a_pickled_pair_of_images_and_labels(tmp_path, labels):
    dataset = fmtbench.open(write_pickle(tmp_path / "a", (PIXELS[..., 0].copy(), labels)))
    assert (dataset.labels.tolist(), dataset[5]["image"].shape) == (LABELS.tolist(), (1, 8, 10))


def test_columns_of_other_lengths_never_vanish(tmp_path):
    short = write_pickle(tmp_path / "a", {"images": PIXELS, "labels": LABELS[1:]})
    assert "11 values of labels" in refusal(short)
    both = {
        "x_train": PIXELS[:8],
        "y_train": LABELS[:8],
        "x_test": PIXELS[8:],
        "y_test": LABELS[8:],
    }
    assert "x_train or x_test" in refusal(write_pickle(tmp_path / "b", both))
    assert_the_samples(
        fmtbench.open(tmp_path / "b", fields="image=x_test,label=y_test"), slice(8, None)
    )


@pytest.mark.parametrize(
    "names",
    [
        ["TrainData1.h5", "TrainData2.h5", "testset.h5"],
        ["a_train.h5", "b_train.h5", "a_test.h5"],
        ["train_a.h5", "x/train.h5", "test.h5"],
        ["train_test/train-0.h5", "train_test/train-1.h5", "train_test/test-0.h5"],
    ],
)
def test_the_advised_pattern_holds_one_split(tmp_path, monkeypatch, names):
    monkeypatch.chdir(tmp_path)
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        labels = {} if name == names[2] else {"label": [b"ant", b"bee"] * 6}
        write_hdf5(tmp_path / "in" / name, {"data": PIXELS} | labels)
    assert len(fmtbench.open(refusal("in").partition("such as ")[2][:-1])) == 2 * COUNT
    assert fmtbench.convert("in", "out", formats="lmdb").count == 3 * COUNT


def test_files_that_would_read_as_less_than_they_should(tmp_path):
    write_hdf5(tmp_path / "a1.h5", {"data": PIXELS})
    (tmp_path / "a2.h5").touch()
    assert "a2.h5 is empty" in refusal(tmp_path)
    write_hdf5(tmp_path / "a2.h5", {"other": LABELS})
    assert "a2.h5 has no data" in refusal(tmp_path)
    layout = h5py.VirtualLayout(PIXELS.shape, "u1")
    layout[:] = h5py.VirtualSource("gone.h5", "data", PIXELS.shape)
    with h5py.File(tmp_path / "a2.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    assert "from another file" in refusal(tmp_path)
