"""COCO as its tools export it, and what its evaluation needs."""

import json

import numpy as np
import pytest
from helpers import make_coco, picture, readers_of, save
from torchvision.transforms import v2

import fmtbench
from fmtbench.formats import EVERY_FORMAT
from fmtbench.transforms import Apply, CenterCrop, Views

# A cut to the middle 24x8 keeps the second box alone.
BOXES = [[[0, 0, 8, 8], [10, 4, 22, 20], [26, 0, 32, 8]], []]


def edited(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))
    return path


@pytest.fixture
def coco(tmp_path):
    def add(document):
        for number, each in enumerate(document["annotations"][:2]):
            each |= {"area": 30.5 + number, "iscrowd": number}

    return edited(make_coco(tmp_path / "coco", BOXES), add)


def objects(values, row=None):
    own = (
        values[name] if row is None else values[name][row] for name in ("labels", "area", "iscrowd")
    )
    return [each.tolist() for each in own]


def test_every_format_keeps_ids_areas_and_crowds(coco, tmp_path):
    names = [name for name in EVERY_FORMAT if name != "caffe"]
    fmtbench.convert(coco, tmp_path, formats=names, size=12, workers=1)
    fmtbench.convert(tmp_path / "hdf5", tmp_path / "again", formats="lmdb", workers=1)
    stored = [fmtbench.open(tmp_path / n, reader) for n in names for reader in readers_of(n)]
    for dataset in (fmtbench.open(coco), fmtbench.open(tmp_path / "again/lmdb"), *stored):
        assert objects(dataset[0]) == [[0, 1, 2], [30.5, 31.5, 48], [0, 1, 0]]
        assert [sample["image_id"] for sample in dataset] == [100, 101]
        assert dataset.category_ids == fmtbench.subset(dataset, [1]).category_ids == [3, 10, 25]
    renumbered = fmtbench.open(coco, classes=["bee", "cat", "ant", "zebra"])
    assert renumbered.category_ids == [25, None, 10, 3]


def test_they_go_with_the_boxes_that_a_crop_drops(coco):
    dataset, kept = fmtbench.open(coco), [[1], [31.5], [1]]
    theirs = v2.Compose([v2.CenterCrop((24, 8)), v2.SanitizeBoundingBoxes()])
    assert objects(fmtbench.open(coco, size=(24, 8), fit="crop")[0]) == kept
    for settings in (
        {"transform": CenterCrop((24, 8))},
        {"transform": Apply(theirs)},
        {"transform": Apply(v2.CenterCrop((24, 8)))},
        {"batch_transform": Apply(v2.CenterCrop((24, 8)))},
    ):
        [batch] = fmtbench.Loader(dataset, shuffle=False, workers=0, **settings)
        assert objects(batch, 0) == kept and batch["image_id"].tolist() == [100, 101]
    [batch] = fmtbench.Loader(
        dataset, 2, shuffle=False, workers=0, transform=Views(CenterCrop((24, 8)), [])
    )
    assert [view[0].tolist() for view in batch["iscrowd"]] == [[1], [0, 1, 0]]
    for fuse in (True, False):
        _, target = fmtbench.ImageFolder(dataset, transforms=theirs, fuse=fuse)[0]
        assert objects(target) == kept and target["image_id"] == 100
    _, target = fmtbench.ImageFolder(dataset, transforms=lambda *pair: theirs(*pair))[0]
    assert target["labels"].tolist() == [1] and "area" not in target


def test_other_boxes_join_a_dataset_from_coco_and_the_other_way_round(coco, tmp_path, cli):
    save(tmp_path / "t/a.png", picture(7))
    (table := tmp_path / "t/t.csv").write_text(
        "file,class,xmin,ymin,xmax,ymax\na.png,cat,1,1,5,4\n"
    )
    sources = [(coco, {}), (table, {"columns": "boxes:boxes"})]
    for name, order in (("a", sources), ("b", sources[::-1])):
        for source, options in (*order, *order):
            fmtbench.convert(
                source, tmp_path / name, formats="hdf5", append=True, workers=1, **options
            )
    first, second = (fmtbench.open(tmp_path / name / "hdf5") for name in "ab")
    assert (len(first), objects(first[2]), first[2]["image_id"]) == (3, [[3], [12], [0]], -1)
    assert first.category_ids == [3, 10, 25, None]
    assert (len(second), [*second.fields]) == (3, ["image", "boxes", "labels"])
    assert "has the fields" not in cli("verify", tmp_path / "b", "--source", coco).out
    [batch] = fmtbench.Loader(fmtbench.concat([first, second]), workers=0)
    assert [*batch] == ["image", "boxes", "labels", "index"]


def test_boxes_of_no_size_are_left_out_and_counted(coco, tmp_path):
    def spoil(document):
        first, second, third = document["annotations"]
        first["bbox"], second["image_id"] = [12.5, 3, 1.03, 0.0], 7
        document["annotations"].append(third | {"bbox": [30, 3, 1e-9, 5]})

    assert objects(fmtbench.open(edited(coco, spoil))[0]) == [[2], [48], [0]]
    result = fmtbench.convert(coco, tmp_path / "out", formats="hdf5", workers=1)
    left_out = {"box of no size": 2, "annotation of an image that is not listed": 1}
    assert (result.count, result.left_out) == (2, left_out)


def export(path, file_name, annotations, categories=((1, "cat"),), image_id=1):
    document = {
        "images": [{"id": image_id, "file_name": file_name, "width": 100, "height": 100}],
        "categories": [{"id": id_, "name": name} for id_, name in categories],
        "annotations": [{"image_id": image_id, "category_id": 1} | each for each in annotations],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document))
    return fmtbench.open(path)


def test_cvats_rotated_rectangles_and_polygons(tmp_path):
    save(tmp_path / "images/my_set/a.jpg", picture(0, 100, 100))
    box = {"bbox": [20, 45, 60, 10], "segmentation": []}
    turned = [box | {"attributes": {"rotation": angle}} for angle in (90, 0.0, 180, 30)]
    polygon = {"bbox": [], "segmentation": [[1, 2, 9, 3, 4, 8], [5, 5, 6, 6, 5, 11]]}
    [sample] = export(tmp_path / "annotations/instances_my_set.json", "a.jpg", [*turned, polygon])
    half = np.array([30 * 3**0.5 + 5, 30 + 5 * 3**0.5]) / 2
    expected = [[45, 20, 55, 80], *[[20, 45, 80, 55]] * 2, [*50 - half, *50 + half], [1, 2, 9, 11]]
    np.testing.assert_allclose(sample["boxes"], expected, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    ["images\\a.jpg", "images\\1/a.jpg", "..\\..\\media\\upload\\4\\a.jpg", "/data/upload/4/a.jpg"],
)
def test_label_studios_paths(tmp_path, name):
    save(tmp_path / "images/a.jpg", picture(0, 100, 100))
    dataset = export(
        tmp_path / "result.json", name, [{"bbox": [1, 1, 2, 2], "ignore": 0}], image_id=0
    )
    assert dataset[0]["boxes"].tolist() == [[1, 1, 3, 3]]


def test_roboflows_category_above_the_others_and_ids_that_are_text(tmp_path):
    save(tmp_path / "a.jpg", picture(0, 100, 100))
    path, box = tmp_path / "_annotations.coco.json", {"bbox": [1, 1, 2, 2]}
    categories = [(0, "cat"), (1, "cat"), (2, "dog")]
    dataset = export(path, "a.jpg", [box], categories, image_id="x1")
    assert (dataset.classes, dataset.category_ids) == (["cat", "dog"], [1, 2])
    assert dataset[0]["image_id"] == "x1"
    # pycocotools keeps apart two classes of one name.
    dataset = export(path, "a.jpg", [box, box | {"category_id": 0}], categories)
    assert (dataset.classes, dataset.category_ids) == (["cat (0)", "cat (1)", "dog"], [0, 1, 2])


def test_all_captions_of_an_image_make_one_sample(coco, tmp_path, cli):
    pairs = [(101, "c"), (100, 'a "猫"'), (100, "")]
    captions = [{"image_id": id_, "caption": text} for id_, text in pairs]
    edited(coco, lambda document: document.update(annotations=captions))
    names, expected = [name for name in EVERY_FORMAT if name != "caffe"], [['a "猫"', ""], ["c"]]
    fmtbench.convert(coco, tmp_path / "out", formats=names, captions="all", workers=1)
    fmtbench.convert(
        tmp_path / "out/zarr", tmp_path / "again", formats="hdf5", encoding="raw", workers=1
    )
    stored = [fmtbench.open(tmp_path / "out" / n, r) for n in names for r in readers_of(n)]
    source = fmtbench.open(coco, captions="all")
    for dataset in (source, fmtbench.open(tmp_path / "again/hdf5"), *stored):
        assert [sample["text"] for sample in dataset] == expected
    for settings in ({}, {"transform": CenterCrop(8)}, {"collate": fmtbench.Pad()}):
        [batch] = fmtbench.Loader(source, shuffle=False, workers=0, **settings)
        assert batch["text"] == expected
    [batch] = fmtbench.Loader(
        source, shuffle=False, workers=0, transform=lambda s, rng: s | {"text": s["text"][0]}
    )
    assert batch["text"] == [each[0] for each in expected]
    assert source.columns["image_id"].tolist() == [100, 101]
    assert cli("verify", tmp_path / "out/hdf5", "--source", coco).status == 0
    assert fmtbench.convert(coco, tmp_path / "out", formats="hdf5", append=True).count == 0


def test_rows_that_differ_in_more_than_captions_are_not_one_sample(tmp_path):
    save(tmp_path / "a.png", picture(0))
    (tmp_path / "t.csv").write_text("file,label,caption\na.png,0,one\na.png,1,two\n")
    with pytest.raises(fmtbench.SourceError, match=r"rows of 'a\.png' differ in their label"):
        fmtbench.open(tmp_path / "t.csv", captions="all")
    assert fmtbench.open(tmp_path / "t.csv", captions="all", columns="text:text")[0]["text"] == [
        "one",
        "two",
    ]
