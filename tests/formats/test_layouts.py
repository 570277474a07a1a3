"""The ways in which people lay out an LMDB, an HDF5 file or a tar, and name their splits."""

import gzip
import io
import json
import os
import pickle
import re
import shutil
import struct
import subprocess
import sys

import h5py
import lmdb
import msgpack
import numpy as np
import pytest
import tifffile
from others import (
    COUNT,
    DIGITS,
    LABELS,
    PIXELS,
    PLANES,
    PNGS,
    TUPLES,
    WRITERS,
    npy,
    numbered,
    python2_pickle,
    tar_of,
    without_manifest,
    write_hdf5,
    write_keys,
    write_tar,
    write_zarr,
)
from test_foreign import assert_the_samples, refusal

import fmtbench
from fmtbench.sources.splits import splits_of

pytestmark = pytest.mark.filterwarnings("ignore:.*have no byte ranges")
NAMES = [("ant", "bee", "cat")[label] for label in LABELS]
FLAT = [np.frombuffer(data, np.uint8) for data in PNGS]
WORDS = [letter * 3 for letter in "abcdefghijkl"]


def assert_read(path, order=slice(None), **options):
    for reader in ("direct", "library"):
        assert_the_samples(dataset := fmtbench.open(path, reader, **options), order)
    return dataset


def advised(message):
    return re.search(r"--fields '?([^' ]+?)(?:'|\. )", message)[1]


def each(dumps, *columns):
    return numbered("%d", [dumps(row) for row in zip(*columns, strict=True)])


def numpy_message(array):
    return {b"nd": True, b"type": array.dtype.str, b"shape": array.shape, b"data": array.tobytes()}


def named(pattern, values):
    return {pattern % word: value for word, value in zip(WORDS, values, strict=True)}


LMDBS = {
    "protocol 0": each(lambda row: pickle.dumps(row, 0), PNGS, LABELS.tolist()),
    "protocol 1": each(lambda row: pickle.dumps(row, 1), PNGS, LABELS.tolist()),
    "protocol 2": each(lambda row: pickle.dumps(row, 2), PNGS, LABELS),
    "Python 2": each(lambda row: python2_pickle(row, 2), PNGS, LABELS.tolist()),
    "Python 2, protocol 0": each(lambda row: python2_pickle(row, 0), PNGS, LABELS.tolist()),
    "pixels": each(pickle.dumps, PIXELS, LABELS),
    "planes": each(pickle.dumps, PLANES, LABELS[:, None]),
    "label first": each(pickle.dumps, LABELS, PNGS),
    "OpenCV's buffer": each(pickle.dumps, [flat[:, None] for flat in FLAT], LABELS),
    "class and file name": each(pickle.dumps, [f"{w}.png" for w in WORDS], PNGS, NAMES),
    "bare pixels": each(
        pickle.dumps, map(np.ndarray.tobytes, PIXELS), map(np.shape, PIXELS), LABELS
    ),
    "batches of one": each(lambda row: pickle.dumps([row]), PNGS, LABELS),
    "dicts": each(lambda row: pickle.dumps({"img": row[0], "target": row[1]}), PNGS, LABELS),
    "old msgpack": each(lambda row: msgpack.packb(row, use_bin_type=False), PNGS, LABELS.tolist()),
    "msgpack-numpy": each(msgpack.packb, map(numpy_message, PIXELS), LABELS.tolist()),
    "image-, label-": numbered("image-%09d", PNGS)
    | numbered("label-%09d", DIGITS)
    | {"num-samples": b"12"},
    "suffixes": numbered("%d.png", PNGS) | numbered("%d.cls", DIGITS),
    "npy and bare int64": numbered("x%d", map(npy, PIXELS))
    | numbered("y%d", [label.tobytes() for label in LABELS]),
    "words": named("%s_img", PNGS) | named("%s_label", map(str.encode, NAMES)),
    "JSON beside": numbered("img/%d", PNGS)
    | numbered("meta/%d", [json.dumps({"label": name}).encode() for name in NAMES]),
    "more bookkeeping": each(pickle.dumps, PNGS, LABELS) | {"classes": pickle.dumps(WORDS)},
    "binary keys": {struct.pack(">I", 46 + n): pickle.dumps(t) for n, t in enumerate(TUPLES)},
}


@pytest.mark.parametrize("name", LMDBS)
def test_layouts_of_lmdb(tmp_path, name):
    assert_read(write_keys(tmp_path / "a", LMDBS[name]))


@pytest.mark.parametrize("version", [0, 1])
def test_named_databases(tmp_path, version):
    keys = [struct.pack(">I", 46 + number) for number in range(COUNT)]
    images, labels = (dict(zip(keys, values, strict=True)) for values in (PNGS, DIGITS))
    databases = {"data": images, "targets": labels, "info": {"by": b"me", "on": b"Monday"}}
    dataset = assert_read(write_keys(tmp_path / "a", {}, databases, lib_version=version))
    assert "2 items ('info/by', 'info/on')" in dataset.notes[-1]


def test_duplicate_keys_are_named_as_the_cause(tmp_path):
    with lmdb.open(str(tmp_path / "a"), max_dbs=1) as environment:
        database = environment.open_db(b"labels", dupsort=True)
        with environment.begin(database, write=True) as transaction:
            transaction.cursor().putmulti([(b"0", b"1"), (b"0", b"2")])
    assert "dupsort" in refusal(tmp_path / "a") and "Restore" not in refusal(tmp_path / "a")


def test_an_lmdb_that_reads_in_two_ways_says_how_to_choose(tmp_path):
    pairs = numbered("%d", map(pickle.dumps, TUPLES))
    path = write_keys(tmp_path / "splits", {}, {"train": pairs, "val": {"0": pairs["5"]}})
    assert "the splits train, val" in refusal(path)
    assert "1 item ('val/0')" in assert_read(path, fields=advised(refusal(path))).notes[-1]

    sizes = numbered("8-%05d", PNGS[::-1]) | numbered("16-%05d", PNGS) | {"length": b"12"}
    path = write_keys(tmp_path / "sizes", sizes)
    dataset = fmtbench.open(path, fields=advised(refusal(path)))
    assert np.array_equal([sample["image"] for sample in dataset], PLANES)

    path = write_keys(tmp_path / "pairs", numbered("lr_%d", PNGS[::-1]) | numbered("hr_%d", PNGS))
    dataset = fmtbench.open(path)
    assert len(dataset) == 2 * COUNT
    sample = fmtbench.open(path, fields=advised(dataset.notes[0]))[0]
    assert np.array_equal([sample["image"], sample["image2"]], PLANES[[0, -1]])


def test_an_lmdb_that_is_not_whole(tmp_path):
    images = numbered("image-%d", PNGS)
    path = write_keys(tmp_path / "a", images | numbered("label-%d", DIGITS[1:]))
    assert "12 samples, and 11 values of label-*" in refusal(path)
    path = write_keys(tmp_path / "b", images | numbered("label-%d", [b"\xff\xfe"] * COUNT))
    assert "label-* of" in refusal(path)
    path = write_keys(tmp_path / "c", images | {"num-samples": b"20"})
    assert "is 20, and 12 samples were read" in fmtbench.open(path).notes[0]


class _Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickled_value_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = refusal(write_keys(tmp_path / "a", {"0": pickle.dumps((_Runs(), 1))}))
    assert "may not run code" in message and "Restore" not in message
    assert not os.path.exists("ran")


HDF5S = {
    "X0, y0": numbered("X%d", PIXELS) | numbered("y%d", LABELS[:, None].astype("f4")),
    "a group each": numbered("case_%d/image", PLANES) | numbered("case_%d/label", LABELS),
    "groups of any name": named("%s/img", PIXELS) | named("%s/class", NAMES),
    "a group for each field": named("images/%s", FLAT) | named("labels/%s", LABELS),
    "opaque files": numbered("%d/jpeg", map(np.void, PNGS)) | numbered("%d/y", LABELS),
    "one array of labels": numbered("images/%d", PIXELS) | {"labels": LABELS},
    "labels by name": named("images/%s.png", FLAT)
    | {"labels": LABELS[::-1], "names": [f"{word}.png" for word in WORDS[::-1]]},
    "a column of names": {"images": PIXELS, "label": np.array(NAMES, "S")[:, None]},
    "batches": numbered("data_%d", np.split(PIXELS, [5, 7]))
    | numbered("label_%d", np.split(LABELS, [5, 7])),
    "records": {
        "table": np.rec.fromarrays([PIXELS, LABELS], [("image", "u1", (8, 10, 3)), ("label", "i2")])
    },
}


@pytest.mark.parametrize("name", HDF5S)
def test_layouts_of_hdf5(tmp_path, name):
    assert_read(write_hdf5(tmp_path / "a", HDF5S[name]))


def test_zarr_with_an_array_for_each_sample(tmp_path):
    arrays = numbered("X_%d", PIXELS[:3]) | numbered("Y_%d", LABELS[:3, None])
    assert_read(write_zarr(tmp_path / "a", arrays), slice(3))


@pytest.mark.parametrize("inner", ["", "/image"], ids=["datasets", "groups"])
def test_labels_as_attributes(tmp_path, inner):
    with h5py.File(tmp_path / "a", "w") as file:
        for number in range(COUNT):
            file.create_dataset(f"{number}{inner}", data=PIXELS[number], compression="gzip")
            file[f"{number}{inner}"].attrs["CLASS"] = "IMAGE"
            file[str(number)].attrs.update(label=LABELS[number], weight=number / 2)
    assert assert_read(tmp_path / "a")[3]["weight"] == 1.5


def test_labels_as_attributes_of_a_file(tmp_path):
    (tmp_path / "in").mkdir()
    for name, image, label in [
        ("in/a", PIXELS[0], 2),
        ("in/b", PIXELS[1], 0),
        ("c", PIXELS, LABELS),
    ]:
        with h5py.File(write_hdf5(tmp_path / name, {"image": image}), "a") as file:
            file.attrs["label"] = label
    assert fmtbench.open(tmp_path / "in").labels.tolist() == [2, 0]
    assert "1 item ('@label')" in fmtbench.open(tmp_path / "c").notes[0]


def test_class_folders_in_keys(tmp_path):
    tree = {f"all/{NAMES[n]}/{WORDS[n]}.png": FLAT[n] for n in range(COUNT)}
    order = np.argsort(LABELS, kind="stable")
    files = {name: flat.tobytes() for name, flat in tree.items()}
    for path in (write_hdf5(tmp_path / "a", tree), write_keys(tmp_path / "b", files)):
        dataset = assert_read(path, order)
        assert dataset.classes == ["ant", "bee", "cat"] and "the folders" in dataset.notes[0]


def test_fields_says_where_things_are(tmp_path):
    arrays = numbered("v2/cam1_%d_a", PIXELS) | numbered("v2/ans_%d", LABELS) | {"v2/ans_77": 1}
    path = write_hdf5(tmp_path / "a", arrays)
    dataset = assert_read(path, fields="image=v2/cam1_*_a,label=v2/ans_*")
    assert "1 item ('v2/ans_77')" in dataset.notes[-1]
    assert "nothing in it is named like cam*" in refusal(path, fields="image=cam*")


@pytest.mark.parametrize("form", ["{}/%d/{}", "{}/{}_%d", "{}_{}_%d", "{}/{}"])
def test_splits_within_a_file_stay_apart(tmp_path, form):
    arrays = {}
    for split, rows in (("train", slice(6)), ("test", slice(6, None))):
        for field, values in (
            ("image", PIXELS[rows]),
            ("label", (LABELS + (split == "test"))[rows]),
        ):
            name = form.format(split, field)
            arrays |= numbered(name, values) if "%" in form else {name: values}
    path = write_hdf5(tmp_path / "a", arrays)
    dataset = assert_read(path, slice(6), fields=advised(refusal(path)).replace("test", "train"))
    assert list(dataset.fields) == ["image", "label"]


def test_a_file_for_each_sample(tmp_path):
    for number in range(3):
        slices = {"image": PIXELS[number, ..., 0], "label": PIXELS[number, ..., 1]}
        write_hdf5(tmp_path / f"slice_{number}.h5", slices)
    dataset = fmtbench.open(tmp_path)
    assert np.array_equal([sample["label"] for sample in dataset], PIXELS[:3, ..., 1])


def test_columns_stay_columns(tmp_path):
    gray = PIXELS[..., 0]
    bands = numbered("band%d", PIXELS.transpose(3, 0, 1, 2).astype("f4")) | {"label": LABELS}
    tables = [
        bands,
        dict(zip("abc", gray.swapaxes(0, 1), strict=False)),
        {"image": gray, "label": gray},
    ]
    for number, arrays in enumerate(tables):
        assert len(fmtbench.open(write_hdf5(tmp_path / str(number), arrays))) == COUNT
    assert_read(without_manifest(tmp_path / "ours", "zarr", "png"))


def test_hdf5_that_reads_in_two_ways_names_both(tmp_path):
    gray = PIXELS[..., 0]
    for number, (arrays, words) in enumerate(
        [
            (
                numbered("X_%d", gray) | numbered("Y_%d", gray[..., 0]),
                "'image=X_*' or --fields 'image=X_0'",
            ),
            (
                numbered("X_%d", PIXELS[:2]),
                "image=X_0. If each is one sample, give --fields 'image=X_*'",
            ),
            (numbered("x%d", [PIXELS] * 2) | numbered("y%d", [LABELS] * 2), "x0 or x1"),
            (
                {"a_image": PIXELS, "a_mask": gray, "b_image": PIXELS, "b_mask": gray},
                "a_image or a_mask",
            ),
        ]
    ):
        assert words in refusal(write_hdf5(tmp_path / str(number), arrays))
    assert fmtbench.open(tmp_path / "0", fields="image=X_*")[1]["label"].shape == (8,)


def test_labels_that_are_spelled_out(tmp_path):
    images = numbered("image-%d", PNGS[:2])
    for number, labels in enumerate(([-1, 1], [0.5, 2])):
        spelled = numbered("label-%d", [str(label).encode() for label in labels])
        path = write_keys(tmp_path / str(number), images | spelled)
        assert fmtbench.open(path).labels.tolist() == labels
    sample = fmtbench.open(path, fields="text=label-*")[0]
    assert (list(sample), sample["text"]) == (["image", "text"], "0.5")


def test_links_in_hdf5(tmp_path):
    other = write_hdf5(tmp_path / "other", {"label": LABELS})
    path = write_hdf5(tmp_path / "a", {"images": PIXELS, "deep/er/digits": LABELS})
    with h5py.File(path, "a") as file:
        file["label"], file["data"] = h5py.SoftLink("/deep/er/digits"), file["images"]
        file["deep/loop"], file["lost"] = file["/"], h5py.SoftLink("/lost")
        file["more"] = h5py.ExternalLink(str(other), "/")
    note = assert_read(shutil.copy(path, tmp_path / "copy")).notes[-1]
    assert "more, a link to another file" in note and "lost, a link that leads nowhere" in note
    for link in (h5py.ExternalLink(str(other), "label"), h5py.SoftLink("more/label")):
        path = shutil.copy(tmp_path / "a", tmp_path / type(link).__name__)
        with h5py.File(path, "a") as file:
            del file["label"]
            file["label"] = link
        assert f"its label is a link to another file, {other}. Copy" in refusal(path)


@pytest.mark.parametrize("size", [512, 1024, 1 << 17])
def test_a_user_block(tmp_path, size):
    with h5py.File(tmp_path / "a", "w", userblock_size=size) as file:
        file["data"], file["label"] = PIXELS, LABELS
    with open(tmp_path / "a", "r+b") as file:
        file.write(b"Made on Monday\n")
    assert_read(tmp_path / "a")


BLOSC = """
import sys, h5py, hdf5plugin, numpy
with h5py.File(sys.argv[1], "a") as file:
    file.create_dataset("data", data=file.pop("plain")[:], **hdf5plugin.Blosc())
"""


def test_a_filter_is_loaded_or_named(tmp_path, monkeypatch):
    path = write_hdf5(tmp_path / "a", {"plain": PIXELS, "label": LABELS})
    # In another process, since a filter stays registered.
    subprocess.run([sys.executable, "-c", BLOSC, path], check=True)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "hdf5plugin", None)
        assert re.search(r"filter 32001 \(blosc\), which is not installed.*\[hdf5\]", refusal(path))
    assert_read(path)


def test_hard_links_in_a_shard(tmp_path):
    members = {}
    for n in range(COUNT):
        members |= {f"{n}.png": PNGS[n], f"{n}.cls": DIGITS[n] if n < 3 else f"{n % 3}.cls"}
    assert_the_samples(fmtbench.open(path := tar_of(tmp_path / "a.tar", members)))
    assert "WebDataset would drop" in refusal(path, fmtbench.UnsupportedError, reader="library")
    assert "--hard-dereference" in refusal(tar_of(tmp_path / "a.tgz", members, "w:gz"))
    assert "link to gone" in refusal(tar_of(tmp_path / "b.tar", members | {"11.cls": "gone"}))


@pytest.mark.parametrize("other", ["cls", "json"])
def test_members_that_lie_apart(tmp_path, monkeypatch, other):
    monkeypatch.setattr("fmtbench.sources.files.archives._SNIFFED", 4)
    labels = DIGITS if other == "cls" else [b'{"label": %d}' % label for label in LABELS]
    members = numbered("d/%d.png", PNGS) | dict(reversed(numbered(f"d/%d.{other}", labels).items()))
    assert_the_samples(fmtbench.open(tar_of(tmp_path / "a.tar", members)))
    assert "lie apart. Decompress it" in refusal(tar_of(tmp_path / "a.tgz", members, "w:gz"))


@pytest.mark.parametrize("name", ["a.tar", "download", "in/train.tar", "beside.tar"])
def test_a_tar_of_class_folders_keeps_its_classes(tmp_path, name):
    members, order = {}, np.argsort(LABELS, kind="stable")
    for n in order:
        members[f"all/{NAMES[n]}/{n:02}.png"] = PNGS[n]
        members |= {f"all/{NAMES[n]}/{n:02}.json": b'{"by": "me"}'} if "beside" in name else {}
    (tmp_path / "in").mkdir()
    tar_of(tmp_path / name, members)
    assert assert_read(tmp_path / name.partition("/")[0], order).classes == ["ant", "bee", "cat"]


@pytest.mark.parametrize("stems", [("n01440764", "n01443537"), ("ant", "bee"), ("s-00", "s-01")])
def test_a_tar_for_each_class(tmp_path, stems):
    for stem in stems:
        tar_of(tmp_path / f"{stem}.tar", numbered(f"{stem}_%d.png", PNGS[:2]))
    notes = " ".join(fmtbench.open(tmp_path).notes)
    assert ("--fields label=__file__" in notes) == (stems[0] != "s-00")
    dataset = fmtbench.open(tmp_path, fields="label=__file__")
    assert (dataset.classes, dataset.labels.tolist()) == ([*stems], [0, 0, 1, 1])


def test_a_lone_value_in_a_pickled_batch_is_counted(tmp_path):
    batch = {"images": PIXELS, "labels": LABELS, "mean": 0.5}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(batch))
    assert "1 item ('mean')" in " ".join(fmtbench.open(tmp_path / "a.pkl").notes)


def test_a_tar_with_a_label_and_every_file_twice(tmp_path):
    for name in ("ant", "bee"):
        (tmp_path / "all" / name).mkdir(parents=True)
        (tmp_path / "all" / name / "1.png").write_bytes(PNGS[0])
    subprocess.run(["tar", "-V", "mine", "-cf", "a.tar", "all", "all"], cwd=tmp_path, check=True)
    assert fmtbench.open(tmp_path / "a.tar").labels.tolist() == [0, 1]


def test_images_that_are_numbered_after_a_dot(tmp_path):
    assert len(fmtbench.open(tar_of(tmp_path / "a.tar", numbered("cat.%d.png", PNGS)))) == COUNT


def test_tars_that_were_joined(tmp_path):
    whole = WRITERS["tar"][0](tmp_path / "a.tar").read_bytes()
    (tmp_path / "a.tar").write_bytes(whole * 2)
    assert "joined end to end" in refusal(tmp_path / "a.tar")
    for name in ("ant", "bee"):
        tar_of(tmp_path / name, {f"{name}/1.png": PNGS[0], f"{name}2/1.png": PNGS[0]})
    (tmp_path / "b.tar").write_bytes(b"".join((tmp_path / n).read_bytes() for n in ("ant", "bee")))
    assert "joined end to end" in refusal(tmp_path / "b.tar")


@pytest.mark.parametrize("option", ["--format=v7", "--format=pax", "--xz", "--bzip2"])
def test_shards_that_tar_wrote(tmp_path, option):
    members = numbered("%02d.png", PNGS) | numbered("%02d.cls", DIGITS)
    for name, data in members.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "in").mkdir()
    if option.startswith("--format"):
        subprocess.run(["tar", option, "-cf", "in/a", *sorted(members)], cwd=tmp_path, check=True)
    else:
        tar_of(
            tmp_path / "in/a",
            dict(sorted(members.items())),
            f"w:{option[2:4]}".replace("bz", "bz2"),
        )
    assert_read(tmp_path / "in")
    assert_read(tmp_path / "in/a")


def tiff(values, **options):
    tifffile.imwrite(stream := io.BytesIO(), values, photometric="minisblack", **options)
    return stream.getvalue()


@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": ">"}], ids=["plain", "big"])
def test_the_pages_of_a_tiff_in_a_shard(tmp_path, options):
    stacks = np.arange(2 * 800, dtype=np.uint16).reshape(2, 10, 8, 10)
    samples = [{"tif": tiff(stack, **options), "cls": b"1"} for stack in stacks]
    path = write_tar(tmp_path / "a.tar", samples)
    fmtbench.convert(path, tmp_path / "out", formats="hdf5", keep_order=True, workers=1)
    for dataset in (fmtbench.open(path), fmtbench.open(tmp_path / "out/hdf5")):
        assert np.array_equal([sample["image"] for sample in dataset], stacks)
    path = write_tar(tmp_path / "b.tar", [{"png": PNGS[0], "cls": b"1"}] * 2 + samples[:1])
    with pytest.raises(fmtbench.SourceError, match=r"dir/0002.*--mode bands"):
        fmtbench.open(path)[2]


@pytest.mark.parametrize("first", [0, 1], ids=["pages", "a thumbnail"])
def test_pages_that_hang_below_another(tmp_path, first):
    pages = PIXELS[:3, ..., 0]
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(pages[0][:: 1 + first], subifds=2, subfiletype=first)
        file.write(pages[1])
        file.write(pages[2])
    assert np.array_equal(fmtbench.open(tmp_path)[0]["image"], pages[first:])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("cifarTrain.h5 cifarTest.h5", "train test"),
        ("CIFARTrainSet.h5 CIFARValidSet.h5", "train val"),
        ("cifartrain.h5 cifartest.h5", "train test"),
        ("MNIST_TRAIN1.h5 mnist10test.h5", "train test"),
        ("mnist_tr.h5 mnist_te.h5", "train test"),
        ("trn.h5 val.h5 tst.h5", "train val test"),
        ("trainval.h5 test.h5", "train test"),
        ("dev.h5 eval.h5", "dev eval"),
        ("train_test_split_train.h5 train_test_split_test.h5", "train test"),
        ("latest_1.h5 latest_2.h5 other.h5", "- - -"),
        ("interval.h5 b.h5", "- -"),
    ],
)
def test_the_spellings_of_splits(names, expected):
    assert [split or "-" for split in splits_of(names.split())] == expected.split()


def test_splits_are_never_merged_unsaid(tmp_path):
    for name in ("cifarTrain.h5", "cifarTest.h5"):
        write_hdf5(tmp_path / name, {"data": PIXELS})
    assert f"splits train, test. Open one, such as {tmp_path}/cifarTrain.h5" in refusal(tmp_path)
    assert f"Open one, such as {tmp_path}/cifarTrain.h5" in refusal(tmp_path / "*.h5")


def test_a_sound_file_of_another_kind_is_called_what_it_is(tmp_path):
    whole = write_hdf5(tmp_path / "a1", {"data": PIXELS}).read_bytes()
    for data, words in [
        (gzip.compress(whole), "compressed with gzip"),
        (b"\x28\xb5\x2f\xfd\0\0", "compressed with zstd"),
        (b"MATLAB 5.0 MAT-file\0", "-v7.3"),
    ]:
        (tmp_path / "a2").write_bytes(data)
        assert words in refusal(tmp_path / "a2") and words in refusal(tmp_path)


def test_images_labels_and_masks_in_files_of_their_own(tmp_path):
    write_hdf5(tmp_path / "split_train_x.h5", {"x": PIXELS})
    write_hdf5(tmp_path / "split_train_y.h5", {"y": LABELS.astype("u1").reshape(-1, 1, 1, 1)})
    for path in (tmp_path, tmp_path / "split_train_x.h5", tmp_path / "*.h5"):
        assert_read(path)
    masks = np.arange(COUNT * 80).reshape(COUNT, 8, 10)
    write_hdf5(tmp_path / "split_train_mask.h5", {"x": masks})
    for reader in ("direct", "library"):
        assert np.array_equal([s["mask"] for s in fmtbench.open(tmp_path, reader)], masks)
    write_hdf5(tmp_path / "split_train_y.h5", {"y": LABELS[1:]})
    assert "12 samples, and 11 values" in refusal(tmp_path)


def test_the_pairs_of_face_verification(tmp_path):
    (tmp_path / "lfw.bin").write_bytes(pickle.dumps((PNGS, [True, False] * 3)))
    dataset = fmtbench.open(tmp_path / "lfw.bin")
    assert dataset.labels.tolist() == [1, 0] * 3
    assert np.array_equal([dataset[1]["image"], dataset[1]["image2"]], PLANES[2:4])


@pytest.mark.parametrize("values", [PIXELS[0], PIXELS[0].astype("f4")], ids=["rgb", "bands"])
def test_gdals_mask_of_valid_pixels_is_no_band(tmp_path, values):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(values, photometric="rgb", metadata=None)
        file.write(np.ones((8, 10), bool), photometric="mask", subfiletype=4, metadata=None)
    theirs = tifffile.imread(tmp_path / "a.tif").transpose(2, 0, 1)
    assert np.array_equal(fmtbench.open(tmp_path)[0]["image"], theirs)
