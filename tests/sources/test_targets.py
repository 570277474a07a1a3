"""Columns that hold boxes or class ids are known as such, so that resizing keeps them right."""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
import webdataset
from helpers import picture, save
from PIL import Image
from pyarrow import parquet

import fmtbench
from fmtbench import transforms

HALF = {"size": (24, 32), "formats": "hdf5", "workers": 0}
BOXES = [[[40, 24, 60, 44], [2, 4, 20, 10]], [], [[8, 6, 30, 40]]]


def png(image):
    stream = io.BytesIO()
    image.save(stream, "PNG")
    return stream.getvalue()


def write_parquet(path, metadata=None, **columns):
    images = [{"bytes": png(picture(n, 48, 64)), "path": f"{n}.png"} for n in range(3)]
    table = pa.table({"image": images, **columns}, metadata=metadata)
    parquet.write_table(table, path, compression="none", use_dictionary=False)
    return path


def sized(boxes):
    return [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in boxes]


def assert_halved(source, out, boxes=BOXES, **options):
    fmtbench.convert(source, out, **HALF, **options)
    dataset = fmtbench.open(out / "hdf5")
    assert [(sample["boxes"] * 2).tolist() for sample in dataset] == boxes
    return dataset


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "path,label,xmin,ymin,xmax,ymax,age\na.png,cat,8,6,30,40,7\na.png,dog,,,,,7"),
        ("a.csv", "x,y,w,h,path,kind,age\n8,6,22,34,a.png,cat,7\n-1,-1,-1,-1,a.png,dog,7"),
        (
            "a.jsonl",
            '{"file_name": "a.png", "label": "cat", "x1": 8, "x2": 30, "y1": 6, "y2": 40}\n'
            '{"file_name": "a.png", "label": "dog", "x1": 0, "x2": 0, "y1": 0, "y2": 0}',
        ),
    ],
    ids=range(3),
)
def test_columns_headed_as_a_box_move_with_the_image(cli, tmp_path, name, content):
    save(tmp_path / "a.png", picture(0, 48, 64))
    (source := tmp_path / name).write_text(content)
    dataset = assert_halved(source, tmp_path / "out", [BOXES[2], []])
    assert (dataset.classes, dataset.labels.tolist()) == (["cat", "dog"], [0, 1])
    assert cli("verify", tmp_path / "out", "--source", source).status == 0
    assert cli("inspect", source, "--sheet", tmp_path / "sheet.png").status == 0
    flip = transforms.RandomHorizontalFlip(1)
    [batch] = fmtbench.Loader(fmtbench.open(source), 2, shuffle=False, transform=flip, workers=0)
    assert batch["boxes"][0].tolist() == [[34, 6, 56, 40]]


def test_points_and_columns_of_a_given_type_are_no_box(tmp_path):
    save(tmp_path / "a.png", picture(0))
    (source := tmp_path / "a.csv").write_text("path,label,x1,y1,x2,y2,x3,y3\na.png,0,9,9,2,2,5,5")
    assert fmtbench.open(source)[0]["values"].tolist() == [9, 9, 2, 2, 5, 5]
    source.write_text("path,label,x1,y1,x2,y2\na.png,0,1,,2,2")
    with pytest.raises(fmtbench.SourceError, match="line 2: its box lacks a number"):
        fmtbench.open(source)
    source.write_text("path,label,x1,y1,x2,y2\na.png,0,9,9,2,2")
    with pytest.raises(fmtbench.SourceError, match=r"line 2.*--columns values=3:float32:4"):
        fmtbench.open(source)
    assert fmtbench.open(source, columns="values=3:float32:4")[0]["values"].tolist() == [9, 9, 2, 2]


def test_a_dataset_that_has_them_as_numbers_is_appended_to_and_verified(cli, tmp_path):
    save(tmp_path / "a.png", picture(0))
    (source := tmp_path / "a.csv").write_text("path,label,xmin,ymin,xmax,ymax\na.png,0,1,2,3,4\n")
    out, columns = tmp_path / "out", "label:int64,values:float32:4"
    fmtbench.convert(source, out, formats="hdf5", columns=columns, workers=0)
    save(tmp_path / "b.png", picture(1))
    source.write_text(f"{source.read_text()}b.png,1,2,3,4,5")
    assert fmtbench.convert(source, out, append=True, workers=0).count == 1
    assert fmtbench.open(out / "hdf5")[1]["values"].tolist() == [2, 3, 4, 5]
    assert cli("verify", out, "--source", source).status == 0


@pytest.mark.parametrize("layout", [list, sized])
@pytest.mark.parametrize("boxes", [BOXES, [BOXES[0]] * 3], ids=["ragged", "alike"])
def test_the_objects_of_a_parquet_file(tmp_path, layout, boxes):
    objects = [
        {"bbox": layout(own), "category": [1, 0][: len(own)], "area": [9] * len(own)}
        for own in boxes
    ]
    label = {"feature": {"names": ["ant", "bee"], "_type": "ClassLabel"}, "_type": "List"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"objects": {"category": label}}}})}
    path = write_parquet(tmp_path / "a.parquet", metadata, objects=objects)
    dataset = assert_halved(path, tmp_path / "out", boxes)
    assert (dataset.classes, dataset[0]["labels"].tolist()) == (["ant", "bee"], [1, 0])
    assert [*dataset.fields] == ["image", "boxes", "labels"]
    for reader in ("direct", "library"):
        [batch] = fmtbench.Loader(
            fmtbench.open(path, reader), 3, shuffle=False, size=(24, 32), workers=0
        )
        assert [(each * 2).tolist() for each in batch["boxes"]] == boxes


def test_boxes_that_could_be_either_are_not_resized_without_the_option(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", objects=[{"bbox": [[2, 4, 20, 10]]}] * 3)
    assert "--fields boxes=objects/bbox" in fmtbench.open(path).notes[-1]
    for attempt in (
        lambda: fmtbench.convert(path, tmp_path / "out", **HALF),
        lambda: [*fmtbench.Loader(fmtbench.open(path), size=8, workers=0)],
    ):
        with pytest.raises(fmtbench.UsageError, match=r"would not move.*boxes=COLUMN"):
            attempt()
    plain = fmtbench.open(path, fields="bbox=objects/bbox")
    assert next(iter(fmtbench.Loader(plain, size=8, workers=0)))["bbox"].shape == (3, 1, 4)
    assert_halved(path, tmp_path / "a", [[[2, 4, 20, 10]]] * 3, fields="boxes=objects/bbox")
    assert_halved(path, tmp_path / "b", [[[2, 4, 22, 14]]] * 3, fields="xywh=objects/bbox")


def test_boxes_in_other_formats_and_python_datasets(tmp_path):
    images = [picture(number, 48, 64) for number in range(3)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"], file["bboxes"] = np.stack(images), np.array([BOXES[0]] * 3)
    assert_halved(tmp_path / "a.h5", tmp_path / "a", [BOXES[0]] * 3)
    with webdataset.TarWriter(str(tmp_path / "b.tar")) as tar:
        for number, (image, boxes) in enumerate(zip(images, BOXES, strict=True)):
            tar.write({"__key__": str(number), "png": image, "json": {"boxes": boxes}})
    assert_halved(tmp_path / "b.tar", tmp_path / "b")
    samples = [
        {"image": image, "boxes": torch.tensor(boxes), "labels": torch.arange(len(boxes))}
        for image, boxes in zip(images, BOXES, strict=True)
    ]
    assert assert_halved(samples, tmp_path / "c")[0]["labels"].tolist() == [0, 1]


@pytest.mark.parametrize("name", ["bbox", "keypoints", "boundingBox", "hand_kpts", "box2d"])
def test_other_coordinates_are_not_left_behind_by_a_resize(tmp_path, name):
    samples = [{"image": picture(0), name: np.array([9, 9, 4, 4])}]
    with pytest.raises(fmtbench.UsageError, match=f"{name} .* would not move"):
        fmtbench.convert(samples, tmp_path, **HALF)
    assert fmtbench.convert(samples, tmp_path, formats="hdf5", workers=0).count == 1


@pytest.mark.parametrize("name", ["annotation", "segmentation_map", "semantic_mask"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_class_ids_in_a_column_of_images_are_a_mask(tmp_path, name, dtype):
    most = np.iinfo(dtype).max
    mask = Image.fromarray(np.random.default_rng(0).choice([0, 7, most], (48, 64)).astype(dtype))
    path = write_parquet(tmp_path / "a.parquet", **{name: [{"bytes": png(mask)}] * 3})
    assert np.array_equal(fmtbench.open(path)[0][name], mask)
    for number, source in enumerate([path, [{"image": picture(0, 48, 64), name: mask}]]):
        fmtbench.convert(source, tmp_path / str(number), **HALF)
        ids = fmtbench.open(tmp_path / f"{number}/hdf5")[0][name].numpy()
        assert (ids.shape, np.unique(ids).tolist()) == ((24, 32), [0, 7, most])
