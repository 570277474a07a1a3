"""A run of the user's own transform, loader and step."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from helpers import CLASSES, picture, save
from PIL import Image
from test_run import rows_in

import fmtbench
from fmtbench import transforms as T
from fmtbench.bench.data.source import SourceData
from fmtbench.bench.job.code import Code
from fmtbench.bench.job.fidelity import Reference
from fmtbench.bench.job.job import Job
from fmtbench.bench.job.presets import Preset
from fmtbench.bench.job.steps import Steps
from fmtbench.bench.results.file import IDENTICAL, Results
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.trial.checks import CheckError, check_transformed

QUICK = "--repeats 1 --seconds 0.01 --storage ssd --format hdf5 --reader direct --shuffle block"
MINE = """\
import pathlib, time
import numpy as np, torch
from PIL import Image
from fmtbench import transforms as T

def small(image):
    return torch.from_numpy(np.array(image.resize((16, 16)))).permute(2, 0, 1) / 255

def unsized(image):
    return torch.from_numpy(np.array(image))

def broken(image):
    return image.no_such_method()

def loader(folder):
    files = sorted(pathlib.Path(folder).glob("*/*.jpg"))
    def batches():
        for first in range(0, len(files), 4):
            time.sleep(0.05)
            yield torch.stack([small(Image.open(f)) for f in files[first:][:4]]), torch.zeros(4)
    return batches()

def step(batch):
    images, labels = batch
    assert images.shape == (4, 3, 16, 16)
    time.sleep(0.01)

def bad_step(batch):
    raise RuntimeError("out of memory")

unscaled = [T.CenterCrop(8), lambda image: image]
"""


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    root = tmp_path_factory.mktemp("varied")
    for n in range(48):
        image = picture(n, *[(60, 80), (80, 60), (64, 96), (70, 70)][n // 3 % 4])
        save(root / CLASSES[n % 3] / f"{n}.jpg", image, quality=95)
    return root


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "typo.py").write_text("x = 1\ndef f(:\n")
    return tmp_path


def followed(cli, source, out):
    """The first batch of the advised code, after the advised command."""
    advice, names = json.loads((out / "advice.json").read_text())["ssd"], {}
    if advice["convert"]:
        assert cli("convert", source, out / "data", *advice["convert"]).status == 0
    exec(advice["code"], names)
    return next(iter(names["make_loader"](out / "data" if advice["convert"] else source)))


def test_sizes_and_qualities_are_searched_under_a_preset(cli, varied, tmp_path):
    flags = "--transform train:24 --size 12,40 --quality 30,90 --reuse 1 --limit 32"
    result = cli("run", varied, *QUICK.split(), *flags.split(), "--out", tmp_path)
    assert result.status == 0, result.out + result.err
    rows = {(r["encoding"], r["stored_size"], r["quality"]): r for r in rows_in(tmp_path)}
    assert {(r["transform"], r["status"]) for r in rows.values()} == {("train:24", "ok")}
    psnr = [
        float(rows[key]["psnr"])
        for key in [
            ("jpeg", "12", "30"),
            ("jpeg", "40", "30"),
            ("jpeg", "40", "90"),
            ("raw", "40", ""),
        ]
    ]
    assert psnr == sorted(psnr)
    assert rows["original", "original", ""]["psnr"] == ""
    assert Results.read(tmp_path).settings["fit"] == "shorter"
    images, labels = followed(cli, varied, tmp_path)
    assert (images.shape[1:], images.dtype, len(labels)) == (
        (3, 24, 24),
        torch.float32,
        len(images),
    )


def test_the_users_transform_loader_and_step(cli, varied, home, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    flags = "--transform mine.py:small --baseline mine:loader --step mine.py:step --size original"
    result = cli("run", varied, *QUICK.split(), *flags.split(), "--reuse", "1,2", "--out", "out")
    assert result.status == 0, result.out + result.err
    yours = rows_in(home / "out")[0]
    assert (yours["reader"], float(yours["samples_per_s"]) < 4 / 0.05 * 1.01) == ("yours", True)
    assert "as fast as your loader" in result.out
    assert "unlike work" not in result.out
    assert "Your step waits for data" in result.out
    fed = Results.read(home / "out").feeding[0]
    assert (fed.utilisation < 0.5, fed.rate <= float(yours["samples_per_s"]) + 0.01) == (True, True)
    assert sorted(os.listdir(home)) == ["mine.py", "out", "typo.py"]
    assert followed(cli, varied, home / "out")[0].shape == (4, 3, 16, 16)
    sys.modules.pop("mine")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--transform absent.py:f", ["absent.py", "does not exist"]),
        ("--transform absent.module:f", ["neither installed"]),
        ("--transform trian", ["train, eval, FILE.py:NAME"]),
        ("--transform mine.py:absent", ["mine.py defines no absent"]),
        ("--transform typo.py:f", ["typo.py, line 2", "SyntaxError"]),
        ("--transform mine.py:broken", ["mine.py, line 13", "no_such_method"]),
        ("--transform mine.py:unsized", ["mine.py, line 9", "do not stack", "60x80x3", ".jpg"]),
        ("--transform mine.py:unscaled", ["mine.py, line 31", "(sample, rng)"]),
        ("--baseline mine.py:broken", ["--baseline", "mine.py, line 13"]),
        ("--step mine.py:bad_step", ["--step", "mine.py, line 29", "out of memory"]),
        ("--step mine.py:step --step-time 1ms", ["one of the two"]),
    ],
)
def test_an_error_in_their_code_comes_first_and_leaves_nothing(cli, varied, home, flags, words):
    result = cli("run", varied, *flags.split())
    assert (result.status > 0, result.out, result.err.count("\n")) == (True, "", 1)
    assert all(word in result.err for word in words), result.err
    assert sorted(os.listdir(home)) == ["mine.py", "typo.py"]


@pytest.mark.parametrize(
    ("given", "sizes_differ", "expected"),
    [
        ({}, True, ("train", "shorter", 30)),
        ({}, False, (None, "stretch", 0)),
        ({"size": "64"}, True, (None, "stretch", 0)),
        ({"size": "256", "fit": "shorter"}, False, ("train", "shorter", 0)),
        ({"size": "160,original"}, False, ("train", "shorter", 30)),
        ({"size": "256", "transform": "eval"}, True, ("eval", "shorter", 0)),
    ],
)
def test_the_default_transform_and_fit(given, sizes_differ, expected):
    settings = RunSettings(**given).settled(sizes_differ)
    assert (settings.transform, settings.fit, settings.min_psnr) == expected


def test_a_file_with_the_name_of_another_module(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (tmp_path / "it's").mkdir()
    (tmp_path / "it's" / "json.py").write_text("dumps = 7")
    assert Code.named("step", f"{tmp_path}/it's/json.py:dumps").load() == 7


def steps_of(dataset, *steps):
    code = type("Given", (), {"load": lambda _: steps})()
    return Steps(Job(code), dataset.fields)


def test_the_baselines_eval_is_the_loaders(varied):
    dataset, preset = fmtbench.open(varied), Preset("eval", 42)
    steps = steps_of(dataset, *preset.code("eval").load())
    index = dataset.keys.index("ant/0.jpg")
    theirs = preset(Image.open(varied / "ant/0.jpg"))
    assert (steps.picture(dataset[index], 0) - theirs).abs().max() < 2 / 255 / 0.22


def test_psnr_is_of_the_pixels_before_they_are_normalised(varied):
    dataset = fmtbench.open(varied)
    steps = steps_of(dataset, T.RandomResizedCrop(32), T.Normalize(0.4, 0.2))
    originals = [sample | {"image": sample["image"].clamp(max=250)} for sample in dataset]
    brighter = [sample | {"image": sample["image"] + 5} for sample in originals]
    reference = Reference(steps, originals)
    assert reference.fidelity(brighter, False).psnr == pytest.approx(
        20 * np.log10(255 / 5), abs=0.2
    )
    assert reference.fidelity(originals, False).psnr == IDENTICAL


def test_a_transform_that_cannot_repeat_a_crop_has_no_psnr(varied):
    dataset, rng = fmtbench.open(varied), np.random.default_rng()
    steps = steps_of(dataset, lambda sample, _: T.RandomResizedCrop(32)(sample, rng))
    assert Reference(steps, [*dataset]).fidelity([*dataset], False) is None


@pytest.mark.parametrize(
    ("step", "ignores"), [(T.RandomResizedCrop(32), True), (T.CenterCrop(32), False)]
)
def test_a_crop_in_pixels_forbids_storing_smaller(varied, step, ignores):
    dataset = fmtbench.open(varied)
    assert steps_of(dataset, step).ignores_scale(dataset[0], 32) == ignores


def test_a_transformed_batch_is_checked():
    batch = {
        "image": torch.ones(2, 3),
        "label": torch.tensor([5, 7]),
        "index": torch.tensor([1, 2]),
    }
    check_transformed(batch, np.array([0, 5, 7]))
    with pytest.raises(CheckError, match="labels of other samples"):
        check_transformed(batch, np.array([5, 7, 0]))
    with pytest.raises(CheckError, match="came with 1 samples"):
        check_transformed(batch | {"image": torch.ones(1, 3)}, None)


def test_a_spread_of_the_samples_is_checked(cli, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("fmtbench.bench.data.source.MOST_CHECKED", 3)
    real = SourceData._expected

    def last_is_wrong(data, table, variant):
        found = real(data, table, variant)
        assert len(found) == 3
        found[-1] += variant.encoding == "jpeg"
        return found

    monkeypatch.setattr(SourceData, "_expected", last_is_wrong)
    flags = ("--transform", "eval:16", "--size", 20, "--encoding", "jpeg", "--reuse", 1)
    cli("run", photos, *QUICK.split(), *flags, "--out", tmp_path)
    last = Results.read(tmp_path).data.count - 1
    assert {row["format"]: row["status"] for row in rows_in(tmp_path)} == {
        "folder": "ok",
        "hdf5": f"failed check: sample {last} was not delivered as the source has it",
    }


def test_a_bad_file_outside_that_spread_is_named_where_it_lies(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fmtbench.bench.data.source.MOST_CHECKED", 1)
    for number in range(24):
        save(tmp_path / "in" / "ab"[number // 12] / f"{number:02}.jpg", picture(number))
    bad = tmp_path / "in" / "a" / "05.jpg"
    bad.write_bytes(bad.read_bytes()[:-200])
    ran = cli(
        "run", tmp_path / "in", *QUICK.split(), "--transform", "eval:16", "--out", tmp_path / "o"
    )
    assert (ran.status, str(bad) in ran.err, (tmp_path / "o").exists()) == (1, True, False)
