"""Each of torchvision's and timm's steps, fused, against the library itself under the same seed.

Fused steps draw the very numbers that the library does, which is more than the same distribution.
"""

import random

import numpy as np
import pytest
import recipes
import timm
import torch
import torchvision
from helpers import photograph, psnr
from PIL import Image
from timm.data import auto_augment, random_erasing
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import fmtbench
from fmtbench.transforms.batching import Batching

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")
SIZES = [(75, 100), (97, 61)]


def seeded(function, seed, *inputs):
    """The result, and what each generator would give next."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    result = function(*inputs)
    return result, (torch.rand(1).item(), random.random(), np.random.rand())


def compared(transform, inputs, seeds, unfused=()):
    """Ours and theirs for each seed."""
    fused = fmtbench.fuse(transform)
    for seed in range(seeds):
        given = inputs(seed)
        with Batching() as made:
            ours, our_draws = seeded(fused, seed, *given)
        theirs, their_draws = seeded(transform, seed, *given)
        assert our_draws == their_draws
        assert {*made.reasons} <= {*unfused}, made.reasons
        yield ours, theirs


def assert_same(transform, seeds=6, decibels=40, unfused=(), peak=None):
    def image(seed):
        return [photograph(seed, *SIZES[seed % 2])]

    for ours, theirs in compared(transform, image, seeds, unfused):
        for one, other in zip(
            *(x if type(x) is list else [x] for x in (ours, theirs)), strict=True
        ):
            assert type(one) is type(other)
            assert psnr(one, other, peak) >= decibels


EXACT = {
    "flips": lambda T: T.Compose([T.RandomHorizontalFlip(), T.RandomVerticalFlip()]),
    "centre": lambda T: T.CenterCrop((40, 121)),
    "crop": lambda T: T.RandomCrop((61, 40)),
    "padded crop": lambda T: T.RandomCrop(90, (2, 0, 1, 3), pad_if_needed=True, fill=5),
    "reflected crop": lambda T: T.RandomCrop(60, 4, padding_mode="reflect"),
    "pad": lambda T: T.Pad((3, 5), fill=7),
    "pad twice": lambda T: T.Compose([T.Pad(2, 9), T.Pad([1, 2, 3, 4], 0, "symmetric"), T.Pad(1)]),
    "nearest": lambda T: T.Resize((43, 150), Mode.NEAREST),
    "nearest exact": lambda T: T.RandomResizedCrop(50, interpolation=Mode.NEAREST_EXACT),
    "solarize": lambda T: T.RandomSolarize(100, 0.8),
    "posterize": lambda T: T.RandomPosterize(3, 0.8),
    "invert": lambda T: T.RandomInvert(0.8),
    "equalize": lambda T: T.RandomEqualize(0.8),
    "choice": lambda T: T.RandomChoice([T.CenterCrop(9), T.Pad(1), T.RandomInvert(1)], [1, 2, 1]),
    "apply": lambda T: T.RandomApply(torch.nn.ModuleList([T.CenterCrop(30), T.RandomInvert()])),
}
CLOSE = {
    "shorter": lambda T: T.Resize(33, max_size=45),
    "bicubic": lambda T: T.RandomResizedCrop(48, interpolation=Mode.BICUBIC),
    "flip, then resize": lambda T: T.Compose([T.RandomHorizontalFlip(), T.Resize((30, 131))]),
    "resize twice": lambda T: T.Compose(
        [T.Resize(50), T.Pad(2, 50), T.Resize(30), T.CenterCrop(33)]
    ),
    "resize, then crop": lambda T: T.Compose([T.Resize(50), T.RandomCrop(44, 3)]),
    "jitter": lambda T: T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "hue": lambda T: T.ColorJitter(hue=0.5),
    "gray": lambda T: T.Grayscale(),
    "gray as colour": lambda T: T.Compose([T.RandomGrayscale(0.5), T.Grayscale(3)]),
    "jitter of gray": lambda T: T.Compose([T.Grayscale(), T.ColorJitter(0.4, 0.4, 0.4, 0.1)]),
    "blur": lambda T: T.GaussianBlur((5, 23), (0.1, 4)),
    "sharpness": lambda T: T.RandomAdjustSharpness(2, 0.8),
    "autocontrast": lambda T: T.Compose([T.ColorJitter((0.5, 0.5)), T.RandomAutocontrast(0.8)]),
    "rotation": lambda T: T.RandomRotation(40, fill=30),
    "bilinear rotation": lambda T: T.RandomRotation(180, Mode.BILINEAR, center=(20, 30), fill=200),
    "affine": lambda T: T.RandomAffine(20, (0.1, 0.2), (0.8, 1.3), (-9, 9, -5, 5), Mode.BILINEAR),
    "shift": lambda T: T.RandomAffine(0, (0.2, 0.2), fill=(9, 99, 199)),
}
POLICIES = {
    "RandAugment": lambda T: T.RandAugment(1, 17),
    "TrivialAugmentWide": lambda T: T.TrivialAugmentWide(interpolation=Mode.BILINEAR),
    "AutoAugment": lambda T: T.AutoAugment(T.AutoAugmentPolicy.SVHN, fill=128),
}
FORMS = {"v1 Pillow": v1, "v2 Pillow": v2, "v1 tensor": v1, "v2 tensor": v2}


def in_form(form, step):
    """The first step makes even those that are cheap by themselves part of a program."""
    T = FORMS[form]
    first = T.PILToTensor() if "tensor" in form else T.RandomPosterize(8, 1)
    return T.Compose([first, step(T)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_a_step_of_torchvision(name, form):
    assert_same(in_form(form, (EXACT | CLOSE)[name]), decibels=np.inf if name in EXACT else 40)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_of_torchvision(name, form):
    # A second change may enlarge what the first left different, so a few fall short.
    each = compared(in_form(form, POLICIES[name]), lambda seed: [photograph(seed, 75, 100)], 70)
    found = sorted(psnr(*both) for both in each)
    assert found[7 if name == "AutoAugment" else 0] >= 40


@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "step",
    [
        lambda T: T.Resize(40, Mode.LANCZOS),
        lambda T: T.Compose([T.Grayscale(), T.Grayscale(3), T.Pad(2, (1, 2, 3))]),
        lambda T: T.RandomRotation(30, Mode.BICUBIC),
        lambda T: T.Compose([T.ToTensor(), T.RandomErasing(0.8, value=(0.1, 0.2, 0.3))]),
        lambda T: T.Compose([T.PILToTensor(), T.RandomErasing(0.8, value=9), T.ToPILImage()]),
        lambda T: T.Compose(
            [T.ToTensor(), T.Normalize([0.5], [1]), T.RandomErasing(1, value="random")]
        ),
        lambda T: T.Compose([T.ToTensor(), T.RandomResizedCrop(30), T.RandomHorizontalFlip()]),
        lambda T: T.Compose([T.PILToTensor(), T.ConvertImageDtype(torch.float16)]),
    ],
)
def test_more_steps_of_torchvision(step, T):
    assert_same(step(T))


def test_floats_that_are_not_normalised_are_exact():
    assert_same(v1.ToTensor(), decibels=np.inf)


def test_the_transform_of_pretrained_weights():
    assert_same(torchvision.models.ResNet18_Weights.DEFAULT.transforms(), peak=4.4)


@pytest.mark.parametrize("name", sorted(auto_augment.NAME_TO_OP))
def test_a_change_of_timm(name):
    change = auto_augment.AugmentOp(name, 0.9, 7, {"magnitude_std": 2, "translate_const": 20})
    unknown = name in ("Desaturate", "GaussianBlur", "GaussianBlurRand")
    assert_same(auto_augment.RandAugment([change], 1), unfused=["RandAugment"] * unknown)


@pytest.mark.parametrize("mode", ["const", "rand", "pixel"])
def test_timms_erasing(mode):
    erasing = random_erasing.RandomErasing(0.8, mode=mode, max_count=3, device="cpu")
    assert_same(v1.Compose([v1.ToTensor(), erasing]), decibels=np.inf)


@pytest.mark.parametrize(
    "make",
    [
        recipes.flat,
        recipes.Preset,
        recipes.timms,
        lambda: timm.data.create_transform(64),
        lambda: timm.data.create_transform(64, True, interpolation="random"),
        lambda: timm.data.create_transform(64, True, auto_augment="v0", interpolation="bilinear"),
        lambda: recipes.MultiCrop(2),
        lambda: recipes.MultiCrop(0, recipes.PillowBlur()),
    ],
)
def test_a_whole_recipe(make):
    # Equalizing or posterizing enlarges a difference of one level from the resize before it.
    wrappers = ["Preset", "MultiCrop", "PillowBlur"]
    each = compared(make(), lambda seed: [photograph(seed, 150, 200)], 20, wrappers)
    pairs = ([x if type(x) is list else [x] for x in both] for both in each)
    found = [psnr(*one, peak=4.4) for both in pairs for one in zip(*both, strict=True)]
    assert np.median(found) > 44 and min(found) > 25


def targets(seed, format="XYXY", dtype=torch.float32):
    height, width = SIZES[seed % 2]
    ids = np.random.default_rng(seed).integers(0, 5, (2, height // 6 + 1, width // 6 + 1))
    masks = tv_tensors.Mask(ids.repeat(6, 1).repeat(6, 2)[:, :height, :width].astype(np.uint8))
    numbers = torch.tensor([[20, 24, 31, 40], [3, 5, 50, 60]], dtype=dtype)
    boxes = tv_tensors.BoundingBoxes(numbers, format=format, canvas_size=(height, width))
    target = {"boxes": boxes, "masks": masks, "labels": torch.tensor([3, 4]), "name": "a"}
    return photograph(seed, height, width), target


MOVES = {
    **{name: (EXACT | CLOSE)[name](v2) for name in ("flips", "centre", "crop", "pad", "shorter")},
    **{
        name: (EXACT | CLOSE)[name](v2)
        for name in ("bicubic", "nearest exact", "rotation", "affine")
    },
    "fills": v2.RandomCrop(110, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 9}),
    "sizes": v2.Compose([v2.RandomResize(40, 90), v2.RandomShortestSize([30, 50], 70)]),
    "jitter": v2.Compose([v2.ScaleJitter((80, 80), (0.5, 1.5)), v2.ColorJitter(0.3)]),
    "segmentation": recipes.segmentation(),
    "unknown between": v2.Compose([v2.RandomCrop(50), v2.SanitizeBoundingBoxes(), v2.Resize(20)]),
}


@pytest.mark.parametrize(
    "boxes", [("XYXY",), ("XYWH",), ("CXCYWH",), ("XYXY", torch.int64)], ids=str
)
@pytest.mark.parametrize("name", MOVES)
def test_masks_and_boxes_move_as_under_v2(name, boxes):
    transform = v2.Compose([v2.ToImage(), MOVES[name]])
    # It may leave no mask at all, and such a sample runs unchanged.
    unfused = ["SanitizeBoundingBoxes", "Resize"] * (name == "unknown between")
    each = compared(transform, lambda seed: targets(seed, *boxes), 6, unfused)
    for (image, ours), (expected, theirs) in each:
        assert (
            type(image) is type(expected)
            and psnr(image, expected, 4.4 * (name == "segmentation")) >= 40
        )
        assert [*map(type, ours.values())] == [*map(type, theirs.values())]
        torch.testing.assert_close(ours["masks"], theirs["masks"], rtol=0, atol=0)
        torch.testing.assert_close(ours["boxes"], theirs["boxes"], rtol=0, atol=len(boxes) - 0.99)
        assert vars(ours["boxes"]) == vars(theirs["boxes"])
        assert torch.equal(ours["labels"], theirs["labels"])


@pytest.mark.parametrize(
    ("step", "given"),
    [
        (v2.RandomResizedCrop(20), lambda: (photograph(0, 40, 50), Image.new("L", (50, 40), 3))),
        (v1.Resize(20), lambda: (Image.new("P", (50, 40), 3),)),
        (v1.Resize(20), lambda: (torch.rand(2, 3, 40, 50),)),
        (v1.RandomRotation(30, expand=True), lambda: (photograph(0, 40, 50),)),
        (v1.Pad(-2), lambda: (photograph(0, 40, 50),)),
    ],
)
def test_what_no_operation_takes_runs_unchanged(step, given):
    inputs = given()
    (ours, _), (theirs, _) = (seeded(each, 1, *inputs) for each in (fmtbench.fuse(step), step))
    for one, other in zip(*(x if type(x) is tuple else [x] for x in (ours, theirs)), strict=True):
        assert type(one) is type(other) and np.array_equal(one, other)


def test_a_mistake_gives_the_librarys_own_error():
    with pytest.raises(TypeError, match="not supported by RandAugment"):
        fmtbench.fuse(v2.RandAugment())(*targets(0))
    with pytest.raises(TypeError, match="Tensor"):
        fmtbench.fuse(v1.Compose([v1.Resize(9), v1.Normalize([0], [1])]))(photograph(0, 20, 20))
