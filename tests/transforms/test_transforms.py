import os

import numpy as np
import pytest
import torch
from helpers import picture, pillow_pixels, save
from PIL import Image

import fmtbench
from fmtbench import Loader, Pad, Reuse
from fmtbench import transforms as T
from fmtbench.transforms.dice import OwnDice


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """Images of several sizes whose bright part is exactly where the mask is 7."""
    root = tmp_path_factory.mktemp("masked")
    for number in range(12):
        ids = np.zeros((200 + 16 * number, 320), np.uint8)
        ids[30:150, 20 + 10 * number : 170] = 7
        save(root / "masks" / f"{number}.png", Image.fromarray(ids))
        save(root / "images" / f"{number}.jpg", Image.fromarray(ids * 36).convert("RGB"))
    for encoding in ("original", "raw"):
        fmtbench.convert(
            root / "images",
            root / encoding,
            masks=root / "masks",
            encoding=encoding,
            formats="hdf5",
        )
    return root


def unchanged(sample, rng):
    return sample


GEOMETRY = {
    "resize": [T.Resize((20, 30))],
    "evaluation": [T.Resize(32, "shorter"), T.CenterCrop((20, 30))],
    "training": [T.RandomResizedCrop((20, 30)), T.RandomHorizontalFlip(), T.RandomVerticalFlip()],
    "after a function": [unchanged, T.RandomHorizontalFlip(), T.RandomResizedCrop((20, 30))],
}


@pytest.mark.parametrize("steps", GEOMETRY.values(), ids=GEOMETRY)
@pytest.mark.parametrize("encoding", ["original", "raw"])
@pytest.mark.parametrize("reuse", [None, Reuse(2), Reuse(2, cache="encoded")])
def test_a_mask_moves_with_its_image(masked, steps, encoding, reuse):
    dataset = fmtbench.open(masked / encoding / "hdf5")
    batches = list(Loader(dataset, batch_size=4, transform=steps, reuse=reuse, workers=0))
    images, masks = (torch.cat([batch[name] for batch in batches]) for name in ("image", "mask"))
    assert (images.shape[1:], masks.unique().tolist()) == ((3, 20, 30), [0, 7])
    assert ((images[:, 0] > 126) != (masks == 7)).float().mean() < 0.01


def test_fusing_decodes_less_and_changes_little(masked, monkeypatch):
    import simplejpeg

    real, heights = simplejpeg.decode_jpeg, []

    def watched(*arguments, **options):
        heights.append(len(options["buffer"]))
        return real(*arguments, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    settings = {"transform": T.RandomResizedCrop(16, scale=(0.5, 1)), "workers": 0}
    fused, whole = (
        next(iter(Loader(fmtbench.open(masked / e / "hdf5"), **settings)))
        for e in ("original", "raw")
    )
    assert len(heights) == 12
    assert max(heights) < 100
    assert (fused["image"].float() - whole["image"]).abs().mean() < 2


def test_each_transform_by_itself(photos):
    sample, rng = fmtbench.open(photos)[0], np.random.default_rng(0)
    image = sample["image"]
    assert torch.equal(T.RandomHorizontalFlip(1)(sample, rng)["image"], image.flip(2))
    assert torch.equal(T.RandomVerticalFlip(1)(sample, rng)["image"], image.flip(1))
    assert torch.equal(T.RandomHorizontalFlip(0)(sample, rng)["image"], image)
    assert torch.equal(T.CenterCrop(10)(sample, rng)["image"], image[:, 7:17, 11:21])
    assert torch.equal(T.CenterCrop((28, 32))(sample, rng)["image"][:, 2:26], image)
    expected = np.array(picture(0).resize((9, 7), Image.Resampling.BILINEAR), int)
    assert (
        np.abs(T.Resize((7, 9))(sample, rng)["image"].permute(1, 2, 0).numpy() - expected).max()
        <= 1
    )


def test_random_crops_keep_to_their_ranges():
    crop = T.RandomResizedCrop(8, scale=(0.2, 0.6)).operation()
    dice = OwnDice(np.random.default_rng(0))
    top, left, height, width = np.transpose([crop.box((300, 400), dice) for _ in range(2000)])
    areas, ratios = height * width / 120_000, width / height
    assert (areas.min(), areas.max()) == pytest.approx((0.2, 0.6), abs=0.01)
    assert (ratios.min(), ratios.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.02)
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 300, 400)
    assert crop.box((2, 1000), dice)[2:] == (2, 3)


def test_normalisation_runs_on_the_batch(photos):
    dataset, mean, std = fmtbench.open(photos), [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    batch = next(
        iter(Loader(dataset, shuffle=False, batch_transform=T.Normalize(mean, std), device="cpu"))
    )
    pixels = pillow_pixels(photos / dataset.keys[3]) / 255
    expected = (pixels - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    torch.testing.assert_close(batch["image"][3], expected)
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)
    deep = {"image": torch.tensor([[[[0, 65535]]]], dtype=torch.uint16)}
    assert T.ToFloat(torch.float16)(deep)["image"].flatten().tolist() == [0, 1]


def test_users_functions_run_in_processes_with_their_own_random_numbers(photos):
    def where(sample, rng):
        return sample | {"pid": os.getpid(), "drawn": np.random.rand(), "name": "text"}

    steps = [where, T.Apply(lambda image: image.to(torch.bfloat16))]
    batches = list(Loader(fmtbench.open(photos), batch_size=4, transform=steps))
    assert os.getpid() not in torch.cat([batch["pid"] for batch in batches])
    assert len(torch.cat([batch["drawn"] for batch in batches]).unique()) == 61
    assert (batches[0]["image"].dtype, batches[0]["name"]) == (torch.bfloat16, ["text"] * 4)


@pytest.mark.parametrize("shape", [None, (400, 320)])
def test_padding(masked, shape):
    dataset = fmtbench.open(masked / "raw/hdf5")
    loader = Loader(
        dataset, batch_size=5, collate=Pad(shape, {"mask": 255}), reuse=Reuse(2), device="cpu"
    )
    for batch in loader:
        assert batch["image"].shape[2:] == (shape or tuple(batch["image_size"].amax(0)))
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)
        for row, (height, width) in enumerate(batch["image_size"]):
            sample = dataset[batch["index"][row]]
            assert torch.equal(batch["image"][row, :, :height, :width], sample["image"])
            assert torch.equal(batch["mask"][row, :height, :width], sample["mask"])
            assert (batch["image"][row, :, height:] == 0).all()
            assert (batch["mask"][row, height:] == 255).all()


def test_padding_never_cuts_or_wraps(masked):
    for pad, message in ((Pad((100, 320)), "does not fit"), (Pad(fill=-1), "cannot hold")):
        with pytest.raises(fmtbench.UsageError, match=message):
            list(Loader(fmtbench.open(masked / "raw/hdf5"), collate=pad))


def test_a_custom_collate(photos):
    def collate(samples):
        return [sample["image"] for sample in samples], len(samples)

    images, count = next(
        iter(Loader(fmtbench.open(photos), shuffle=False, collate=collate, device="cpu"))
    )
    assert count == 61
    assert torch.equal(images[9], fmtbench.open(photos)[9]["image"])


def test_other_peoples_datasets():
    pairs = [(picture(number, 10 + number), number) for number in range(6)]
    batch = next(iter(Loader(pairs, size=8, shuffle=False, transform=T.RandomHorizontalFlip())))
    assert (batch["image"].shape, batch["label"].tolist()) == ((6, 3, 8, 8), [*range(6)])
    with pytest.raises(fmtbench.UsageError, match="does not make a tensor"):
        list(Loader(pairs))
    with pytest.raises(fmtbench.UsageError, match="not a map-style dataset"):
        Loader("photos/")


def test_the_second_of_a_tuple_moves_with_the_image_if_it_is_a_mask(tmp_path):
    masks = torch.randint(2, (20, 6, 8), generator=torch.Generator().manual_seed(0))
    pairs = [(mask.to(torch.uint8).expand(3, 6, 8), mask) for mask in masks]
    fmtbench.convert(pairs, tmp_path, formats="hdf5")
    for dataset in (pairs, fmtbench.open(tmp_path / "hdf5")):
        batch = next(iter(Loader(dataset, transform=T.RandomHorizontalFlip())))
        assert torch.equal(batch["image"][:, 0].long(), batch["label"])


def test_a_function_of_the_image_alone_is_pointed_to_apply(photos):
    with pytest.raises(fmtbench.UsageError, match="Apply"):
        Loader(fmtbench.open(photos), transform=lambda image: image)
