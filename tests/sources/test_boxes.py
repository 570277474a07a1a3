import csv
import json
import re

import numpy as np
import pytest
import torch
from helpers import make_coco, picture, save
from PIL import Image

import fmtbench
from fmtbench.sources.annotations import voc
from fmtbench.transforms import (
    Apply,
    CenterCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)

# Each is painted in a channel of its own, which is its label. So the pixels say where it is.
BOXES = [[[8, 4, 24, 20], [40, 24, 64, 48]], [], [[4, 28, 20, 44], [16, 8, 48, 32], [0, 0, 8, 8]]]
NAMES = ["zebra", "ant", "bee"]


def painted(boxes):
    pixels = np.zeros((48, 64, 3), np.uint8)
    for channel, (x1, y1, x2, y2) in enumerate(boxes):
        pixels[y1:y2, x1:x2, channel] = 255
    return Image.fromarray(pixels)


def assert_on_their_objects(image, boxes, labels, tolerance=1.01, **others):
    assert (boxes.dtype, labels.dtype, boxes.shape) == (
        torch.float32,
        torch.int64,
        (len(labels), 4),
    )
    found = dict(zip(labels.tolist(), boxes.tolist(), strict=True))
    for channel, plane in enumerate(image):
        rows, columns = torch.nonzero(plane > 127, as_tuple=True)
        x1, y1, x2, y2 = found.get(channel, (0, 0, 9, 9))
        # Antialiasing makes a sliver too faint to measure.
        if min(x2 - x1, y2 - y1) <= tolerance:
            assert min(x2 - x1, y2 - y1) > 0
        elif len(rows):
            seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(found[channel], seen, atol=tolerance, rtol=0)
        else:
            assert channel not in found


@pytest.fixture
def coco(tmp_path):
    return make_coco(tmp_path / "coco", BOXES, [*map(painted, BOXES)])


def write_voc(root, boxes=BOXES):
    (root / "Annotations").mkdir(parents=True)
    for number, own in enumerate(boxes):
        save(root / f"JPEGImages/{number}.png", painted(own))
        objects = "".join(
            f"<object><name>{name}</name><difficult>1</difficult><bndbox><xmax>{x2}</xmax>"
            f"<xmin>{x1}</xmin><ymin>{y1}.0</ymin><ymax>{y2}</ymax></bndbox>"
            "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part></object>"
            for name, (x1, y1, x2, y2) in zip(NAMES, own, strict=False)
        )
        size = "<size><width>64</width><height>48</height></size>"
        (root / f"Annotations/{number}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    return root


def write_yolo(root, splits=("train",)):
    for split in splits:
        (root / split / "labels").mkdir(parents=True)
        for number, own in enumerate(BOXES):
            save(root / split / f"images/{number}.png", painted(own))
            lines = [
                f"{label} {(x1 + x2) / 128} {(y1 + y2) / 96} {(x2 - x1) / 64} {(y2 - y1) / 48}\n"
                for label, (x1, y1, x2, y2) in enumerate(own)
            ]
            if lines:
                (root / split / f"labels/{number}.txt").write_text("".join(lines))
    places = "".join(f"{split}: ../{split}/images\n" for split in splits)
    (root / "data.yaml").write_text(f"path: /elsewhere\n{places}names: {NAMES}\ndownload: exit 1\n")
    return root / "data.yaml"


def write_table(root):
    lines = ["filename,cell_type,xmin,xmax,ymin,ymax"]
    for number, own in enumerate(BOXES):
        save(root / f"images/deep/{number}.png", painted(own))
        rows = zip(NAMES, own, strict=False)
        lines += [f"{number}.png,{name},{x1},{x2},{y1},{y2}" for name, (x1, y1, x2, y2) in rows]
        lines += [f"{number}.png,,,,,"] * (not own)
    (root / "boxes.csv").write_text("\n".join(lines))
    return root / "boxes.csv"


def assert_the_boxes(dataset):
    assert len(dataset) == len(BOXES)
    for sample, expected in zip(dataset, BOXES, strict=True):
        np.testing.assert_allclose(sample["boxes"], np.reshape(expected, (-1, 4)), atol=1e-4)
        assert [dataset.classes[label] for label in sample["labels"]] == NAMES[: len(expected)]


def test_every_kind_of_annotation_gives_the_same(coco, tmp_path):
    ordered = [coco, write_yolo(tmp_path / "yolo"), tmp_path / "yolo"]
    fmtbench.convert(coco.parents[1], tmp_path / "out", formats="hdf5", keep_order=True)
    for source in (*ordered, tmp_path / "out/val2017/hdf5"):
        assert_the_boxes(fmtbench.open(source))
        assert fmtbench.open(source).classes == NAMES
    pascal = fmtbench.open(write_voc(tmp_path / "voc"))
    assert_the_boxes(pascal)
    assert (pascal.classes, "difficult (5), part (5)" in pascal.notes[0]) == (sorted(NAMES), True)
    for path in (tmp_path / "voc/Annotations").iterdir():
        path.rename(tmp_path / "voc/JPEGImages" / path.name)
    assert_the_boxes(fmtbench.open(tmp_path / "voc/JPEGImages"))
    assert_the_boxes(fmtbench.open(write_table(tmp_path / "table"), columns="boxes:boxes"))
    assert_the_boxes(fmtbench.open(coco, classes=["bee", "cat", "ant", "zebra"]))


def test_a_table_has_a_sample_for_each_row_unless_asked(tmp_path):
    save(tmp_path / "a.png", picture(0))
    (tmp_path / "t.csv").write_text("file,class,x,y,w,h\na.png,1,2,4,8,8\na.png,2,4,4,8,8\n")
    rows = fmtbench.open(tmp_path / "t.csv", size=8)
    assert (len(rows), rows[0]["label"], rows[0]["boxes"].tolist()[0][::2]) == (2, 1, [0.5, 2.5])
    assert "--columns boxes:boxes" in rows.notes[0]
    (tmp_path / "bare.txt").write_text("a.png 1 2 4 8 8\na.png 2 4 4 8 8\n")
    for name, columns in (("t.csv", "boxes:boxes"), ("bare.txt", "label:int64,boxes:xywh")):
        [sample] = fmtbench.open(tmp_path / name, columns=columns)
        assert sample["boxes"].tolist() == [[2, 4, 10, 12], [4, 4, 12, 12]]
        assert sample["labels"].tolist() == [1, 2]


def test_splits(tmp_path):
    yaml, pascal = write_yolo(tmp_path / "yolo", ("train", "val")), write_voc(tmp_path / "voc")
    (pascal / "ImageSets/Main").mkdir(parents=True)
    for name, stems in (("train", "0\n1\n"), ("val", "2\n"), ("trainval", "0\n1\n2\n")):
        (pascal / f"ImageSets/Main/{name}.txt").write_text(stems)
    for number, (source, counts) in enumerate([(yaml, [3, 3]), (pascal, [2, 1])]):
        with pytest.raises(fmtbench.SourceError, match="holds the splits train, val"):
            fmtbench.open(source)
        splits = [fmtbench.open(source / split) for split in ("train", "val")]
        assert [*map(len, splits)] == counts
        assert splits[0].classes == splits[1].classes
        result = fmtbench.convert(source, tmp_path / str(number), formats="hdf5")
        assert [*result.datasets] == ["train/hdf5", "val/hdf5"]


def test_what_is_not_carried_over_is_named(coco, tmp_path):
    document = json.loads(coco.read_text())
    document["annotations"][0] |= {"segmentation": [[8, 4, 24, 4, 24, 20]], "iscrowd": 0}
    coco.write_text(json.dumps(document), "utf-16")
    note, _ = fmtbench.convert(coco, tmp_path / "out", formats="hdf5").notes
    assert note.endswith("polygons and masks (1).")
    yaml = write_yolo(tmp_path / "yolo")
    (yaml.parent / "train/labels/1.txt").write_text("1 0.25 0.5 0.5 0.25 0.75 1\n")
    assert fmtbench.open(yaml)[1]["boxes"].tolist() == [[16, 12, 48, 48]]
    assert "polygons" in fmtbench.open(yaml).notes[0]


def test_cocos_captions(coco):
    document = json.loads(coco.read_text())
    pairs = [(102, "c"), (100, "a"), (100, "b")]
    document["annotations"] = [{"image_id": id_, "caption": text} for id_, text in pairs]
    coco.write_text(json.dumps(document))
    dataset = fmtbench.open(coco)
    assert (dataset.keys, [s["text"] for s in dataset]) == (["0.png", "0.png", "2.png"], [*"abc"])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_turn_with_their_image(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = make_coco(tmp_path, BOXES[2:], [painted(BOXES[2])], exif=exif)
    [sample] = fmtbench.open(path, drawn_on="stored")
    assert_on_their_objects(**sample, tolerance=0)
    assert_on_their_objects(**fmtbench.open(path, size=(20, 30), fit="crop", drawn_on="stored")[0])
    if orientation >= 5:  # A size that is the upright one says that the boxes are too.
        document = json.loads(path.read_text())
        document["images"][0] |= {"width": 48, "height": 64}
        document["annotations"] = document["annotations"][:1]
        path.write_text(json.dumps(document))
        assert fmtbench.open(path)[0]["boxes"].tolist() == BOXES[2][:1]


@pytest.mark.parametrize("encoding", ["raw", "original"])
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad", "shorter"])
def test_boxes_follow_the_size_and_the_fit(coco, tmp_path, cli, fit, encoding):
    settings = {"formats": "lmdb", "keep_order": True}
    fmtbench.convert(coco, tmp_path / "a", size=36, fit=fit, encoding=encoding, **settings)
    fmtbench.convert(tmp_path / "a/lmdb", tmp_path / "b", size=(40, 12), fit="crop", **settings)
    stored = fmtbench.open(tmp_path / "a/lmdb")
    for sample in (*stored, *fmtbench.open(tmp_path / "b/lmdb")):
        assert_on_their_objects(**sample)
    torch.testing.assert_close([*fmtbench.open(coco, size=36, fit=fit)], [*stored], rtol=0, atol=0)
    assert cli("verify", tmp_path / "a", "--source", coco).status == 0


STEPS = [
    RandomVerticalFlip(),
    RandomResizedCrop((40, 56), scale=(0.3, 1)),
    RandomHorizontalFlip(),
    Resize((60, 50), fit="pad"),
    CenterCrop((44, 54)),
    RandomVerticalFlip(),
]


@pytest.mark.parametrize(
    "settings",
    [
        {"transform": STEPS, "workers": 1, "executor": "process"},
        {"transform": [Apply(torch.clone), *STEPS]},
        {"transform": lambda sample, rng: STEPS[1](STEPS[2](sample, rng), rng)},
        {"transform": STEPS, "size": (40, 50), "reuse": fmtbench.Reuse(2, cache="decoded")},
        {
            "transform": STEPS,
            "reuse": fmtbench.Reuse(2, cache="encoded"),
            "rank": 1,
            "world_size": 2,
        },
    ],
    ids=["fused", "by sample", "by hand", "decoded ring", "encoded ring"],
)
def test_boxes_follow_every_transform(coco, tmp_path, settings):
    fmtbench.convert(coco, tmp_path / "out", formats="hdf5", size=(48, 64))
    dataset = fmtbench.concat([fmtbench.open(tmp_path / "out/hdf5"), fmtbench.open(coco)] * 8)
    stored = kept = 0
    for batch in fmtbench.Loader(dataset, 4, **{"workers": 0} | settings):
        assert isinstance(batch["boxes"], list)
        for each in zip(batch["image"], batch["boxes"], batch["labels"], strict=True):
            assert_on_their_objects(*each, tolerance=1.5)
        kept += sum(map(len, batch["labels"]))
        stored += sum(len(dataset[index]["labels"]) for index in batch["index"])
    assert 0 < kept < stored


def test_changing_a_batch_leaves_the_next_use_alone(coco):
    reuse = fmtbench.Reuse(3, cache="decoded")
    for batch in fmtbench.Loader(fmtbench.open(coco), 1, reuse=reuse, workers=0):
        assert batch["boxes"][0].tolist() == BOXES[batch["index"]]
        batch["boxes"][0].zero_()


def test_classes_are_merged_by_name(coco, tmp_path):
    sources = [coco, write_voc(tmp_path / "voc")]
    fmtbench.convert(sources, tmp_path / "out", formats="hdf5", keep_order=True)
    joined = fmtbench.concat([*map(fmtbench.open, sources)])
    for dataset in (joined, fmtbench.open(tmp_path / "out/hdf5")):
        assert_the_boxes(fmtbench.subset(dataset, [0, 4, 2]))
        assert_the_boxes(fmtbench.subset(dataset, [3, 1, 5]))
    with pytest.raises(fmtbench.UsageError, match=r"fmtbench\.subset"):
        list(fmtbench.Loader(torch.utils.data.Subset(joined, [0]), workers=0))


def assert_fails_and_skips(source, out, message, count=2, **options):
    with pytest.raises(fmtbench.SourceError, match=message):
        fmtbench.convert(source, out, formats="hdf5", workers=1, **options)
    result = fmtbench.convert(source, out, formats="hdf5", workers=1, on_error="skip", **options)
    assert (result.count, len(result.skipped)) == (count, 1)
    assert re.search(message, result.skipped_list.read_text())


@pytest.mark.parametrize(
    ("change", "message", "count"),
    [
        ({"bbox": [4, 4, -2, 9]}, "annotation 2: its box, .4, 4, -2, 9., has no size", 2),
        ({"bbox": [4, 4, float("nan"), 9]}, "annotation 2: .* is not four numbers", 2),
        ({"bbox": "4 49"}, "annotation 2: .* is not four numbers", 2),
        ({"bbox": [70, 4, 5, 9]}, "image 0.png: its box .70.* lies outside it", 2),
        ({"category_id": 4}, "annotation 2: no category has its category_id, 4", 2),
    ],
    ids=range(5),
)
def test_a_bad_record_of_coco(coco, tmp_path, change, message, count):
    document = json.loads(coco.read_text())
    document["annotations"][1] |= change
    coco.write_text(json.dumps(document))
    assert_fails_and_skips(coco, tmp_path / "out", f"val2017.json, {message}", count)


def test_an_image_of_another_size_and_a_box_over_the_edge(tmp_path):
    path = make_coco(tmp_path / "in", [[[-3, 2, 40, 9]], [[1, 1, 2, 2]]])
    save(tmp_path / "in/val2017/1.png", picture(0, 12, 16))
    assert_fails_and_skips(path, tmp_path / "out", "16 pixels wide and 12 high.*32 and 24", 1)
    assert fmtbench.open(tmp_path / "out/hdf5")[0]["boxes"].tolist() == [[0, 2, 32, 9]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<annotation><object>", "cannot read it as XML"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "1.xml">]><annotation>&e;</annotation>', "DOCTYPE"),
        ("<annotation>" + " " * voc.MOST_BYTES, "the limit for such a file is 4 MiB"),
        ("<annotation><object><name>a</name></object></annotation>", "object 1: .*four numbers"),
    ],
    ids=range(4),
)
def test_a_bad_file_of_voc(tmp_path, content, message):
    (write_voc(tmp_path / "in") / "Annotations/0.xml").write_text(content)
    assert_fails_and_skips(tmp_path / "in", tmp_path / "out", rf"0\.xml.*{message}")


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("0", "3 0.5 0.5 0.1 0.1", "line 2: its class is 3, and `names` has 3"),
        ("0", "0 20 20 5 5", "line 2: its numbers are not shares"),
        ("0", "0 0.5 0.5 0 0.1", "line 2: .* has no size"),
        ("0", "ant 0.5 0.5 0.1 0.1", "line 2: .* is not all numbers"),
        ("9", "0 0.5 0.5 0.1 0.1", "there is no image named '9'"),
    ],
    ids=range(5),
)
def test_a_bad_line_of_yolo(tmp_path, name, line, message):
    yaml = write_yolo(tmp_path / "in")
    (tmp_path / f"in/train/labels/{name}.txt").write_text(f"\n{line}\n")
    assert_fails_and_skips(yaml, tmp_path / "out", rf"{name}\.txt.*{message}", 2 + (name == "9"))


def test_a_bad_row_of_a_table(tmp_path):
    path, options = write_table(tmp_path / "in"), {"columns": "boxes:boxes"}
    message = "line 7: its class, 'bee', is not among --classes"
    assert_fails_and_skips(path, tmp_path / "a", message, classes=["ant", "zebra"], **options)
    path.write_text(path.read_text() + "\n9.png,ant,1,2,3,4")
    assert_fails_and_skips(path, tmp_path / "b", "line 8: there is no image '9.png'", 3, **options)
    path.write_text(path.read_text().replace("9.png,ant", "0.png,Ant"))
    with pytest.raises(fmtbench.SourceError, match="line 8: is 'Ant' the same class as 'ant'"):
        fmtbench.open(path, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"images": [{"id": 1', "not valid JSON.*line 1"),
        ("a.json", "[1, 2]", "not in COCO's layout"),
        ("a.json", '{"images": [{"id": 1}]}', r"images\[0\]: it needs an id and a file_name"),
        ("a.json", '{"images": [{"id": 1, "file_name": "x.jpg"}]}', "--root"),
        ("a.yaml", "train: [", "not valid YAML"),
        ("a.yaml", "train: .\nnames: {1: a}", "needs `names`"),
        ("a.yaml", "train: !!python/object/apply:os.getcwd [x]\nnames: [a]", "'x', which is not"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_read_at_all(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(fmtbench.SourceError, match=f"{name}.*{message}"):
        fmtbench.open(tmp_path / name)


def test_the_contact_sheet_draws_them(tmp_path, cli):
    path = make_coco(tmp_path, [[[16, 40, 100, 80]]], [Image.new("RGB", (128, 128))])
    assert "zebra" in cli("inspect", path, "--sheet", tmp_path / "sheet.png").out
    red = (np.asarray(Image.open(tmp_path / "sheet.png"))[3:, 3:] == (255, 0, 0)).all(2)
    assert red[40:80, [16, 99]].all()
    assert red[[40, 79], 16:100].all()


def test_appended_objects_keep_the_earlier_numbers(tmp_path):
    coco = make_coco(tmp_path / "coco", BOXES, [picture(number, 48, 64) for number in range(3)])
    fmtbench.convert(write_voc(tmp_path / "voc"), tmp_path / "other", formats="hdf5")
    for number, source in enumerate([tmp_path / "voc", tmp_path / "other/hdf5"]):
        for each in (coco, source):
            out = tmp_path / str(number)
            fmtbench.convert(each, out, formats="parquet", keep_order=True, append=True)
        dataset = fmtbench.open(out / "parquet")
        assert dataset.classes == NAMES
        assert_the_boxes(fmtbench.subset(dataset, [3, 4, 5]))


@pytest.mark.parametrize(
    "flags",
    [
        "--size 16 --encoding raw --reader library",
        "--transform train:16 --size original --reader direct",
    ],
)
def test_a_run_measures_and_checks_them(coco, tmp_path, cli, flags):
    quick = "--format parquet --reuse 1 --storage ssd --repeats 1 --seconds 0.01 --shuffle block"
    result = cli("run", coco, *quick.split(), *flags.split(), "--out", tmp_path / "out")
    assert result.status == 0, result.out + result.err
    with open(tmp_path / "out/results.csv") as file:
        assert {row["status"] for row in csv.DictReader(file)} == {"ok"}
