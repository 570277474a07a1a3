"""Other people's transforms take masks and boxes along, or are refused."""

import random

import numpy as np
import pytest
import torch
from helpers import make_coco, save
from PIL import Image

import fmtbench
from fmtbench import Loader
from fmtbench.transforms import Apply, ColorJitter, RandomResizedCrop, Resize

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
BOX = [6, 4, 22, 16]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A white object, with its mask and its box."""
    root, pixels = tmp_path_factory.mktemp("objects"), np.zeros((48, 64), np.uint8)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 1
    path = make_coco(root, [[BOX]] * 12, [Image.fromarray(255 * pixels).convert("RGB")] * 12)
    for number in range(12):
        save(root / f"masks/{number}.png", Image.fromarray(pixels))
    return fmtbench.open(path, masks=root / "masks")


def assert_on_the_object(batch):
    for image, mask, boxes, labels in zip(
        *(batch[name] for name in ("image", "mask", "boxes", "labels")), strict=True
    ):
        white = image[0] > 127
        assert (white != mask.bool()).sum() <= 4 + white.sum() / 4
        assert len(boxes) == len(labels)
        if white.sum() > 20:
            rows, columns = white.nonzero(as_tuple=True)
            seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(boxes[0], seen, atol=2)


MOVING = {
    "flip": lambda T: T.RandomHorizontalFlip(1),
    "seldom": lambda T: T.RandomVerticalFlip(0.1),
    "crop": lambda T: T.RandomCrop(30),
    "resize": lambda T: T.Compose([T.ColorJitter(0.1), T.Resize(24)]),
    "shift": lambda T: T.RandomAffine(0, (0.05, 0.05)),
    "turn": lambda T: T.RandomRotation(8),
}


@pytest.mark.parametrize("where", ["transform", "batch_transform"])
@pytest.mark.parametrize("name", MOVING)
def test_a_v2_transform_moves_them(dataset, name, where):
    (batch,) = Loader(dataset, 12, workers=0, **{where: Apply(MOVING[name](v2))})
    assert_on_the_object(batch)
    assert type(batch["image"]) is type(batch["mask"]) is type(batch["boxes"][0]) is torch.Tensor


def test_a_box_that_is_cut_away_goes_with_its_label(dataset):
    sample = Apply(v2.CenterCrop(8))(dataset[0])
    assert (sample["boxes"].shape, sample["labels"].shape) == ((0, 4), (0,))


def flip_the_image_alone(sample, rng):
    return sample | {"image": sample["image"].flip(-1)} if rng.random() < 0.3 else sample


@pytest.mark.parametrize("where", ["transform", "batch_transform"])
@pytest.mark.parametrize("name", [*MOVING, "lambda", "auto", "function"])
def test_any_other_that_moves_the_image_is_refused(dataset, name, where):
    others = {
        "lambda": Apply(lambda image: image.roll(random.choice([0, 0, 2]), -1)),
        "auto": Apply(v2.RandAugment()),
        "function": flip_the_image_alone
        if where == "transform"
        else lambda batch, info: flip_the_image_alone(batch, info.rng),
    }
    step = others.get(name) or Apply(MOVING[name](v1))
    with pytest.raises(fmtbench.UsageError, match=r"leaves 'mask' where it was|cannot move"):
        next(iter(Loader(dataset, 12, workers=0, **{where: step})))


def flip_all(sample, rng):
    boxes = sample["boxes"][:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + torch.tensor(
        [64, 0] * 2
    )
    return sample | {name: sample[name].flip(-1) for name in ("image", "mask")} | {"boxes": boxes}


def test_a_function_that_moves_them_itself_runs(dataset):
    assert_on_the_object(*Loader(dataset, 12, transform=flip_all, workers=0))


@pytest.mark.parametrize(
    "function",
    [
        v1.ColorJitter(0.5, 0.5, 0.5, 0.2),
        v1.GaussianBlur(9),
        v1.RandomErasing(1),
        v1.Compose([v1.RandomSolarize(128), v1.RandomEqualize(), v1.Grayscale()]),
        v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Lambda(lambda x: x * 2 - 1)]),
        lambda image: image + 30 * torch.randn(image.shape),
        lambda image: 255 - image,
    ],
)
def test_a_change_of_colour_leaves_them_as_they_are(dataset, function):
    (batch,) = Loader(dataset, 12, transform=Apply(function), workers=0)
    assert torch.equal(batch["mask"][0], dataset[0]["mask"])
    assert batch["boxes"][0].tolist() == [BOX]


@pytest.mark.parametrize("step", [RandomResizedCrop(16), ColorJitter(0.5, 0.5)])
def test_views_get_their_own_draws_and_other_images_stay_aligned(photos, step):
    def copies(sample, rng):
        return sample | dict.fromkeys(["view2", "image2", "clean"], sample["image"])

    (batch,) = Loader(fmtbench.open(photos), 61, transform=[copies, step], workers=0)
    assert torch.equal(batch["image"], batch["clean"])
    for name in ("view2", "image2"):
        assert (batch[name] != batch["image"]).flatten(1).any(1).sum() > 55


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (301, 455)])
def test_resize_has_torchvisions_sizes(shape):
    image = torch.zeros(3, *shape, dtype=torch.uint8)
    for size in (256, [256], (20, 30)):
        ours = Resize(size)({"image": image}, np.random.default_rng())["image"]
        assert ours.shape == v2.Resize(size)(image).shape
