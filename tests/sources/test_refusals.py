"""A reading that is probably not meant is refused, and the advice in the refusal works."""

import json
import re

import numpy as np
import pytest
from exports import WRITERS, advised_path, class_folders, image, pixels, put, refusal, seen
from others import write_hdf5

import fmtbench

NAMES = ["ant", "bee", "ant", "bee"]
PAIRS = [*enumerate(NAMES)]


def flat(root):
    for number in range(4):
        image(root / f"{number}.png", number)
    return root


def options_in(message):
    return re.findall(r"--columns (\w[\w=:]+)", message)


def assert_no_labels(source, message):
    dataset = fmtbench.open(source, columns=options_in(message)[-1])
    assert ([*dataset.fields], len(dataset), dataset.classes) == (["image"], 4, [])


def listed(label):
    return lambda root: put(flat(root) / "a.txt", "".join(f"{n}.png {label}\n" for n in range(4)))


@pytest.mark.parametrize(
    ("write", "classes"),
    [
        (lambda root: flat(root / "cat").parent, ["cat"]),
        (listed(0), ["cat"]),
        (listed("cat"), ["cat"]),
        (listed(-1), None),
        (lambda r: write_hdf5(r / "a", {"x": [*map(pixels, range(4))], "y": [0] * 4}), ["cat"]),
    ],
)
def test_labels_that_are_all_the_same_or_missing(tmp_path, write, classes):
    message = refusal(source := write(tmp_path))
    assert "All 4 samples" in message and ("--classes" in message) == bool(classes)
    assert "All 4 samples" in refusal(source, fmtbench.ImageFolder)
    assert "All 4 samples" in refusal(source, fmtbench.convert, out=tmp_path / "out")
    assert_no_labels(source, message)
    if classes:
        assert fmtbench.open(source, classes=classes).labels.tolist() == [0] * 4


def test_a_folder_too_high(tmp_path):
    class_folders(tmp_path / "a", {"birds": NAMES})
    assert seen(fmtbench.open(advised_path(refusal(tmp_path / "a")))) == PAIRS
    class_folders(tmp_path / "b", {"images": NAMES})
    assert seen(fmtbench.open(tmp_path / "b")) == PAIRS


def test_an_image_folder_with_no_labels_must_be_asked_for(tmp_path):
    for root in (flat(tmp_path / "a"), flat(tmp_path / "b/images").parent):
        advice = re.search(r"use (fmtbench\..*)\.$", refusal(root, fmtbench.ImageFolder))[1]
        assert eval(advice).targets == [-1] * 4


@pytest.mark.parametrize(
    ("folder", "name", "line"),
    [
        ("", "labels.csv", "{}.png,{}"),
        ("train", "train.csv", "{},{}"),
        ("img_align_celeba", "identity_CelebA.txt", "{}.png {}"),
        ("images", "meta/all.jsonl", '{{"file_name": "../images/{}.png", "label": "{}"}}'),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_list_beside_the_images_that_was_not_used(tmp_path, folder, name, line):
    flat(tmp_path / folder)
    path = put(tmp_path / name, "\n".join(line.format(*pair) for pair in PAIRS))
    message = refusal(tmp_path)
    assert seen(fmtbench.open(re.search(r"and (\S+) looks as if", message)[1])) == PAIRS
    assert str(path) in refusal(tmp_path, fmtbench.ImageFolder)
    assert_no_labels(tmp_path, message)


@pytest.mark.parametrize(
    "files",
    [
        {f"{n}.json": '{"label": 1}' for n in range(4)},
        {f"boxes/{n}.txt": "0 .5 .5 .1 .1" for n in range(4)},
        {"imagelabels.mat": "MATLAB"},
        {"0.xml": "<annotation></annotation>"},
        {f"{n}.txt": "" for n in range(4)},
        {f"label_2/{n}.txt": "Car 0.0 0 -1.5 1 1 3 2" for n in range(4)},
    ],
    ids=range(6),
)
def test_other_files_that_look_like_labels(tmp_path, files):
    for name, text in files.items():
        put(flat(tmp_path) / name, text)
    assert_no_labels(tmp_path, refusal(tmp_path))


@pytest.mark.parametrize("count", [4, 127])
@pytest.mark.parametrize(
    "names",
    [
        "{n}_sat.jpg {n}_mask.png",
        "{n}.jpg {n}.png",
        "{c}/images/{n}.png {c}/masks/{n}.png",
        "{n}_json/img.png {n}_json/label.png {n}_json/label_viz.png",
    ],
)
def test_masks_that_would_be_samples(tmp_path, names, count):
    for number in range(count):
        for name in names.format(n=number, c=NAMES[number % 2]).split():
            image(tmp_path / name)
    message = refusal(tmp_path)
    assert "look like masks" in message
    dataset = fmtbench.open(tmp_path, columns=options_in(message)[-1])
    assert len(dataset) == count * len(names.split())


@pytest.mark.parametrize(
    "names",
    [
        "mask/{n}.png no_mask/{n}.png",
        "a/with_mask_{n}.png b/{n}.png",
        "a/{n}-with-mask.jpg a/augmented_{n}.jpg b/{n}.jpg",
    ],
)
def test_people_who_wear_masks_are_samples(tmp_path, names):
    for name in (name for number in range(4) for name in names.format(n=number).split()):
        image(tmp_path / name)
    dataset = fmtbench.open(tmp_path)
    assert ([*dataset.fields], len(dataset)) == (["image", "label"], 4 * len(names.split()))


def test_what_does_not_look_like_labels(tmp_path):
    put(flat(tmp_path) / "README.txt", "See 0.png and 1.png, for example.")
    put(tmp_path / "train.txt", "0.png\n1.png\n")
    put(tmp_path / "checksums.txt", "ab12  0.png\ncd34  1.png\n")
    assert len(fmtbench.open(tmp_path)) == 4


def test_arrays_with_their_labels_in_another_array(tmp_path):
    np.save(tmp_path / "train_x.npy", np.zeros((4, 8, 8)))
    np.save(tmp_path / "train_y.npy", np.zeros(4))
    assert "train_y.npy looks as if" in refusal(tmp_path)


def test_a_misnamed_folder_of_labels(tmp_path):
    WRITERS["Roboflow's YOLO"](tmp_path, {"train": NAMES, "val": ["cat"]})
    (tmp_path / "train/labels").rename(tmp_path / "train/label")
    old, new = re.search(r"Rename (\S+) to (\S+)\.$", refusal(tmp_path / "train")).groups()
    (tmp_path / old).rename(new)
    assert seen(fmtbench.open(tmp_path / "train")) == PAIRS


def test_annotations_that_are_empty_for_every_image(tmp_path):
    images = [{"id": number, "file_name": f"{number}.png"} for number in range(4)]
    path = put(flat(tmp_path) / "a.json", json.dumps({"images": images, "annotations": []}))
    texts = put(tmp_path / "a.csv", "path,caption\n" + "".join(f"{n}.png,\n" for n in range(4)))
    for source in (path, tmp_path, texts):
        assert "empty for every image" in refusal(source)
        assert_no_labels(source, refusal(source))


def test_a_list_with_no_heading_for_a_label(tmp_path):
    path = put(flat(tmp_path) / "a.csv", "path,x,y\n0.png,1,2.5\n1.png,3,4\n")
    samples = [fmtbench.open(path, columns=option)[0] for option in options_in(refusal(path))]
    found = [{n: np.asarray(v).tolist() for n, v in s.items() if n != "image"} for s in samples]
    assert found == [{"label": 1}, {"label": 2.5}, {"label": [1, 2.5]}, {"values": [1, 2.5]}]


@pytest.mark.parametrize("gap", [{}, {"label": None}])
@pytest.mark.parametrize("label", [3, "ant", None])
def test_json_lines_that_lack_a_label(tmp_path, gap, label):
    rows = [{"file_name": f"{n}.png"} | (gap if n else {"label": label}) for n in range(4)]
    path = put(flat(tmp_path) / "a.jsonl", "\n".join(map(json.dumps, rows)))
    message = refusal(path)
    assert f"line {1 if label is None else 2}: " in message
    if label == 3:
        assert fmtbench.open(path, columns="blank=-1").labels.tolist() == [3, -1, -1, -1]
    else:
        assert_no_labels(path, message)


def test_a_test_set_may_withhold_its_labels(tmp_path):
    WRITERS["Roboflow's YOLO"](tmp_path / "a", {"train": NAMES})
    flat(tmp_path / "a/test/images")
    put(tmp_path / "a/data.yaml", "train: train/images\ntest: ../test/images\nnc: 3")
    rows = [{"file_name": f"train/{n}.png", "label": name} for n, name in PAIRS]
    rows += [{"file_name": f"test/{n}.png"} for n in range(4)]
    put(tmp_path / "b/metadata.jsonl", "\n".join(map(json.dumps, rows)))
    flat(tmp_path / "b/train"), flat(tmp_path / "b/test")
    for root in "ab":
        assert [*fmtbench.open(tmp_path / root / "test").fields] == ["image"]
        assert len(fmtbench.open(tmp_path / root / "train").fields) > 1


def test_splits_beside_another_folder(tmp_path):
    WRITERS["COCO"](tmp_path, {"train2017": NAMES, "val2017": ["ant"]})
    flat(tmp_path / "unlabeled2017")
    assert seen(fmtbench.open(advised_path(refusal(tmp_path)))) == PAIRS


def test_python_shows_the_doubts(tmp_path):
    class_folders(tmp_path, {"a": ["Ant", "ant"]})
    for opener in (fmtbench.open, fmtbench.ImageFolder):
        with pytest.warns(match="differ only in case") as caught:
            opener(tmp_path / "a")
    path = put(flat(tmp_path) / "a.csv", "path,label,split\n0.png,0,train\n1.png,1,test")
    with pytest.warns(match="names the splits test, train") as caught:
        fmtbench.open(path)
    assert caught[0].filename == __file__
    for text, doubt in [("label,y,x\n0.png,0,1,2", "are y, x"), ("text,by\n0.png,a,b", "'by' was")]:
        with pytest.warns(match=doubt):
            fmtbench.open(put(path, f"path,{text}"))
