"""What is particular to each tool's layout. test_splits.py reads the usual form of each."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from exports import BOX, CLASSES, WRITERS, YOLO_BOX, image, put, refusal, seen
from others import png
from pyarrow import parquet

import fmtbench

SPLITS = {"train": ["ant", "bee"], "valid": ["cat"]}
TRAIN, VALID = [(0, "ant"), (1, "bee")], [(2, "cat")]
NAMES = f"names: {CLASSES}\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "data.yaml",
            NAMES + "train: pets-1/train/images\nval: pets-1/valid/images\ntest: ../test/images",
        ),
        (
            "data.yaml",
            NAMES + "train: /content/pets/train/images\nval: C:\\pets\\valid\\images\ntest:",
        ),
        (
            "dataset.yaml",
            NAMES + "path: ../datasets/pets\ntrain: [train/images]\nvalidation: valid/images",
        ),
        ("pets.yml", json.dumps({"names": CLASSES, "train": "train", "val": "valid/images"})),
    ],
    ids=range(4),
)
def test_the_settings_of_ultralytics(tmp_path, name, text):
    WRITERS["Roboflow's YOLO"](tmp_path, SPLITS)
    (tmp_path / "data.yaml").unlink()
    put(tmp_path / name, text)
    np.save(tmp_path / "train/images/0.npy", np.zeros((8, 8, 3), np.uint8))
    put(tmp_path / "train/labels/1.txt", f"1 {YOLO_BOX}\n" * 2)
    assert "holds the splits train, val." in refusal(tmp_path)
    assert [seen(fmtbench.open(tmp_path / split)) for split in ("train", "val")] == [TRAIN, VALID]


def test_a_count_of_classes_and_a_split_that_is_not_there(tmp_path):
    WRITERS["Roboflow's YOLO"](tmp_path, SPLITS)
    path = put(tmp_path / "data.yaml", "nc: 3\ntrain: train/images\nval: gone/val/images")
    assert fmtbench.open(path / "train").classes == ["class_0", "class_1", "class_2"]
    assert "'gone/val/images', which is not there" in refusal(path / "val")
    assert "`nc: 2` and 3 names" in refusal(put(path, NAMES + "nc: 2\ntrain: train/images"))
    elsewhere = put(tmp_path / "a/b/c.yaml", NAMES + "train: train/images")
    assert "--root" in refusal(elsewhere)
    assert seen(fmtbench.open(elsewhere, root=tmp_path)) == TRAIN


def test_label_studio(tmp_path):
    WRITERS["YOLO with no settings"](tmp_path / "yolo", {"": SPLITS["train"]})
    put(tmp_path / "yolo/notes.json", '{"categories": [{"id": 0, "name": "ant"}]}')
    WRITERS["VOC"](tmp_path / "voc", {"": SPLITS["train"]})
    (tmp_path / "voc/JPEGImages").rename(tmp_path / "voc/images")
    rows = "".join(f'{n + 7},1,"{c}",{n + 7},"/data/upload/3/{n}.png",2.5\n' for n, c in TRAIN)
    table = put(
        tmp_path / "voc/a.csv", f"annotation_id,annotator,choice,id,image,lead_time\n{rows}"
    )
    for source in (tmp_path / "yolo", tmp_path / "yolo/images", tmp_path / "voc", table):
        assert seen(fmtbench.open(source)) == TRAIN
    tasks = put(tmp_path / "a.json", '[{"id": 1, "annotations": [], "data": {"image": "0.png"}}]')
    assert "Export the dataset as COCO" in refusal(tasks)
    (tmp_path / "yolo/classes.txt").unlink()
    assert "--classes" in refusal(tmp_path / "yolo")
    assert seen(fmtbench.open(tmp_path / "yolo", classes=CLASSES)) == TRAIN


def test_the_shapes_of_labelme(tmp_path):
    shapes = [
        {"label": "ant", "points": [[2, 2], [6, 3], [4, 4]]},
        {"label": "bee", "points": [[4, 4], [4, 6]], "shape_type": "circle"},
        {"label": "ant", "points": [[1, 1]], "shape_type": "point"},
    ]
    put(image(tmp_path / "0.png").with_suffix(".json"), json.dumps({"shapes": shapes}))
    dataset = fmtbench.open(tmp_path)
    assert dataset[0]["boxes"].tolist() == [BOX, [2, 2, 6, 6]]
    assert "shapes of the type point (1)" in dataset.notes[0]


def test_the_tags_of_cvat_are_labels(tmp_path):
    images = "".join(f'<image name="{n}.png"><tag label="{name}"/></image>' for n, name in TRAIN)
    put(tmp_path / "annotations.xml", f"<annotations><meta></meta>{images}</annotations>")
    for number, _ in TRAIN:
        image(tmp_path / f"images/{number}.png", number)
    assert (
        seen(fmtbench.open(tmp_path)) == seen(fmtbench.open(tmp_path / "annotations.xml")) == TRAIN
    )


def test_roboflows_several_classes_for_an_image(tmp_path):
    put(image(tmp_path / "0.png").with_name("_classes.csv"), "filename, ant, bee\n0.png, 1, 1\n")
    assert fmtbench.open(tmp_path)[0]["label"].tolist() == [1, 1]


def test_the_folders_of_img2dataset_are_no_classes(tmp_path):
    for shard in ("00000", "00001"):
        path = image(tmp_path / shard / f"{shard}0000.png")
        put(path.with_suffix(".txt"), "an ant"), put(path.with_suffix(".json"), '{"url": ""}')
        put(tmp_path / f"{shard}_stats.json", "{}")
        parquet.write_table(pa.table({"status": ["success"]}), tmp_path / f"{shard}.parquet")
    dataset = fmtbench.open(tmp_path)
    assert ([*dataset.fields], dataset.classes, dataset[1]["text"]) == (
        ["image", "text"],
        [],
        "an ant",
    )


def test_metadata_as_parquet(tmp_path):
    WRITERS["metadata in each"](tmp_path, {"": SPLITS["train"]})
    (tmp_path / "metadata.csv").unlink()
    table = pa.table({"file_name": ["0.png", "1.png"], "label": SPLITS["train"]})
    parquet.write_table(table, tmp_path / "metadata.parquet")
    assert seen(fmtbench.open(tmp_path)) == TRAIN


def test_the_attributes_of_celeba(tmp_path):
    shutil.copy(image(tmp_path / "img_align_celeba/1.png"), tmp_path / "img_align_celeba/2.png")
    headings = " ".join(f"Has_{chr(97 + n // 26)}{chr(97 + n % 26)}" for n in range(40))
    path = put(tmp_path / "list.txt", f"2\n{headings} \n1.png {' -1' * 40}\n2.png {'  1' * 40}\n")
    assert "--columns label=2:float32:40" in refusal(path)
    assert fmtbench.open(path, columns="label=2:float32:40")[1]["label"].tolist() == [1] * 40
    assert fmtbench.open(path, columns="label=Has_ab:int64").labels.tolist() == [-1, 1]


def masks_beside(folder, numbers):
    for number in numbers:
        image(folder / f"{number}.png", number)
        put(folder / f"{number}_mask.png", png(np.full((8, 8), number + 1, np.uint8)))


def shades(dataset):
    return [(int(sample["image"].max()), int(sample["mask"].max())) for sample in dataset]


@pytest.mark.parametrize("kind", ["Roboflow", "classes", "boxes"])
def test_masks_that_lie_beside_their_images(tmp_path, kind):
    source = tmp_path / "train"
    masks_beside(source / ("ant" * (kind == "classes")), [0, 1])
    masks_beside(source / ("bee" * (kind == "classes")), [2])
    if kind == "Roboflow":
        put(source / "_classes.csv", "Pixel Value, Class\n0, background\n1, ant")
    for number in range(3) if kind == "boxes" else ():
        put(source / f"{number}.txt", f"{number} {YOLO_BOX}")
        put(source / "classes.txt", "\n".join(CLASSES))
    dataset, pairs = fmtbench.open(source), [(0, 1), (1, 2), (2, 3)]
    more = {"Roboflow": [], "classes": ["label"], "boxes": ["boxes", "labels"]}[kind]
    assert (shades(dataset), {*dataset.fields}) == (pairs, {"image", "mask", *more})
    assert not any("image outside" in note for note in dataset.notes)
    fmtbench.convert(source, tmp_path / "out", formats="hdf5", workers=1)
    assert shades(fmtbench.open(tmp_path / "out/hdf5")) == pairs
    assert len(fmtbench.open(source, columns="image:image")) == 6
    if kind == "classes":
        assert len(fmtbench.ImageFolder(source)) == 6  # As torchvision's.


def test_a_name_that_only_ends_like_a_masks(tmp_path):
    masks_beside(tmp_path / "some", [0])
    for name in (*"12345678", "with_mask"):
        image(tmp_path / f"some/{name}.png")
    assert len(fmtbench.open(tmp_path / "some")) == 11
    masks_beside(tmp_path / "most", [0, 1])
    image(tmp_path / "most/2.png")
    assert "2_mask.png" in refusal(tmp_path / "most", fmtbench.convert, out=tmp_path / "out")
    image(tmp_path / "most/0_gt.png")
    assert "0_gt.png and 0_mask.png" in refusal(tmp_path / "most")
    assert len(fmtbench.open(tmp_path / "most", columns="image:image")) == 6


@pytest.mark.parametrize("first", ["", "9.png,,,,,\n"])
def test_roboflows_boxes_with_no_header(tmp_path, first):
    for number in (0, 1, *[9] * bool(first)):
        image(tmp_path / f"{number}.png", number)
    put(tmp_path / "_annotations.csv", f"{first}0.png,2,2,6,4,ant\n1.png,2,2,6,4,bee\n")
    dataset = fmtbench.open(tmp_path)
    assert seen(fmtbench.subset(dataset, dataset.index_of(["0.png", "1.png"]))) == TRAIN
    assert len(dataset) == 2 + bool(first)
    put(tmp_path / "_annotations.csv", "file,cx,cy,w,h,class\n0.png,2,2,6,4,ant")
    assert "5 values" in refusal(tmp_path)


@pytest.mark.parametrize("suffix", ["", ".png"])
def test_a_list_that_lies_among_the_masks(tmp_path, suffix):
    """As that of the Oxford pets does."""
    for number, _ in TRAIN:
        image(tmp_path / f"images/a{number}.png", number)
        image(tmp_path / f"annotations/trimaps/a{number}.png", 9)
    path = put(tmp_path / "annotations/list.txt", f"a0{suffix} ant\na1{suffix} bee")
    assert "trimaps, which looks" in refusal(path) and "--root" in refusal(path)
    assert seen(fmtbench.open(path, root=tmp_path / "images")) == TRAIN
    masks = [(9, "ant"), (9, "bee")]
    assert seen(fmtbench.open(path, root=tmp_path / "annotations/trimaps")) == masks
    assert seen(fmtbench.open(put(path, "trimaps/a0.png ant\ntrimaps/a1.png bee"))) == masks
