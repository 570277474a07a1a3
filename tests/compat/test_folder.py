"""`ImageFolder` and `DatasetFolder` with torchvision's arguments, attributes and subclasses."""

import pickle
import random

import numpy as np
import pytest
import torch
import torchvision
from helpers import make_photos, picture, run_python, save
from PIL import Image, ImageFile, UnidentifiedImageError
from torchvision import datasets
from torchvision.transforms import v2

import fmtbench
from fmtbench.compat.folder import DatasetFolder, ImageFolder


@pytest.fixture
def root(tmp_path):
    return make_photos(tmp_path / "photos", 9)


def summed(image):
    return int(np.asarray(image).sum())


def view(dataset):
    items = [dataset[index] for index in range(len(dataset))]
    return dataset.classes, dataset.class_to_idx, dataset.samples, dataset.extensions, items


def assert_as_torchvision(ours, theirs):
    assert view(ours) == view(theirs)
    loaded = [(int(x), int(y)) for b in fmtbench.DataLoader(ours, 4) for x, y in zip(*b)]  # noqa: B905
    assert loaded == view(theirs)[-1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loader": datasets.folder.default_loader},
        {"loader": lambda path: Image.open(path).convert("L")},
        {"is_valid_file": lambda path: not path.endswith("3.jpg")},
        {"is_valid_file": lambda path: "bee" in path, "allow_empty": True},
    ],
)
@pytest.mark.parametrize("odd", ["ant/more/0.png", "ant/moving.gif", ".hidden/0.jpg"])
def test_the_same_files_and_items(root, options, odd):
    save(root / odd, picture(20))
    ours, theirs = (kind(root, summed, **options) for kind in (ImageFolder, datasets.ImageFolder))
    assert_as_torchvision(ours, theirs)
    assert ours.imgs is ours.samples and ours.targets == theirs.targets
    assert isinstance(ours, datasets.ImageFolder) and isinstance(ours, datasets.VisionDataset)
    assert str(ours).splitlines()[:3] == str(theirs).splitlines()[:3]


def test_empty_and_missing_folders(root):
    (root / "bat").mkdir()
    with pytest.raises(FileNotFoundError, match="no valid file for the classes bat"):
        ImageFolder(root)
    pair = (kind(root, summed, allow_empty=True) for kind in (ImageFolder, datasets.ImageFolder))
    assert_as_torchvision(*pair)
    for path in (root / "bat", root / "absent"):
        for options in ({}, {"is_valid_file": bool}):
            with pytest.raises(FileNotFoundError):
                ImageFolder(path, **options)


def test_a_dataset_folder_of_arrays(tmp_path):
    for number in range(6):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        np.save(folder / f"{number}.npy", np.full(3, number))
    (tmp_path / "a/notes.txt").touch()
    ours, theirs = (
        kind(tmp_path, np.load, (".npy",), summed, lambda target: -target)
        for kind in (DatasetFolder, datasets.DatasetFolder)
    )
    assert_as_torchvision(ours, theirs)
    part = fmtbench.subset(ours, [4, 0])
    assert ([*part], part.samples) == ([theirs[4], theirs[0]], theirs.samples[4::-4])
    reused = fmtbench.DataLoader(ours, 3, True, reuse=fmtbench.Reuse(2), cache=fmtbench.Cache())
    assert sorted(torch.cat([x for x, _ in reused]).tolist()) == sorted([*range(0, 18, 3)] * 2)
    with pytest.raises(ValueError, match="one of extensions and is_valid_file"):
        DatasetFolder(tmp_path, np.load)


CHANGES = {
    "cut": lambda dataset: setattr(dataset, "samples", dataset.samples[2:5]),
    "relabelled": lambda dataset: dataset.imgs.__setitem__(1, (dataset.imgs[1][0], 7)),
    "shuffled": lambda dataset: random.Random(0).shuffle(dataset.samples),
    "loader": lambda dataset: setattr(dataset, "loader", len),
    "targets alone": lambda dataset: setattr(dataset, "targets", []),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_items_follow_later_changes(root, change):
    ours, theirs = ImageFolder(root, summed), datasets.ImageFolder(root, summed)
    loader = fmtbench.DataLoader(ours, None)
    change(ours), change(theirs)
    assert_as_torchvision(ours, theirs)
    assert_as_torchvision(pickle.loads(pickle.dumps(ours)), theirs)
    assert [*map(tuple, loader)] == [*theirs]
    assert [*fmtbench.subset(ours, [2, 1])] == [theirs[2], theirs[1]]


def subclass(base):
    class WithPaths(base):
        def __getitem__(self, index):
            path, target = self.samples[index]
            return self.transform(self.loader(path)), target

    return WithPaths


def test_subclasses(root, tmp_path):
    theirs = datasets.ImageFolder(root, summed)
    assert_as_torchvision(subclass(ImageFolder)(root, summed), theirs)
    fmtbench.convert(root, tmp_path / "out", formats="hdf5", encoding="original")
    stored = subclass(ImageFolder)(tmp_path / "out/hdf5", summed)
    del stored.samples[0]
    assert [stored[index] for index in range(len(stored))] == [*theirs][1:]
    assert len(ImageFolder(stored.root, is_valid_file=lambda path: "bee" in path)) == 3
    with pytest.raises(fmtbench.UsageError, match="need a folder of loose files"):
        ImageFolder(stored.root, loader=np.load)
    chosen = {"find_classes": lambda self, _: (["cat", "ant"], {"cat": 0, "ant": 1})}
    kinds = (type("Chosen", (base,), chosen) for base in (ImageFolder, datasets.ImageFolder))
    assert_as_torchvision(*(kind(root, summed) for kind in kinds))


def test_torchvisions_wrapper_for_v2(root):
    steps = v2.Compose([v2.CenterCrop(8), v2.PILToTensor()])
    ours, theirs = (
        datasets.wrap_dataset_for_transforms_v2(kind(root, steps))
        for kind in (ImageFolder, torchvision.datasets.ImageFolder)
    )
    torch.testing.assert_close(ours[4], theirs[4])


@pytest.mark.parametrize("transform", [summed, v2.Compose([v2.CenterCrop(24), summed])])
def test_pillows_settings_and_errors(root, monkeypatch, transform):
    path = save(root / "ant/0.jpg", picture(0, 200, 200))
    path.write_bytes(path.read_bytes()[:2000])
    ours, theirs = ImageFolder(root, transform), datasets.ImageFolder(root, transform)
    with pytest.raises(OSError, match=r"ant/0\.jpg"):
        ours[0]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_as_torchvision(ours, theirs)
    path.write_text("no image")
    with pytest.raises(UnidentifiedImageError):
        ours[0]


def test_imread_refuses_a_damaged_jpeg_when_pillow_does(tmp_path):
    """So that a Dataset which skips bad files still catches them."""
    path, rng, refused = tmp_path / "0.jpg", np.random.default_rng(0), 0
    for number in range(200):
        picture(0, 96, 96).save(path, progressive=bool(number % 2))
        data = bytearray(path.read_bytes())
        at = rng.integers(data.index(b"\xff\xda") + 14, len(data) - 102)
        data[at : at + 100] = rng.bytes(100)
        path.write_bytes(data)
        try:
            expected = Image.open(path).convert("RGB").tobytes()
        except OSError:
            refused += 1
            with pytest.raises(OSError):
                fmtbench.imread(path)
        else:
            assert fmtbench.imread(path).tobytes() == expected
    assert refused > 10


def test_without_torchvision(root):
    code = """
import sys; sys.modules["torchvision"] = None
from fmtbench.compat.folder import DatasetFolder, ImageFolder
print(len(ImageFolder(sys.argv[1])), DatasetFolder(sys.argv[1], len, ".png").classes)
"""
    save(root / "bee/more.png", picture(0))
    assert run_python(code, root) == "10 ['ant', 'bee', 'cat']\n"
