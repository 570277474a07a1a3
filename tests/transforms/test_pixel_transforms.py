"""Scaling, colour jitter and interpolation, against plain formulas and Pillow."""

import colorsys

import numpy as np
import pytest
import torch
from helpers import picture
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

import fmtbench
from fmtbench import Loader
from fmtbench import transforms as T
from fmtbench.transforms.dice import OwnDice
from fmtbench.transforms.picture import Picture

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


def tensor_of(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def applied(step, image, seed=0):
    return step({"image": image}, np.random.default_rng(seed))["image"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(1, 3, 5, 7), (37, 3, 64, 50)])
def test_scaling_in_every_dtype_and_layout(dtype, layout, shape):
    images = torch.randint(256, shape, dtype=torch.uint8).contiguous(memory_format=layout)
    mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))
    scaled, normalised = (
        applied(s, images) for s in (T.ToFloat(dtype), T.Normalize(MEAN, STD, dtype))
    )
    assert torch.equal(scaled, (images / 255).to(dtype))
    torch.testing.assert_close(normalised, ((images / 255 - mean) / std).to(dtype))
    assert normalised.is_contiguous(memory_format=layout)


def test_scaling_takes_views_single_images_and_gradients():
    images, step = torch.rand(4, 3, 8, 8), T.Normalize(0.5, 0.25)
    for view in (images[::2, :, 1:, ::2], images[0], images[:, :1], images[:0]):
        torch.testing.assert_close(applied(step, view), (view - 0.5) / 0.25)
    applied(step, images.requires_grad_()).sum().backward()
    assert images.grad.unique().tolist() == [4]
    with pytest.raises(fmtbench.UsageError, match="each of 2"):
        applied(T.Normalize(MEAN, STD), torch.rand(4, 2, 8, 8))


def test_scaling_gives_the_same_wherever_it_is_put(photos):
    step, dataset = T.Normalize(MEAN, STD), fmtbench.open(photos)
    expected = [step(batch) for batch in Loader(dataset, device="cpu")]
    for place in (
        {"transform": step},
        {"transform": [step, T.Apply(torch.clone)]},
        {"batch_transform": step},
        {"batch_transform": [T.Apply(torch.clone), step]},
    ):
        torch.testing.assert_close(list(Loader(dataset, device="cpu", **place)), expected)


@pytest.mark.parametrize("factor", [0.0, 0.6, 1.7])
@pytest.mark.parametrize(
    ("name", "enhancer"),
    [
        ("brightness", ImageEnhance.Brightness),
        ("contrast", ImageEnhance.Contrast),
        ("saturation", ImageEnhance.Color),
    ],
)
def test_jitter_agrees_with_pillow(name, enhancer, factor):
    ours = applied(T.ColorJitter(**{name: (factor, factor)}), tensor_of(picture(1)))
    assert (ours.int() - tensor_of(enhancer(picture(1)).enhance(factor))).abs().max() <= 1


@pytest.mark.parametrize("turn", [-0.5, -0.13, 0.02, 0.4])
def test_hue_turns_the_hsv_wheel(turn):
    levels = np.random.default_rng(0).choice([0, 0.2, 0.5, 0.55, 1], (300, 3))
    hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in levels)
    expected = torch.tensor([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv])
    ours = applied(T.ColorJitter(hue=(turn, turn)), torch.tensor(levels.T[:, None]))
    torch.testing.assert_close(ours[:, 0].T, expected, atol=1e-5, rtol=0)


def test_jitter_draws_every_order_within_its_ranges():
    jitter, rng = T.ColorJitter(0.4, 1.5, (2, 3), 0.1), np.random.default_rng(0)
    pictures, dice = [Picture(np.empty((1, 1, 3)), "") for _ in range(1000)], OwnDice(rng)
    for each in pictures:
        jitter.operation().draw(each, dice)
    draws = [{tone.name: tone.amount for _, tone in each.actions} for each in pictures]
    assert len({tuple(draw) for draw in draws}) == 24
    ends = [f(draw[name] for draw in draws) for name in sorted(draws[0]) for f in (min, max)]
    assert ends == pytest.approx([0.6, 1.4, 0, 2.5, -0.1, 0.1, 2, 3], abs=0.02)


@pytest.mark.parametrize("wrong", [{"hue": 0.6}, {"contrast": -1}, {"brightness": (2, 1)}])
def test_jitter_refuses_a_wrong_range(wrong):
    with pytest.raises(fmtbench.UsageError, match=next(iter(wrong))):
        T.ColorJitter(**wrong)


def test_jitter_changes_all_images_alike_and_no_mask():
    image, mask = tensor_of(picture(2)), torch.ones(24, 32, dtype=torch.uint8)
    sample = {"image": image, "image2": picture(2), "image3": image[:1], "mask": mask}
    changed = T.ColorJitter(0.5, 0.5, 0.5, 0.2)(sample, np.random.default_rng(0))
    assert torch.equal(changed["image"], changed["image2"]) and changed["mask"] is mask
    assert not torch.equal(changed["image"], image) and changed["image3"].shape == (1, 24, 32)
    assert torch.equal(image, tensor_of(picture(2)))


@pytest.mark.parametrize("size", [(9, 14), (50, 70)])
def test_bicubic_agrees_with_pillow(size):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8))
    expected = tensor_of(noise.resize(size[::-1], Image.Resampling.BICUBIC))
    whole = {"scale": (1, 1), "ratio": (4 / 3, 4 / 3)}
    for kind, more in ((T.Resize, {}), (T.RandomResizedCrop, whole)):
        ours = applied(kind(size, interpolation="bicubic", **more), tensor_of(noise))
        assert (ours.int() - expected).abs().max() <= 2


def test_bicubic_does_not_wrap_sixteen_bits_round():
    edge = torch.tensor([[[0, 0, 65535, 65535]]], dtype=torch.uint16)
    row = applied(T.Resize((1, 16), interpolation="bicubic"), edge).flatten().tolist()
    assert row == sorted(row)


@given(st.data())
@settings(max_examples=80)
def test_resizing_a_box_of_any_shape_agrees_with_pillow(data):
    side = st.integers(1, 70)
    height, width, *size = (data.draw(side) for _ in range(4))
    name = data.draw(st.sampled_from(["bilinear", "bicubic", "lanczos"]))
    channels, crop = (
        data.draw(st.integers(1, 6)),
        [data.draw(st.integers(1, n)) for n in (height, width)],
    )
    # No value overshoots, so it does not matter which axis is resized first.
    planes = np.random.default_rng(height).integers(70, 186, (channels, height, width), np.uint8)
    flip, resize = T.RandomHorizontalFlip(1), T.Resize(size, interpolation=name)
    ours = applied(T.Compose(flip, T.CenterCrop(crop), resize, flip), torch.from_numpy(planes))
    cut = applied(T.Compose(flip, T.CenterCrop(crop)), torch.from_numpy(planes)).numpy()
    theirs = [Image.fromarray(p).resize(size[::-1], Image.Resampling[name.upper()]) for p in cut]
    assert np.abs(ours.numpy().astype(int) - np.array(theirs)[..., ::-1]).max() <= 2


OWN = {
    "RandomCrop": (20, 3, True, 7),
    "RandomRotation": (40,),
    "RandomAffine": (20, (0.1, 0.2), (0.8, 1.2), 10),
    "RandomGrayscale": (0.5,),
    "RandomSolarize": (100, 0.7),
    "GaussianBlur": (5,),
    "RandomErasing": (0.7,),
    "RandAugment": (2, 20),
    "TrivialAugmentWide": (),
    "ColorJitter": (0.4, 0.4, 0.4, 0.2),
    "RandomResizedCrop": (12,),
}


@pytest.mark.parametrize("name", OWN)
def test_our_steps_have_torchvisions_distribution(name):
    v2, image = pytest.importorskip("torchvision.transforms.v2"), tensor_of(picture(3, 16, 20))
    steps = getattr(T, name)(*OWN[name]), fmtbench.fuse(getattr(v2, name)(*OWN[name]))
    torch.manual_seed(0)
    ours, theirs = (torch.stack([step(image) for _ in range(2500)]) / 255 for step in steps)
    assert theirs.std(0).mean() > 0.01
    for summary in (torch.mean, torch.std):
        assert (summary(ours, 0) - summary(theirs, 0)).abs().mean() < theirs.std(0).mean() / 14


def test_our_choices_follow_their_probabilities():
    image, rng = torch.zeros(1, 9, 9, dtype=torch.uint8), np.random.default_rng(0)
    step = T.RandomApply(T.RandomChoice([T.CenterCrop(1), [T.CenterCrop(2)]], [1, 3]), 0.8)
    sides = np.bincount([step({"image": image}, rng)["image"].shape[1] for _ in range(2000)])
    assert sides[[1, 2, 9]] / 2000 == pytest.approx([0.2, 0.6, 0.2], abs=0.03)
