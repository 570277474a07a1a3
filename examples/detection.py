"""Detection from COCO's JSON. Each crop and flip moves the boxes together with their image."""

import json

import torch
from shapes import WORK, shapes_drawn, train
from torch import nn
from torch.nn.functional import cross_entropy, l1_loss

import fmtbench
from fmtbench.transforms import Normalize, RandomHorizontalFlip, RandomResizedCrop

SIZE, COLOURS = 24, ["red", "green", "blue"]


def write_coco():
    coco = {"images": [], "annotations": []}
    coco["categories"] = [{"id": id_, "name": name} for id_, name in enumerate(COLOURS, 1)]
    for number, (path, colour, (x1, y1, x2, y2)) in enumerate(shapes_drawn()):
        coco["images"].append({"id": number, "file_name": path})
        found = {"category_id": COLOURS.index(colour) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        coco["annotations"].append({"id": number, "image_id": number} | found)
    (WORK / "shapes.json").write_text(json.dumps(coco))
    return WORK / "shapes.json"


def loss_of(batch):
    """The network finds one object, and an image whose object was cropped away has none."""
    outputs = model(batch["image"])[[len(labels) > 0 for labels in batch["labels"]]]
    boxes, labels = torch.cat(batch["boxes"]) / SIZE, torch.cat(batch["labels"])
    return l1_loss(outputs[:, :4], boxes) + cross_entropy(outputs[:, 4:], labels)


if __name__ == "__main__":
    fmtbench.convert(write_coco(), WORK / "data", formats=["lmdb"])
    loader = fmtbench.Loader(
        fmtbench.open(WORK / "data/lmdb"),
        batch_size=32,
        transform=[RandomResizedCrop(SIZE, scale=(0.5, 1)), RandomHorizontalFlip()],
        batch_transform=Normalize(mean=0.5, std=0.25),
    )
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.AvgPool2d(6), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(8 * 4 * 4, 4 + len(COLOURS)))
    train(model, loader, loss_of, epochs=4)
