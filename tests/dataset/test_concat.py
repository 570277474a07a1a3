"""The classes of datasets that are joined, and their open files."""

import os
import resource
from unicodedata import normalize

import numpy as np
import psutil
import pytest
import torch

import fmtbench


class Labelled(list):
    """A sample for each label, with an image that is too large for the index."""

    def __init__(self, classes, labels, name="label"):
        super().__init__({"image": np.zeros((8, 8, 3), np.uint8), name: each} for each in labels)
        self.classes = classes


@pytest.fixture
def stored(tmp_path):
    def convert(dataset, **settings):
        out = tmp_path / str(len(os.listdir(tmp_path)))
        fmtbench.convert(
            dataset, out, formats="hdf5", encoding="raw", keep_order=True, workers=1, **settings
        )
        return fmtbench.open(out / "hdf5")

    return convert


def names_of(dataset):
    """By every way to a label."""
    loader = fmtbench.Loader(
        dataset, shuffle=False, workers=0, cache=fmtbench.Cache(), device="cpu"
    )
    labels = [int(label) for label in dataset.labels]
    assert [int(sample["label"]) for sample in dataset] == labels
    for _ in range(2):
        assert torch.cat([batch["label"] for batch in loader]).tolist() == labels
    return [
        dataset.classes[label] if 0 <= label < len(dataset.classes) else label for label in labels
    ]


@pytest.mark.parametrize(
    ("dtype", "count"), [("uint8", 200), ("int8", 100), ("bool", 2), ("float16", 1500)]
)
@pytest.mark.parametrize("converted", [True, False])
def test_labels_widen_to_hold_the_merged_classes(stored, dtype, count, converted):
    labels = np.array([0, count - 1], dtype)
    members = [Labelled([f"{side}{n:04d}" for n in range(count)], labels) for side in "ab"]
    whole = fmtbench.concat([*map(stored, members)] if converted else members)
    assert names_of(whole) == [f"{side}{n:04d}" for side in "ab" for n in (0, count - 1)]


def test_labels_that_fit_keep_their_dtype(stored):
    whole = fmtbench.concat([stored(Labelled([n], np.zeros(1, np.int8))) for n in "ab"])
    assert (whole.labels.dtype, whole.fields["label"].dtype) == (np.int8, "int8")


@pytest.mark.parametrize("more", [[], ["ant"]])
def test_an_accent_is_one_class_however_it_is_spelled(more):
    composed, decomposed = (normalize(form, "été") for form in ("NFC", "NFD"))
    members = Labelled([composed, "bee"], [0, 1]), Labelled([decomposed, "bee", *more], [0, 1])
    whole = fmtbench.concat(members)
    assert len(whole.classes) == 2 + len(more)
    assert [normalize("NFC", name) for name in names_of(whole)] == [composed, "bee"] * 2


def test_a_label_that_is_no_class_does_not_become_one(stored):
    other = stored(Labelled(["a", "b"], [1]))
    assert names_of(fmtbench.concat([stored(Labelled(["z"], [0, -1, 255])), other])) == [
        "z",
        -1,
        255,
        "b",
    ]
    with pytest.raises(fmtbench.UsageError, match="label 1, which is none of its 1 classes"):
        fmtbench.concat([stored(Labelled(["z"], [1])), other])[0]


@pytest.mark.parametrize(("name", "value"), [("label", np.array([0, 1])), ("target", 1)])
def test_classes_are_not_merged_where_no_label_can_follow(stored, name, value):
    members = [stored(Labelled([*classes], [value], name)) for classes in ("ab", "bc")]
    with pytest.raises(fmtbench.UsageError, match="same --classes"):
        fmtbench.concat(members)


def test_an_append_does_not_wrap_labels_round(stored):
    first = stored(Labelled([f"a{n}" for n in range(256)], np.zeros(1, np.uint8)))
    with pytest.raises(fmtbench.UsageError, match="uint8, which cannot hold the class 256"):
        fmtbench.convert(Labelled(["b"], np.zeros(2, np.uint8)), first.path.parent, append=True)


@pytest.mark.parametrize("reader", ["direct", "library"])
def test_all_datasets_have_one_budget_of_open_files(many, reader):
    before, limits = psutil.Process().num_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)
    members = [
        fmtbench.subset(fmtbench.open(many / "hdf5", reader), range(0, 1000, 100))
        for _ in range(12)
    ]
    whole = fmtbench.concat(members)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 100, limits[1]))
    try:
        for _ in range(2):
            assert [sample["label"] for sample in whole] == whole.labels.tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        whole.close()


def test_numbers_are_not_taken_for_named_classes(photos, tmp_path):
    (tmp_path / "t.txt").write_text(f"{photos}/ant/0000.png 0\n{photos}/bee/0001.jpg 1\n")
    with pytest.raises(fmtbench.UsageError, match=r"names its classes, and .* numbers them"):
        fmtbench.concat([fmtbench.open(photos), fmtbench.open(tmp_path / "t.txt")])
