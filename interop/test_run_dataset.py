"""`fmtbench run` with Albumentations and OpenCV, and its advice followed."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import make_coco, picture, save
from PIL import Image

QUICK = "--repeats 1 --seconds 0.01 --storage ssd --reuse 1 --reader direct --shuffle block"
MINE = """\
import os
import albumentations as A, cv2, torch
from albumentations.pytorch import ToTensorV2

usual = A.Compose([A.RandomResizedCrop((16, 16)), A.HorizontalFlip(), A.Normalize(), ToTensorV2()])
exact = A.Compose([A.RandomCrop(16, 16), A.HorizontalFlip(), ToTensorV2()])
boxed = A.Compose(
    [A.HorizontalFlip(p=1), ToTensorV2()], A.BboxParams("pascal_voc", label_fields=["kinds"])
)

class Birds(torch.utils.data.Dataset):
    def __init__(self, path):
        self.files = [os.path.join(path, name) for name in sorted(os.listdir(path))]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = cv2.cvtColor(cv2.imread(self.files[index]), cv2.COLOR_BGR2RGB)
        return {"x": usual(image=image)["image"], "y": index}
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "their-own.py").write_text(MINE)
    for n in range(16):
        image = picture(n, 6, 8).resize((80, 60))
        save(tmp_path / f"birds/{n}.jpg", image, quality=95)
        save(tmp_path / f"images/{n}.png", image)
        save(tmp_path / f"masks/{n}.png", Image.fromarray(np.array(image)[..., 0]))
    return tmp_path


def advice_for(arguments):
    command = [sys.executable, "-m", "fmtbench", "run", *f"{arguments} {QUICK} --out out".split()]
    subprocess.run(command, check=True)
    with open("out/advice.json") as file:
        return json.load(file)["ssd"]


def batches(entry, key, source, *flags):
    if entry["convert"]:
        command = ["convert", source, "data", "--overwrite", *entry["convert"], *flags]
        subprocess.run([sys.executable, "-m", "fmtbench", *command], check=True)
    names = {}
    exec(entry[key], names)
    return [*names["make_loader"]("data" if entry["convert"] else source)]


def test_a_dataset_with_opencv_and_albumentations(home):
    offer = advice_for("birds --dataset their-own.py:Birds")["with_loss"]
    assert 25 < offer["psnr"] < 60
    assert sum(len(batch["y"]) for batch in batches(offer, "code", "birds")) == 16
    split = json.loads((home / "out/results.json").read_text())["variants"][0]["split"]
    assert min(split["decoding"], split["augmenting"]) > 0


def test_a_pipeline_as_the_transform(home):
    advice = advice_for("birds --transform their-own.py:usual --format hdf5")
    assert 25 < advice["with_loss"]["psnr"] < 60
    one, other = (batches(advice, "validation", "birds")[0][0] for _ in range(2))
    assert (one.shape[1:], torch.equal(one, other)) == ((3, 16, 16), True)


def test_a_pipeline_moves_the_masks(home):
    advice = advice_for("images --masks masks --transform their-own.py:exact --format folder")
    for batch in batches(advice, "code", "images"):
        assert torch.equal(batch["image"][:, 0].long(), batch["mask"].long())


def test_a_pipeline_moves_the_boxes(home):
    (home / "objects").mkdir()
    source = make_coco(home / "objects", [[[1, 2, 3, 4]]] * 16)
    advice = advice_for(f"{source} --transform their-own.py:boxed --format folder")
    batch = batches(advice, "code", str(source))[0]
    width = batch["image"].shape[-1]
    torch.testing.assert_close(batch["boxes"][0], torch.tensor([[width - 3.0, 2, width - 1, 4]]))
    assert batch["labels"][0].dtype == torch.int64
