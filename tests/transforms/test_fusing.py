"""`fuse`, `imread` and `Views`, and the loaders that look through people's own objects."""

import copy
import pickle
import warnings
import weakref

import numpy as np
import pytest
import recipes
import torch
import torchvision
from helpers import make_coco, photograph, psnr, run_python, save
from PIL import Image, ImageDraw, ImageOps
from torch.utils import data
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

import fmtbench
from fmtbench import transforms as own
from fmtbench.images import jpeg
from fmtbench.transforms.batching import Batching


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("jpegs")
    for number in range(8):
        save(root / "ab"[number % 2] / f"{number}.jpg", photograph(number, 150, 200), quality=95)
    return root


@pytest.fixture
def decodings(monkeypatch):
    calls, decode = [], jpeg.decode_box
    monkeypatch.setattr(
        jpeg, "decode_box", lambda *given: calls.append(given[2:]) or decode(*given)
    )
    return calls


def small():
    return T.Compose([T.RandomResizedCrop(16), T.ToTensor()])


def fused_steps(function, *inputs):
    with Batching() as made:
        result = function(*inputs)
    return result, " + ".join(made.seconds.keys() - made.reasons.keys())


class Holder:
    def __init__(self, held, pick):
        self.held, self.pick, self.calls = held, pick, 0

    def __call__(self, image):
        self.calls += 1
        return self.pick(self.held)(image)


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.crop, self.rest = T.RandomResizedCrop(16), torch.nn.Sequential(v2.ToImage())

    def forward(self, image):
        assert isinstance(self.crop, T.RandomResizedCrop) and self.crop.size == (16, 16)
        return self.rest(self.crop(image))


WRAPPERS = {
    "attribute": lambda: Holder(small(), lambda held: held),
    "list": lambda: Holder([len, small()], lambda held: held[1]),
    "dict": lambda: Holder({"train": (small(),)}, lambda held: held["train"][0]),
    "nested": lambda: T.Compose([Holder(Holder(small(), lambda h: h), lambda h: h)]),
    "module": Module,
    "RandomOrder": lambda: T.RandomOrder([small()]),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_steps_are_found_within_a_wrapper(name):
    wrapper, image = WRAPPERS[name](), photograph(0, 40, 50)
    before, fused = dict(vars(wrapper)), fmtbench.fuse(wrapper)
    assert "RandomResizedCrop" in repr(fused) and ": fused" in repr(fused)
    torch.manual_seed(0)
    ours, steps = fused_steps(fused, image)
    torch.manual_seed(0)
    assert "RandomResizedCrop" in steps and psnr(ours, wrapper(image)) > 40
    assert all(vars(wrapper)[name] is before[name] for name in before.keys() - {"calls"})


def test_a_wrapper_keeps_its_state_and_its_changes_take_effect():
    wrapper, image = Holder([small()], lambda held: held[-1]), photograph(0, 40, 50)
    fused = fmtbench.fuse(wrapper)
    assert (fused(image).shape, wrapper.calls) == ((3, 16, 16), 1)
    wrapper.held[0].transforms[0].size = (9, 9)
    assert fused(image).shape == (3, 9, 9)
    wrapper.held[0].transforms.insert(1, T.Pad(1))
    assert fused(image).shape == (3, 11, 11)
    wrapper.held.append(small())
    result, steps = fused_steps(fused, image)
    assert (result.shape, wrapper.calls, "RandomResizedCrop" in steps) == ((3, 16, 16), 4, True)


def test_what_fuse_returns_can_be_pickled():
    fused = pickle.loads(pickle.dumps(fmtbench.fuse(recipes.Preset())))
    assert "TrivialAugmentWide" in repr(fused) and fused(photograph(0, 40, 50)).shape[1] == 176


def test_a_mask_that_shares_its_draws_by_seeding_stays_on_its_image():
    """The image's steps are fused, and those of the mask, which has a palette, are not."""
    steps = [
        T.RandomResizedCrop(32, interpolation=T.InterpolationMode.NEAREST),
        T.RandomRotation(30),
    ]
    fused, image = fmtbench.fuse(T.Compose(steps)), photograph(0, 60, 70).convert("L")
    mask = Image.frombytes("P", image.size, image.tobytes())
    for seed in range(10):
        both = [torch.manual_seed(seed) and fused(each) for each in (image, mask)]
        assert both[0].tobytes() == both[1].tobytes()


class Upside(T.Resize):
    def forward(self, image):
        assert type(image) is Image.Image
        return super().forward(image).rotate(180)


def test_the_printout_says_what_is_not_fused_and_why():
    box = T.Resize(20, T.InterpolationMode.BOX)
    floats = [T.ToTensor(), T.Normalize([0], [1]), T.ColorJitter(0.1)]
    steps = [T.RandomCrop(30), Upside(24), box, T.RandomApply([recipes.PillowBlur()], 1), *floats]
    fused = fmtbench.fuse(Holder(T.Compose(steps), lambda held: held))
    assert str(fused).splitlines() == [
        "Holder: its own code runs unchanged, and within it:",
        "  RandomCrop: fused with decoding",
        "  Upside: unchanged, since it is a subclass of Resize",
        "  Resize: unchanged, since its interpolation is box",
        "  PillowBlur: unchanged, since fmtbench does not know it",
        "  ToTensor, Normalize: fused, if it is given 8-bit pixels",
        "  ColorJitter: unchanged, since it comes after the image has become floats",
    ]
    assert "ToTensor + Normalize" in fused_steps(fused, photograph(0, 40, 50))[1]
    assert str(fmtbench.fuse(np.asarray)) == "asarray: unchanged, since fmtbench does not know it"


def test_imread_gives_what_pillow_does(folder, tmp_path, decodings):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = save(tmp_path / "turned.jpg", photograph(0, 30, 40), exif=exif)
    others = [save(tmp_path / n, photograph(0, 30, 40).convert(m)) for n, m in OTHER_FILES.items()]
    image = fmtbench.imread(turned)
    assert (image.size, image.mode, isinstance(image, Image.Image)) == ((40, 30), "RGB", True)
    assert image.convert("RGB").size == (40, 30) and not decodings
    uses = [np.asarray, ImageOps.exif_transpose, copy.deepcopy, T.ToTensor(), v2.Resize(9), drawn]
    for path in (turned, folder / "a/0.jpg", *others):
        for use in (
            *uses,
            lambda image: pickle.loads(pickle.dumps(image)),
            fmtbench.fuse(T.Pad(1)),
        ):
            assert np.array_equal(use(fmtbench.imread(path)), use(recipes.opened(path)))


OTHER_FILES = {"gray.jpg": "L", "cmyk.jpg": "CMYK", "alpha.png": "RGBA"}


def drawn(image):
    ImageDraw.Draw(image).line([0, 0, 20, 20], "red")
    return fmtbench.fuse(T.ToTensor())(image)


def test_imread_fails_where_pillow_does(folder, tmp_path):
    (tmp_path / "cut.jpg").write_bytes((folder / "a/0.jpg").read_bytes()[:2000])
    with pytest.raises(OSError, match="truncated"):
        fmtbench.imread(tmp_path / "cut.jpg")
    with pytest.raises(FileNotFoundError):
        fmtbench.imread(tmp_path / "none.jpg")


DATASETS = {
    "fmtbench": fmtbench.ImageFolder,
    "torchvision": torchvision.datasets.ImageFolder,
    "own": lambda root, transform: recipes.OwnDataset(root, transform, fmtbench.imread),
    "wrapped": lambda root, t: data.Subset(
        data.ConcatDataset([torchvision.datasets.ImageFolder(root, t)]), range(8)
    ),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_data_loader_gives_torchs_views_from_one_decoding(folder, decodings, name):
    transform = recipes.MultiCrop(2)
    torch.manual_seed(0)
    ours = [*fmtbench.DataLoader(DATASETS[name](folder, transform), 4)]
    assert len(decodings) == 8
    torch.manual_seed(0)
    theirs = [*data.DataLoader(torchvision.datasets.ImageFolder(folder, transform), 4)]
    for (views, _), (expected, _) in zip(ours, theirs, strict=True):
        assert all(view.is_contiguous() for view in views)
        assert min(psnr(*both, peak=4.4) for both in zip(views, expected, strict=True)) > 40
        assert len({view.untyped_storage().data_ptr() for view in views}) == 4


def test_a_wrapper_with_one_view_decodes_only_what_it_keeps(folder, decodings):
    dataset = fmtbench.ImageFolder(folder, Holder(T.CenterCrop(20), lambda held: held))
    assert [dataset[index][0].size for index in range(3)] == [(20, 20)] * 3
    assert [box for box, _ in decodings] == [(0, 0, 150, 200), *[(65, 90, 20, 20)] * 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_unfused_it_gives_torchs_batches_to_the_bit(folder, workers):
    dataset, runs = recipes.OwnDataset(folder, recipes.flat()), []
    for make, options in ((fmtbench.DataLoader, {"fuse": False}), (data.DataLoader, {})):
        torch.manual_seed(0)
        runs.append([*make(dataset, 4, True, num_workers=workers, **options)])
    torch.testing.assert_close(*runs, rtol=0, atol=0)


class Remembering(recipes.OwnDataset):
    def __getitem__(self, index):
        kept = vars(self).setdefault("kept", {})
        if index not in kept:
            kept[index] = super().__getitem__(index)
        return kept[index]


def test_a_batch_shares_nothing_with_images_that_the_dataset_keeps(folder):
    loader = fmtbench.DataLoader(Remembering(folder, recipes.flat()), 8)
    ((images, _),) = loader
    expected = images.clone()
    images.zero_()
    assert torch.equal(next(iter(loader))[0], expected)


def test_an_image_that_is_changed_in_place_is_stacked_as_it_then_is(folder):
    transform = Holder(small(), lambda held: lambda image: held(image).transpose_(1, 2).mul_(2))
    runs = []
    for make in (fmtbench.DataLoader, data.DataLoader):
        torch.manual_seed(0)
        runs.append(next(iter(make(recipes.OwnDataset(folder, transform), 8)))[0])
    assert psnr(*runs, peak=2) > 40 and runs[0].is_contiguous()


def busy(image):
    return image.resize((1200, 1200), Image.Resampling.LANCZOS).resize((16, 16))


def test_it_says_once_when_most_of_the_time_is_not_fused(folder):
    def said(*steps):
        loader = fmtbench.DataLoader(fmtbench.ImageFolder(folder, T.Compose(steps)), 4)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(4):
                list(loader)
        return [str(each.message) for each in caught]

    (message,) = said(busy, T.ToTensor())
    assert "not fused: busy" in message and "fmtbench does not know it" in message
    assert said(T.Resize(900), T.Resize(16), T.Lambda(lambda image: image), T.ToTensor()) == []


@pytest.mark.parametrize("where", ["transform", "batch_transform"])
def test_views_come_as_a_list_from_one_decoding(folder, decodings, where):
    large = [own.RandomResizedCrop(32), own.RandomApply(own.ColorJitter(0.4), 0.8)]
    views = own.Views(large, large, T.Compose([T.RandomCrop(8), T.Lambda(torch.clone)]))
    steps = {"transform": [views, own.RandomHorizontalFlip()], "batch_transform": []}
    steps[where].append(own.Normalize(0.5, 0.5))
    (batch,) = fmtbench.Loader(fmtbench.open(folder), 8, workers=0, **steps)
    assert [view.shape[1:] for view in batch["image"]] == [(3, 32, 32), (3, 32, 32), (3, 8, 8)]
    assert all(view.dtype == torch.float32 and view.min() < 0 for view in batch["image"])
    assert (batch["image"][0] != batch["image"][1]).flatten(1).any(1).all()
    assert (len(decodings), batch["label"].shape) == (8, (8,))


def test_views_in_an_image_folder(folder, decodings):
    dataset = fmtbench.ImageFolder(folder, own.Views(small(), own.RandomCrop(9)))
    ((views, labels),) = fmtbench.DataLoader(dataset, 8)
    assert [view.shape for view in views] == [(8, 3, 16, 16), (8, 3, 9, 9)]
    assert (len(decodings), labels.tolist()) == (8, dataset.targets)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    root, pixels = tmp_path_factory.mktemp("objects"), np.zeros((48, 64), np.uint8)
    pixels[8:30, 10:40] = 1
    image = Image.fromarray(255 * pixels).convert("RGB")
    path = make_coco(root, [[[10, 8, 40, 30]]] * 6, [image] * 6, format="JPEG", quality=99)
    for number in range(6):
        save(root / f"masks/{number}.png", Image.fromarray(pixels))
    return fmtbench.open(path, masks=root / "masks")


def assert_on_the_object(image, mask, boxes):
    white = image[0] > 0.5
    assert (white != mask.bool()).float().mean() < 0.08
    rows, columns = white.nonzero(as_tuple=True)
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(boxes[0], seen, atol=1.5)


def moving():
    cut = [v2.RandomResizedCrop(40, (0.7, 1)), v2.RandomHorizontalFlip()]
    return v2.Compose([v2.ToImage(), *cut, v2.ToDtype(torch.float32, scale=True)])


def test_a_v2_transform_over_targets_is_fused_in_a_loader(objects, monkeypatch):
    monkeypatch.setattr(v2.Transform, "forward", None)
    (batch,) = fmtbench.Loader(objects, 6, transform=moving(), workers=0)
    for sample in zip(batch["image"], batch["mask"], batch["boxes"], strict=True):
        assert_on_the_object(*sample)


def test_each_view_has_its_own_targets(objects):
    steps = [own.Views(moving(), [own.RandomVerticalFlip(1), own.ToFloat()])]
    (batch,) = fmtbench.Loader(objects, 6, transform=steps, workers=0)
    for view in zip(batch["image"], batch["mask"], batch["boxes"], strict=True):
        for sample in zip(*view, strict=True):
            assert_on_the_object(*sample)


@pytest.mark.parametrize("kind", ["fused", "unfused", "function"])
def test_an_image_folder_with_targets(objects, monkeypatch, kind):
    transform = moving()
    if kind == "fused":
        monkeypatch.setattr(v2.Transform, "forward", None)
    pair = (lambda image, target: transform(image, target)) if kind == "function" else transform
    image, target = fmtbench.ImageFolder(objects, transforms=pair, fuse=kind != "unfused")[0]
    kinds = (tv_tensors.Image, tv_tensors.BoundingBoxes, torch.Tensor, tv_tensors.Mask)
    assert (type(image), *(type(target[name]) for name in ("boxes", "labels", "masks"))) == kinds
    assert_on_the_object(image, target["masks"], target["boxes"])


class KeepsItsMasks(data.Dataset):
    def __init__(self, shape, dtype):
        dtypes = v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: dtype}, scale=True)
        self.augment = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(12), dtypes])
        self.shape, self.kept = shape, {}

    def __len__(self):
        return 7

    def __getitem__(self, index):
        if index not in self.kept:
            ids = np.random.default_rng(index).integers(0, 9, self.shape, np.uint8)
            self.kept[index] = self.augment(photograph(index, 20, 30), tv_tensors.Mask(ids))
        return self.kept[index]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shape, dtype", [((20, 30), torch.int64), ((3, 20, 30), torch.bfloat16)])
def test_batches_of_masks_are_torchs_and_the_callers_own(shape, dtype, workers):
    def epochs(kind):
        torch.manual_seed(0)
        loader = kind(KeepsItsMasks(shape, dtype), 4, num_workers=workers)
        for _, masks in (batch for _ in range(2) for batch in loader):
            yield type(masks), masks.dtype, masks.tolist()
            masks.zero_()

    assert [*epochs(fmtbench.DataLoader)] == [*epochs(data.DataLoader)]


def test_kernels_work_where_no_cache_can_be_written_and_help_does_not_load_them():
    code = """
import sys, numpy, torch, fmtbench.cli, fmtbench.transforms as T
assert "numba" not in sys.modules
from numba.core import caching
caching.CacheImpl._locator_classes = []
print(T.ToFloat()(torch.full((1, 1, 2, 2), 255, dtype=torch.uint8)).sum().item())
"""
    assert run_python(code) == "4.0\n"


def test_two_values_of_a_batch_share_no_memory(folder):
    twice = Holder(small(), lambda step: lambda image: [step(image)] * 2)
    dataset = torchvision.datasets.ImageFolder(folder, twice)
    (first, second), _ = next(iter(fmtbench.DataLoader(dataset, 4)))
    assert torch.equal(first, second) and not first.zero_().any() and second.any()


def test_state_beside_a_step_and_nested_changes_are_the_users_own(folder):
    def counted(held):
        held["calls"] += 1
        return held["step"]

    image, counter = fmtbench.imread(folder / "a/0.jpg"), {"step": small(), "calls": 0}
    fmtbench.fuse(Holder(counter, counted))(image)
    assert counter["calls"] == 1
    nested = {"a": [T.Resize((24, 24))]}
    fused = fmtbench.fuse(Holder(nested, lambda held: held["a"][0]))
    assert fused(image).size == (24, 24)
    nested["a"][0] = T.Resize((8, 8))
    assert fused(image).size == (8, 8)


def test_a_class_that_lists_its_subclasses_sees_none_of_ours(folder):
    kinds = []

    class Listed(Holder):
        def __init_subclass__(cls):
            kinds.append(cls)

    fused = fmtbench.fuse(Listed(small(), lambda step: step))
    assert fused(fmtbench.imread(folder / "a/0.jpg")).shape == (3, 16, 16) and not kinds


def test_a_step_is_found_in_the_list_that_holds_it(folder):
    steps = [small(), small()]
    holder = Holder((steps, steps[1]), lambda held: held[0][held[0].index(held[1])])
    assert fmtbench.fuse(holder)(fmtbench.imread(folder / "a/0.jpg")).shape == (3, 16, 16)


SAME = {
    "a fill by type": v2.RandomZoomOut({Image.Image: (200, 100, 0), "others": 0}, p=1),
    "orientation after a crop": T.Compose(
        [T.CenterCrop((30, 50)), T.RandomInvert(1), ImageOps.exif_transpose]
    ),
    "padding in two steps": T.Compose(
        [T.RandomInvert(1), T.RandomCrop((60, 70), (1, 2, 3, 4), True, padding_mode="reflect")]
    ),
    "gray of a gray tensor": T.Compose([T.Grayscale(), T.PILToTensor(), T.Grayscale(3)]),
}


@pytest.mark.parametrize("name", SAME)
def test_a_lazy_image_gives_what_a_real_one_does(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    gray = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50), np.uint8))
    gray.save(path := tmp_path / "a.jpg", exif=exif)
    results = []
    for step, read in ((fmtbench.fuse(SAME[name]), fmtbench.imread), (SAME[name], recipes.opened)):
        torch.manual_seed(0)
        results.append(np.asarray(step(read(path))).astype(int))
    torch.testing.assert_close(*map(np.array, results), rtol=1e-7, atol=1)


@pytest.mark.parametrize("kind", ["Loader", "DataLoader"])
def test_a_batch_keeps_no_decoded_photograph_once_it_is_cut(folder, monkeypatch, kind):
    decoded, most, decode = [], [], jpeg.decode_box

    def watched(*given):
        most.append(sum(each() is not None for each in decoded))
        decoded.append(weakref.ref(pixels := decode(*given)))
        return pixels

    dataset = fmtbench.open(folder)
    loader = fmtbench.DataLoader(fmtbench.ImageFolder(dataset, small()), 8)
    if kind == "Loader":
        loader = fmtbench.Loader(dataset, 8, transform=own.RandomResizedCrop(16), workers=0)
    monkeypatch.setattr(jpeg, "decode_box", watched)
    list(loader)
    assert len(most) == 8 and max(most) <= 1
