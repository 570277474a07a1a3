"""Loaders that leave work to the GPU, on the stand-in, against the same loaders on the CPU."""

import copy
import pickle
import random
import shutil

import numpy as np
import pytest
import recipes
import torch
from helpers import make_coco, photograph, psnr, save
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import fmtbench
from fmtbench import DataLoader, Loader
from fmtbench import transforms as T
from fmtbench.loading import stage
from fmtbench.loading.collate import map_tensors
from fmtbench.transforms import rest
from fmtbench.transforms.batching import Batching, Deferral
from fmtbench.transforms.cuda import decoder, layout
from fmtbench.transforms.pending import is_pending

pytestmark = pytest.mark.filterwarnings("error:.*GPU")
COUNT, RING = 12, fmtbench.Reuse(2, cache="encoded")
STEPS = [
    T.RandomResizedCrop(32, scale=(0.5, 1)),
    T.RandomHorizontalFlip(),
    T.ColorJitter(0.3, 0.3, 0.3, 0.1),
    T.Normalize(recipes.MEAN, recipes.STD),
    T.RandomErasing(0.5),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of which the GPU can decode all but three: a PNG, a progressive JPEG, and a turned one."""
    root, exif = tmp_path_factory.mktemp("photographs"), Image.Exif()
    exif[0x112] = 6
    odd = {0: {"progressive": True}, 1: {"exif": exif}, 2: {"format": "PNG"}}
    for number in range(COUNT):
        image = photograph(number, 50 + number, 70 - number).convert("L" if number == 3 else "RGB")
        save(root / "ab"[number % 2] / f"{number}.jpg", image, **odd.get(number, {}))
    return root


def batches(make, passes=1, **options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    loader = make(**options)
    found = [batch for _ in range(passes) for batch in loader]
    loader.close()
    return found


def assert_alike(found, wanted, decibels=40):
    ours, theirs = [], []
    hollow = [map_tensors(own.append, x) for own, x in ((ours, found), (theirs, wanted))]
    assert hollow[0] == hollow[1] and ours
    for one, other in zip(ours, theirs, strict=True):
        assert (type(one), one.stride()) == (type(other), other.stride())
        if one.ndim < 3 or one.dtype == torch.int64:
            assert torch.equal(one, other)
        else:
            assert psnr(one, other, 4 if one.is_floating_point() else 255) >= decibels


def compared(make, process_on="device", decibels=40, passes=1):
    found = batches(make, passes, device="cuda", process_on=process_on)
    assert_alike(found, batches(make, passes, device="cpu"), decibels)
    return found


def loader_of(source, batch_size=4, workers=0, **fixed):
    return lambda **more: Loader(
        fmtbench.open(source), batch_size, workers=workers, **fixed, **more
    )


@pytest.mark.parametrize(
    "options",
    [
        {"transform": STEPS, "workers": 2},
        {"transform": STEPS, "workers": 2, "executor": "thread", "reuse": RING},
        {"transform": STEPS, "memory_format": torch.contiguous_format, "collate": default_collate},
        {
            "transform": [T.RandomCrop(32), T.Normalize(0.5, 0.3, torch.bfloat16)],
            "pairs": fmtbench.Pairs(),
        },
        {"transform": T.Views(STEPS, STEPS[:2], [T.RandomResizedCrop(16), T.GaussianBlur(5)])},
        {"size": (30, 40), "transform": T.Normalize(0.5, 0.3)},
        {"transform": v2.Compose([v2.RandomResizedCrop(32, (0.5, 1)), v2.RandomRotation(20)])},
    ],
)
def test_the_loader_gives_the_same_batches(folder, gpu, options):
    samples = sum(len(batch["label"]) for batch in compared(loader_of(folder, **options)))
    # Once for all its views.
    assert gpu.decoded == samples * 3 // 4 or "pairs" in options
    assert 0 < gpu.launches <= 10 * samples / 4


def test_masks_and_boxes_follow(folder, gpu, tmp_path):
    for path in folder.glob("*/*.jpg"):
        size = Image.open(path).size[::-1]
        ids = Image.fromarray(np.random.default_rng(0).integers(0, 5, size, np.uint8))
        save(tmp_path / "masks" / path.parent.name / f"{path.stem}.png", ids)
    masked = fmtbench.open(folder, masks=tmp_path / "masks", drawn_on="stored")
    make_coco(tmp_path / "coco", [[(2, 3, 20, 15)], [(5, 5, 9, 20), (0, 0, 30, 20)]] * 2)
    for dataset in (masked, fmtbench.open(next((tmp_path / "coco").rglob("*.json")))):
        before, make = gpu.launches, lambda **o: Loader(dataset, 4, transform=STEPS, workers=0, **o)  # noqa: B023
        assert {"mask", "boxes"} & compared(make)[0].keys()
        assert gpu.launches > before


def small(transform):
    for step in transform.transforms[:1]:
        step.size = (32, 32)
    return transform


class Touching(recipes.OwnDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return {
            "own": image * 2 if index % 2 else image,
            "other": self.augment(self.read(self.paths[1])),
            "n": label,
        }


def two_views():
    views = recipes.MultiCrop(2)
    views.large, views.small = (recipes.view(n, (0.4, 1), v1.GaussianBlur(5)) for n in (32, 24))
    return views


def tv_steps():
    cut = [v2.ToImage(), v2.RandomResizedCrop(32, (0.5, 1)), v2.RandomHorizontalFlip()]
    return v2.Compose([*cut, v2.ToDtype(torch.float32, scale=True), v2.RandomErasing(0.5)])


DATASETS = {
    "timm": lambda root: fmtbench.ImageFolder(root, small(recipes.timms())),
    "a wrapper with views": lambda root: fmtbench.ImageFolder(root, two_views()),
    "imread": lambda root: recipes.OwnDataset(root, tv_steps(), fmtbench.imread),
    "Pillow": lambda root: recipes.OwnDataset(root, small(recipes.flat())),
    "a step of its own": lambda root: fmtbench.ImageFolder(
        root, recipes.view(32, (0.4, 1), recipes.PillowBlur())
    ),
    "code after the steps": lambda root: Touching(root, tv_steps(), fmtbench.imread),
}


@pytest.mark.parametrize(("process_on", "decibels"), [("device", 33), ("auto", 100)])
@pytest.mark.parametrize("name", DATASETS)
def test_the_data_loader_gives_the_same_batches(folder, gpu, name, process_on, decibels):
    """A policy's steep steps magnify the last bit, hence fewer decibels than for each kernel."""
    dataset, workers = DATASETS[name](folder), 2 * (name in ("timm", "imread"))
    compared(
        lambda **o: DataLoader(dataset, 4, True, num_workers=workers, **o), process_on, decibels
    )
    assert bool(gpu.launches) == (process_on == "device")
    assert bool(gpu.decoded) == (process_on == "device" and name != "Pillow")


@pytest.mark.parametrize("process_on", ["device", "auto"])
@pytest.mark.parametrize("collate", [lambda items: [*zip(*items, strict=True)], default_collate])
def test_a_collate_of_the_users_own(folder, gpu, process_on, collate):
    dataset = DATASETS["imread"](folder)
    make = lambda **o: DataLoader(dataset, 4, num_workers=1, collate_fn=lambda x: collate(x), **o)  # noqa: E731
    found = compared(make, process_on)
    assert type(found[0][0][0]) is (
        torch.Tensor if collate is default_collate else tv_tensors.Image
    )


@pytest.mark.parametrize("transform", [STEPS[:4], STEPS[3]])
def test_auto_uploads_bytes_and_not_floats(photos, gpu, transform):
    sent = []
    for process_on in ("cpu", "auto"):
        compared(loader_of(photos, 16, transform=transform), process_on, decibels=100)
        sent.append(gpu.uploaded_bytes - sum(sent))
    assert (round(sent[0] / sent[1]), gpu.launches) == (4, 0)


USES = {
    "arithmetic": lambda x: 1 - x * 2,
    "in place": lambda x: (x.mul_(2), x)[1],
    "assigned": lambda x: (x.__setitem__(0, 5), x)[1],
    "reshaped in place": lambda x: torch.ones((x.unsqueeze_(0), x.shape)[1]),
    "numpy": lambda x: torch.from_numpy(np.asarray(x) + x.numpy()),
    "a list": lambda x: torch.tensor(x.tolist()),
    "torch.tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "dlpack": torch.from_dlpack,
    "copied": lambda x: torch.cat([copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))]),
    "stacked": lambda x: torch.stack([torch.stack([x, x])] * 2),
    "stacked across": lambda x: torch.stack([x, x], dim=1),
    "stacked with another": lambda x: torch.stack([torch.ones(x.shape), x]),
    "wrapped": tv_tensors.Image,
    "a step": lambda x: v2.RandomHorizontalFlip(1)(v2.Resize(9)(x)),
    "a fused step": fmtbench.fuse(v2.CenterCrop(9)),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("use", USES)
def test_a_stand_in_is_a_tensor_to_any_other_code(use):
    for steps in (tv_steps(), small(recipes.flat())):
        results = []
        for deferral in (Deferral(), Deferral(True), None):
            torch.manual_seed(0)
            with Batching(deferral):
                image = fmtbench.fuse(steps)(photograph(0, 40, 50))
            assert (image.shape, len(image), image.dtype) == ((3, 32, 32), 3, torch.float32)
            assert is_pending(image) == (deferral is not None)
            results.append(USES[use](image))
        for result in results[:2]:
            assert isinstance(result, type(results[2]))
            assert torch.equal(result, results[2])


def test_a_source_that_is_changed_afterwards_does_not_change_the_image():
    pixels = torch.zeros(3, 8, 8, dtype=torch.uint8)
    with Batching(Deferral(True)):
        image = fmtbench.fuse(v2.RandomResizedCrop(4))(pixels)
    pixels += 9
    assert is_pending(image) and not image.any()


def test_without_the_extra_the_cpu_decodes(folder, gpu, monkeypatch):
    monkeypatch.setattr(decoder, "is_installed", lambda: False)
    compared(loader_of(folder, transform=STEPS))
    assert gpu.launches and not gpu.decoded


def test_memory_is_the_arenas_however_large_the_images(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(layout, "ARENA_BYTES", 400_000)
    monkeypatch.setattr(rest, "HUGE", 40_000)
    monkeypatch.setattr(rest, "_MOST_SENT", 100_000)
    for number, side in enumerate([40, 90, 150, 190, 190, 300, 700] * 2):
        suffix = "png" if number > 10 else "jpg"
        save(tmp_path / "ab"[number % 2] / f"{number}.{suffix}", photograph(number, side, side))
    for transform in (STEPS, [T.GaussianBlur(3), *STEPS]):
        gpu.allocated.clear()
        compared(loader_of(tmp_path, 14, transform=transform), decibels=35, passes=2)
        assert [each.nbytes for each in gpu.allocated] == [400_000, 400_000, 14 * 12 * 32**2] * 2
        assert gpu.decoded


def test_the_stand_in_would_show_an_arena_that_is_used_again_too_soon(folder, gpu, monkeypatch):
    monkeypatch.setattr(layout, "ARENA_BYTES", 200_000)
    make = loader_of(folder, 3 * COUNT, sampler=[*range(COUNT)] * 3, transform=STEPS)
    compared(make, passes=2)
    # As if the stage had only its stream wait, which is what the engine ignores.
    monkeypatch.setattr(stage._Arena, "wait", lambda arena: None)
    with pytest.warns(UserWarning, match="differs from the CPU's"):
        compared(make)


@pytest.mark.parametrize("fault", ["launch", "decode", "driver"])
def test_a_stage_that_fails_its_check_is_left_with_one_warning(folder, gpu, monkeypatch, fault):
    def no_driver(*_):
        raise RuntimeError("NVIDIA's driver is not installed")

    faults = {"launch": lambda *_: None, "decode": lambda *_: ([], None), "driver": no_driver}
    monkeypatch.setattr(gpu, fault.replace("driver", "launch"), faults[fault])
    with pytest.warns(UserWarning, match="so the CPU does") as said:
        compared(loader_of(folder, 2, workers=1, transform=STEPS), decibels=100, passes=2)
    assert sum("GPU" in str(each.message) for each in said) == 1


def test_it_says_when_there_is_nothing_to_leave(folder, gpu):
    with pytest.warns(UserWarning, match="found nothing to leave"):
        compared(loader_of(folder, transform=[*STEPS, lambda sample, rng: sample]), decibels=100)


def test_the_cpu_decodes_what_the_gpu_refuses(folder, gpu, monkeypatch):
    decode = gpu.decode
    monkeypatch.setattr(gpu, "decode", lambda files, places: ([0], decode(files[1:], places[1:])))
    compared(loader_of(folder, 6, transform=STEPS))


@pytest.mark.parametrize("damage", ["cut", "tables", "inside"])
def test_a_damaged_file_is_the_same_error(folder, gpu, monkeypatch, tmp_path, damage):
    shutil.copytree(folder, root := tmp_path / "photos")
    data = (path := root / "b" / "9.jpg").read_bytes()
    half, table = len(data) * 2 // 3, data.index(b"\xff\xc4") + 5
    lost = {"cut": data[:half], "inside": data[:half] + data[-2:]}
    path.write_bytes(lost.get(damage) or data[:table] + b"\xfe" * 16 + data[table + 16 :])
    if damage == "inside":  # The library's CPU decoder would let it pass.
        monkeypatch.setattr(gpu, "decode", lambda files, _: ([*range(len(files))], None))
    make, said = loader_of(root, 1, shuffle=False, transform=T.Resize((20, 20))), []
    for options in ({"device": "cpu"}, {"device": "cuda", "process_on": "device"}):
        with pytest.raises(fmtbench.SourceError, match=r"9\.jpg") as error:
            batches(make, **options)
        said.append(str(error.value))
    assert said[0] == said[1]


@pytest.mark.parametrize("options", [{}, {"size": 40, "reuse": fmtbench.Reuse(2), "workers": 2}])
def test_a_preloaded_dataset_is_augmented_where_it_lies(folder, gpu, options):
    found = compared(loader_of(folder, preload=True, transform=STEPS, **options), passes=2)
    assert_alike(found, batches(loader_of(folder, transform=STEPS, **options), 2, device="cpu"))
    # Less than its pixels, even once.
    assert not gpu.decoded and gpu.uploaded_bytes < 40 * 40 * 3 * 4 * len(found)


def test_a_transform_cannot_change_what_is_preloaded():
    def brighter(sample, rng):
        sample["image"] += 1
        return sample

    samples = [(torch.zeros(3, 4, 4, dtype=torch.uint8), number) for number in range(6)]
    loader = Loader(samples, 3, preload=True, transform=brighter, workers=0, device="cpu")
    assert {int(batch["image"].max()) for _ in range(3) for batch in loader} == {1}


@pytest.mark.cuda
def test_on_a_real_gpu(folder):
    make = loader_of(folder, workers=2, transform=STEPS)
    found = map_tensors(torch.Tensor.cpu, batches(make, 20, process_on="device"))
    assert_alike(found, batches(make, 20, device="cpu"), decibels=30)
