"""The advised code, run as it would be pasted. Its figures are made up, and its job is real."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import picture, save
from PIL import Image

import fmtbench
from fmtbench.bench.results.file import Results
from fmtbench.bench.schedule.run import Run
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.trial.baselines import BaselineLoader
from fmtbench.report.recipe import to_json

pytestmark = pytest.mark.filterwarnings("ignore:.* steps that are not fused")
MINE = """\
import numpy as np, torch
from torchvision import transforms as T
from torchvision.transforms import v2

seg = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), v2.RandomCrop(16)])
usual = T.Compose([T.RandomResizedCrop(16), T.ColorJitter(0.4), T.ToTensor(), T.Normalize(1, 1)])

def pair(image, mask):
    return seg(image, mask)

def tone(image):
    return torch.from_numpy(np.array(image.point(lambda value: value))).permute(2, 0, 1)

def noisy(image):
    return tone(image) + torch.rand(())

def flip(image):
    return tone(image).flip(2)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Each mask is the red of its image."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("their-job.py").write_text(MINE)
    for split, count in (("train", 6), ("val", 4)):
        for n in range(count):
            image = picture(n, 24, 32)
            save(tmp_path / "images" / split / "ab"[n % 2] / f"{n}.png", image)
            save(tmp_path / "flat" / f"{n}.png", image)
            save(tmp_path / "masks" / f"{n}.png", Image.fromarray(np.array(image)[..., 0]))
    return tmp_path


def advised(source, transform, converts=False, device="cpu", **options):
    run = Run(RunSettings(source, options, ("ssd",), transform=transform, device="cpu"))
    return run.job, advice_of(run, converts, device)


def advice_of(run, converts=False, device="cpu", reader="direct"):
    """The entry of advice.json, had this reader been fastest."""
    results = Results.read(Path(__file__).parents[1] / "fixtures/results-1.json")
    origin, case = run._origin, results.cases[0]
    case = replace(case, reader=reader, reuse=1, shuffle="global", encoding="original")
    case.format, case.trials = (
        "hdf5" if converts else "folder",
        [replace(case.trials[0], workers=0)],
    )
    copy = replace(results.copies[0], format=case.format, conversion_seconds=converts or None)
    splits = {name: getattr(origin, name) for name in ("split", "validation_split", "split_paths")}
    results = replace(results, cases=[case], controls=[], extras=[], copies=[copy], feeding=[])
    results.data = replace(results.data, size=None, batch_size=8, **splits)
    results.settings, results.job = asdict(run.settings), run.job.describe()
    results.machine["device"] = device
    return json.loads(to_json(results))[case.storage]


def loader_of(code, path):
    names = {}
    exec(code, names)
    return names["make_loader"](path)


@pytest.mark.parametrize("name", ["seg", "pair", "tone"])
def test_the_advised_loader_and_the_baseline_deliver_the_masks(home, name):
    job, advice = advised("flat", f"their-job.py:{name}", masks="masks")
    dataset = fmtbench.open("flat", masks="masks")
    baseline = BaselineLoader(dataset, 8, 0, 0, torch.device("cpu"), job=job)
    for loader in (baseline, *(loader_of(advice[key], "flat") for key in ("code", "validation"))):
        (batch,) = loader
        assert torch.equal(batch["image"][:, 0].long(), batch["mask"].long())


def test_a_function_that_would_leave_the_masks_behind_is_refused(home):
    with pytest.raises(fmtbench.Error, match=r"their-job.py, line 17.*leaves 'mask' where it was"):
        advised("flat", "their-job.py:flip", masks="masks")


def test_the_advised_loader_delivers_captions(home):
    for n in range(6):
        Path(f"flat/{n}.txt").write_text(f"number {n}")
    (batch,) = loader_of(advised("flat", "their-job.py:usual")[1]["code"], "flat")
    assert (batch["image"].shape, min(batch["text"])) == ((6, 3, 16, 16), "number 0")


@pytest.mark.parametrize("converts", [False, True])
@pytest.mark.parametrize("transform", ["train:16", "their-job.py:usual"])
def test_validation_is_its_own_split_in_order_with_no_chance(cli, home, transform, converts):
    advice = advised("images", transform, converts)[1]
    if converts:
        assert cli("convert", "images", "data", *advice["convert"]).status == 0
    path = "data" if converts else "images"
    ((trained, _),), loader = loader_of(advice["code"], path), loader_of(advice["validation"], path)
    ((first, labels),), ((second, _),) = loader, loader
    assert (len(trained), labels.tolist(), first.shape) == (6, [0, 0, 1, 1], (4, 3, 16, 16))
    assert (torch.equal(first, second), first.min() < 0) == (True, True)
    assert "persistent_workers" not in advice["code"]


def test_validation_says_so_where_the_transform_stays_random(home):
    codes = (advised("images", f"their-job.py:{n}")[1]["validation"] for n in ("noisy", "tone"))
    assert ["Put the one that you validate with here" in code for code in codes] == [True, False]


def test_pixels_become_floats_after_they_have_crossed_to_a_gpu(home, monkeypatch):
    code = advised("images", "train:16", device="NVIDIA H100")[1]["code"]
    monkeypatch.setattr(fmtbench, "Loader", lambda dataset, **given: given)
    given = loader_of(code, "images")
    names = [[type(step).__name__ for step in given[n]] for n in ("transform", "batch_transform")]
    assert names == [["RandomResizedCrop", "RandomHorizontalFlip"], ["Normalize", "function"]]
