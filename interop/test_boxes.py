"""Boxes against pycocotools, and against torchvision's readers and `tv_tensors`."""

import numpy as np
import pytest
import torch
from helpers import make_coco, picture, save
from pycocotools.coco import COCO
from torchvision import datasets, tv_tensors
from torchvision.transforms.v2 import functional

import fmtbench
from fmtbench import transforms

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


class Crop(transforms.RandomResizedCrop):
    """Keeps each box that it cuts, for torchvision to cut too."""

    def view(self, uniforms, height, width):
        view = super().view(uniforms, height, width)
        self.cuts.append(view.box)
        return view


def test_transforms_move_them_as_tv_tensors_move(coco):
    crop, dataset = Crop((50, 70)), fmtbench.open(coco)
    crop.cuts = []
    flips = transforms.RandomHorizontalFlip(1), transforms.RandomVerticalFlip(1)
    steps = [crop, *flips, transforms.Resize((100, 35)), transforms.CenterCrop((60, 21))]
    [batch] = fmtbench.Loader(dataset, shuffle=False, transform=steps, workers=0)
    dropped = 0
    for row, (sample, cut) in enumerate(zip(dataset, crop.cuts, strict=True)):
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
