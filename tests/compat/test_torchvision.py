"""`ImageFolder` and its fused steps against torchvision and timm."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import picture, save
from photographs import ORIGINALS, photographs
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

import fmtbench

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
versions = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Odd and even sides, both ways up, and names that sort otherwise as numbers."""
    root = tmp_path_factory.mktemp("folder")
    for number, size in enumerate([(37, 50), (50, 37), (41, 41), (30, 95), (64, 47), (33, 34)] * 2):
        name = ["10", "2", "B", "a/deeper", "a"][number % 5]
        save(root / name / f"{number}.{['png', 'JPG'][number % 2]}", picture(number, *size))
    return root


def both(folder, transform):
    return fmtbench.ImageFolder(folder, transform), torchvision.datasets.ImageFolder(
        folder, transform
    )


def test_classes_samples_and_images(folder):
    ours, theirs = both(folder, None)
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    assert (ours.targets, [*ours.samples]) == (theirs.targets, theirs.samples)
    assert all(ours[n][0].tobytes() == theirs[n][0].tobytes() for n in range(len(theirs)))


def pixels(value):
    return torch.from_numpy(np.array(value)) if isinstance(value, Image.Image) else value


def assert_alike(folder, transform, levels):
    ours, theirs = both(folder, transform)
    together = ours.__getitems__(range(len(ours)))
    for number, (expected, _) in enumerate(theirs):
        for found in (ours[number][0], together[number][0]):
            assert type(found) is type(expected)
            torch.testing.assert_close(pixels(found), pixels(expected), rtol=0, atol=levels)


EXACT = {
    "centre": lambda T: [T.CenterCrop(26)],
    "padded centre": lambda T: [T.CenterCrop((45, 38))],
    "flips": lambda T: [T.RandomHorizontalFlip(1), T.CenterCrop(21), T.RandomVerticalFlip(1)],
    "no flip": lambda T: [T.RandomHorizontalFlip(0), T.PILToTensor()],
}
RESIZED = {
    "shorter": lambda T: [T.Resize(24)],
    "larger": lambda T: [T.Resize([70])],
    "both sides": lambda T: [T.Resize((20, 31))],
    "max_size": lambda T: [T.Resize(24, max_size=30)],
    "validation": lambda T: [T.Resize(29), T.CenterCrop(22)],
    "after a tensor": lambda T: [T.PILToTensor(), T.Resize(24)],
    "after another step": lambda T: [T.Grayscale(), T.Resize(24), T.RandomInvert(1), T.Resize(20)],
    "no box fits": lambda T: [T.RandomResizedCrop(16, scale=(2, 3))],
}


@versions
@pytest.mark.parametrize("name", [*EXACT, *RESIZED])
def test_geometry_has_torchvisions_meaning(folder, T, name):
    transform = T.Compose((EXACT | RESIZED)[name](T))
    assert "fused" in str(fmtbench.ImageFolder(folder, transform))
    assert_alike(folder, transform, levels=0 if name in EXACT else 2)


@versions
def test_bicubic(folder, T):
    assert_alike(folder, T.Resize(24, InterpolationMode.BICUBIC), levels=2)


SCALED = {
    "v1": [v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "unnormalised": [v1.ToTensor()],
    "tensors for values": [v1.ToTensor(), v1.Normalize(torch.tensor(MEAN), torch.tensor([0.5]))],
    "converted": [v1.PILToTensor(), v1.ConvertImageDtype(torch.float), v1.Normalize(0.5, 0.5)],
    "v2": [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)],
    "unscaled": [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([128], [64])],
    "by type": [v2.ToImage(), v2.ToDtype({"others": torch.float32}, scale=True)],
    "gray": [v1.Grayscale(), v1.ToTensor(), v1.Normalize([0.5], [0.25])],
    "twice": [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Normalize(STD, MEAN)],
    "then more": [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Resize(9), torch.neg],
    "an array": [np.array, v1.ToTensor()],
    "to no effect": [v2.ToDtype(torch.float32, scale=True), v2.ToImage()],
}


@pytest.mark.parametrize("steps", SCALED.values(), ids=SCALED)
def test_scaling(folder, steps):
    transform = v1.Compose([v1.CenterCrop(28), *steps])
    assert_alike(folder, transform, levels=1e-5)
    ours, theirs = both(folder, transform)
    found, expected = list(fmtbench.DataLoader(ours, 5)), list(data.DataLoader(theirs, 5))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert all(type(images) is torch.Tensor and images.is_contiguous() for images, _ in found)


@versions
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"padding": (2, 1), "fill": 7},
        {"padding": (2, 0, 1, 3), "fill": (1, 2, 3)},
        {"padding": [2], "padding_mode": "reflect"},
        {"padding": 2, "padding_mode": "symmetric"},
        {"pad_if_needed": True, "padding_mode": "edge", "size": (6, 4)},
    ],
)
def test_random_crop_gives_the_same_set_of_crops(tmp_path, T, options):
    save(tmp_path / "a/0.png", picture(1, 4, 5))
    ours, theirs = both(tmp_path, T.RandomCrop(**{"size": 4} | options))
    assert "fused with decoding" in str(ours)
    found = {image.tobytes() for image, _ in ours.__getitems__([0] * 500)}
    assert found == {theirs[0][0].tobytes() for _ in range(500)}


def test_an_impossible_crop_gives_torchvisions_error(folder):
    with pytest.raises(ValueError, match="Required crop size"):
        fmtbench.ImageFolder(folder, v1.RandomCrop(99))[0]


@versions
@pytest.mark.parametrize("kind", ["crop", "jitter"])
def test_random_steps_have_torchvisions_distribution(folder, T, kind):
    step = T.RandomResizedCrop(8) if kind == "crop" else T.ColorJitter(0.4, 0.4, 0.4, 0.1)
    ours, theirs = both(folder, T.Compose([step, T.CenterCrop(8), T.ToTensor()]))
    torch.manual_seed(0)
    found, expected = (
        next(iter(data.DataLoader(d, 3000, sampler=[3] * 3000)))[0] for d in (ours, theirs)
    )
    torch.testing.assert_close(found.mean(0), expected.mean(0), rtol=0, atol=0.02)
    torch.testing.assert_close(found.std(0), expected.std(0), rtol=0, atol=0.02)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_each_change_of_colour(folder, name):
    amount = (0.2, 0.2) if name == "hue" else (1.3, 1.3)
    assert_alike(folder, v2.Compose([v2.ToImage(), v2.ColorJitter(**{name: amount})]), levels=2)


class Upside(v1.Resize):
    def forward(self, image):
        assert isinstance(image, Image.Image)
        return super().forward(image).rotate(180)


def test_other_steps_run_unchanged_in_their_place(folder):
    nearest = v1.Resize(20, InterpolationMode.NEAREST)
    transform = v1.Compose([v1.CenterCrop(30), Upside(24), nearest, v1.ToTensor()])
    assert_alike(folder, transform, levels=1e-6)
    assert "Upside: unchanged, since it is a subclass" in str(
        fmtbench.ImageFolder(folder, transform)
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_unfused_it_is_the_same_training_to_the_bit(folder, workers):
    steps = [v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor()]
    ours, theirs = both(folder, v1.Compose(steps))
    ours.fuse = False
    runs = []
    for loader_class, dataset in ((fmtbench.DataLoader, ours), (data.DataLoader, theirs)):
        torch.manual_seed(0)
        loader = loader_class(dataset, 4, shuffle=True, num_workers=workers)
        runs.append([*loader, *loader])
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_fused_draws_follow_torchs_seed_and_see_changes(folder):
    dataset = fmtbench.ImageFolder(folder, v1.Compose([v1.RandomResizedCrop(16), v1.ToTensor()]))
    loader = fmtbench.DataLoader(data.Subset(dataset, [0] * 8), 2, num_workers=2)

    def epoch(seed):
        torch.manual_seed(seed)
        return torch.cat([images for images, _ in loader])

    assert torch.equal(epoch(1), epoch(1))
    assert len(torch.cat([epoch(1), epoch(2)]).unique(dim=0)) == 16
    dataset.transform.transforms[0].size = (9, 9)
    assert epoch(1).shape == (8, 3, 9, 9)


@pytest.mark.skipif(not ORIGINALS.exists(), reason="it needs Debian's mate-backgrounds")
def test_validation_on_photographs_is_within_40_decibels(tmp_path):
    photographs(tmp_path, 12, longest=(300, 2600))
    ours, theirs = both(tmp_path, v1.Compose([v1.Resize(256), v1.CenterCrop(224), v1.ToTensor()]))
    errors = [(ours[n][0] - theirs[n][0]).square().mean() for n in range(len(ours))]
    assert -10 * max(errors).log10() > 40


def test_timms_transforms(folder):
    assert_alike(folder, timm.data.create_transform(28), levels=2 / 255 / min(STD))
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "interpolation": "bicubic"}
    dataset = fmtbench.ImageFolder(folder, timm.data.create_transform(24, True, **options))
    images = torch.cat([images for images, _ in fmtbench.DataLoader(dataset, 4, num_workers=2)])
    assert images.shape == (12, 3, 24, 24) and images.isfinite().all()
