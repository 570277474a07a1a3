"""Boxes against pycocotools, and against torchvision's readers and `tv_tensors`."""

import json

import numpy as np
import pytest
import torch
from helpers import make_coco, picture, psnr, save
from PIL import Image
from pycocotools import mask as masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision import datasets, tv_tensors
from torchvision.transforms.v2 import functional

import fmtbench
from fmtbench import transforms
from fmtbench.transforms.operations.geometry import RandomResizedCrop

HEIGHT, WIDTH = 90, 120


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    rng, boxes = np.random.default_rng(0), []
    for count in rng.integers(0, 9, 40):
        corners = np.sort(rng.random((count, 2, 2)), axis=1) * (WIDTH, HEIGHT)
        boxes.append(corners.reshape(-1, 4).tolist())
    images = [picture(number, HEIGHT, WIDTH) for number in range(len(boxes))]
    return make_coco(tmp_path_factory.mktemp("coco"), boxes, images)


@pytest.mark.parametrize("name", ["hdf5", "parquet"])
def test_the_boxes_are_those_of_pycocotools(coco, tmp_path, name):
    fmtbench.convert(coco, tmp_path, formats=name)
    theirs, ours = COCO(coco), fmtbench.open(tmp_path / name)
    assert ours.classes == [theirs.cats[id_]["name"] for id_ in sorted(theirs.getCatIds())]
    ids = {image["file_name"]: id_ for id_, image in theirs.imgs.items()}
    assert sorted(ours.keys) == sorted(ids)
    for key, sample in zip(ours.keys, ours, strict=True):
        found = theirs.loadAnns(theirs.getAnnIds(imgIds=ids[key]))
        sized = torch.tensor([each["bbox"] for each in found]).reshape(-1, 4)
        corners = functional.convert_bounding_box_format(sized, "XYWH", "XYXY")
        torch.testing.assert_close(sample["boxes"], corners, atol=1e-4, rtol=0)
        names = [theirs.cats[each["category_id"]]["name"] for each in found]
        assert [ours.classes[label] for label in sample["labels"]] == names


def test_voc_is_read_as_torchvision_reads_it(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    save(root / "JPEGImages/a.jpg", picture(0))
    (root / "Annotations").mkdir()
    (root / "Annotations/a.xml").write_text(
        "<annotation><object><name>cat</name><bndbox><xmin>1</xmin><ymin>2</ymin>"
        "<xmax>32</xmax><ymax>20</ymax></bndbox></object></annotation>"
    )
    (root / "ImageSets/Main").mkdir(parents=True)
    (root / "ImageSets/Main/train.txt").write_text("a\n")
    _, target = datasets.wrap_dataset_for_transforms_v2(datasets.VOCDetection(tmp_path))[0]
    assert fmtbench.open(root)[0]["boxes"].tolist() == target["boxes"].tolist()


def test_transforms_move_them_as_tv_tensors_move(coco, monkeypatch):
    crop, dataset, cuts = transforms.RandomResizedCrop((50, 70)), fmtbench.open(coco), []
    draw = RandomResizedCrop.box
    # Each box that is cut is kept, for torchvision to cut too.
    monkeypatch.setattr(RandomResizedCrop, "box", lambda *a: cuts.append(draw(*a)) or cuts[-1])
    flips = transforms.RandomHorizontalFlip(1), transforms.RandomVerticalFlip(1)
    steps = [crop, *flips, transforms.Resize((100, 35)), transforms.CenterCrop((60, 21))]
    [batch] = fmtbench.Loader(dataset, shuffle=False, transform=steps, workers=0)
    dropped = 0
    for row, (sample, cut) in enumerate(zip(dataset, cuts, strict=True)):
        boxes = tv_tensors.BoundingBoxes(
            sample["boxes"], format="XYXY", canvas_size=(HEIGHT, WIDTH)
        )
        boxes = functional.resized_crop(boxes, *cut, [50, 70])
        boxes = functional.vertical_flip(functional.horizontal_flip(boxes))
        boxes = functional.center_crop(functional.resize(boxes, [100, 35]), [60, 21])
        kept = (boxes[:, 2:] - boxes[:, :2] > 1e-4).all(1)
        torch.testing.assert_close(batch["boxes"][row], boxes.data[kept], atol=1e-3, rtol=0)
        assert torch.equal(batch["labels"][row], sample["labels"][kept])
        dropped += int((~kept).sum())
    assert dropped


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """With crowds, areas that are not those of the boxes, and objects of all three sizes."""
    rng, sizes = np.random.default_rng(1), [(300, 400), (360, 240), (200, 200)] * 10
    corners = (np.sort(rng.random((rng.integers(9), 2, 2)), 1) * size[::-1] for size in sizes)
    boxes = [each.round(2).reshape(-1, 4).tolist() for each in corners]
    images = [picture(number, *size) for number, size in enumerate(sizes)]
    path = make_coco(tmp_path_factory.mktemp("crowded"), boxes, images)
    document = json.loads(path.read_text()) | {"info": {}}
    for each in document["annotations"]:
        area = each["bbox"][2] * each["bbox"][3] * rng.uniform(0.2, 1)
        each |= {"area": area, "iscrowd": int(rng.random() < 0.2)}
    path.write_text(json.dumps(document))
    return path


def mean_precisions(truth, results):
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats


@pytest.mark.parametrize(
    ("name", "size"), [(None, None), ("hdf5", None), ("webdataset", 64), ("parquet", 64)]
)
def test_pycocotools_gives_the_same_map_as_from_the_files(crowded, tmp_path, name, size):
    theirs, rng = COCO(crowded), np.random.default_rng(2)
    results = [
        {key: each[key] for key in ("image_id", "category_id")}
        | {"bbox": (each["bbox"] * rng.uniform(0.9, 1.1, 4)).tolist(), "score": rng.random()}
        for each in theirs.anns.values()
        for _ in range(rng.integers(3))
    ]
    if name:
        fmtbench.convert(crowded, tmp_path, formats=name, size=size)
    dataset, ours = fmtbench.open(tmp_path / name if name else crowded), COCO()
    images, objects, sizes = [], [], fmtbench.open(crowded).sizes
    for batch in fmtbench.Loader(dataset, 7, transform=transforms.Resize((48, 80))):
        for row, id_ in enumerate(batch["image_id"].tolist()):
            height, width = sizes[batch["index"][row]]
            boxes = batch["boxes"][row].double() * torch.tensor([width / 80, height / 48] * 2)
            boxes = functional.convert_bounding_box_format(boxes, "XYXY", "XYWH").tolist()
            own = (batch[field][row].tolist() for field in ("labels", "area", "iscrowd"))
            images.append({"id": id_})
            objects += [
                {"image_id": id_, "bbox": box, "area": area, "iscrowd": crowd}
                | {"category_id": dataset.category_ids[label], "id": len(objects) + place}
                for place, (box, label, area, crowd) in enumerate(zip(boxes, *own, strict=True), 1)
            ]
    categories = [{"id": id_} for id_ in dataset.category_ids]
    ours.dataset = {"images": images, "annotations": objects, "categories": categories, "info": {}}
    ours.createIndex()
    expected = mean_precisions(theirs, results)
    assert (expected > 0).all() and (expected < 1).all()
    np.testing.assert_allclose(mean_precisions(ours, results), expected, atol=1e-9)


def test_pycocotools_reads_the_masks_of_a_smaller_copy(tmp_path):
    path = make_coco(tmp_path / "coco", [[[0, 0, 1, 1]] * 3], [picture(0, HEIGHT, WIDTH)])
    document, blobs = (
        json.loads(path.read_text()),
        np.asarray(picture(3, HEIGHT, WIDTH))[..., 0] > 128,
    )
    packed = masks.encode(np.asfortranarray(blobs, np.uint8))
    runs = np.diff([0, *np.flatnonzero(np.diff(blobs.T.ravel(), prepend=False)), blobs.size])
    shapes = [packed | {"counts": packed["counts"].decode()}, packed | {"counts": runs.tolist()}]
    for each, shape in zip(
        document["annotations"], [*shapes, [[10, 10, 100, 20, 50, 80]]], strict=True
    ):
        each |= {"segmentation": shape, "area": int(blobs.sum())}
    path.write_text(json.dumps(document))
    result = fmtbench.convert(path, tmp_path, formats="folder", size="50x40")
    large, small = COCO(path), COCO(result.copied[str(path)])
    for id_, agreement in ((1, 1), (2, 1), (3, 0.98)):
        mask = torch.from_numpy(large.annToMask(large.anns[id_]).copy())
        expected = torch.nn.functional.interpolate(mask[None, None], (50, 40), mode="nearest-exact")
        assert (small.annToMask(small.anns[id_]) == expected.numpy()).mean() >= agreement
    assert small.anns[1]["area"] == masks.area(small.anns[1]["segmentation"])


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_opencv_sees_in_a_copy_what_it_sees_in_the_source(tmp_path, name):
    cv2, exif = pytest.importorskip("cv2"), Image.Exif()
    exif[0x112] = 6
    source = save(tmp_path / "photos" / name, picture(0, HEIGHT, WIDTH), exif=exif)
    fmtbench.convert(source.parent, tmp_path, formats="folder", size=45, fit="shorter", quality=95)
    large, small = (cv2.imread(str(path)) for path in (source, tmp_path / "folder" / name))
    assert psnr(small, cv2.resize(large, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)) > 28
