"""A run of the user's own Dataset, and copies that keep the source's layout."""

import json
import os
import sys
import time
from contextlib import ExitStack
from multiprocessing import active_children
from pathlib import Path

import pytest
import torch
from helpers import picture, save, snapshot
from PIL import Image
from test_following import advice_of, loader_of
from test_run import rows_in

from fmtbench.bench.results.file import Results
from fmtbench.bench.schedule.run import Run
from fmtbench.bench.schedule.search import Search
from fmtbench.bench.settings import DATASET_READERS, RunSettings
from fmtbench.bench.trial import theirs
from fmtbench.bench.trial.checks import CheckError
from fmtbench.bench.trial.spec import Setup

QUICK = ("--repeats", 1, "--seconds", 0.01, "--storage", "ssd", "--out", "out")
MINE = """\
import csv, os
import torch
from PIL import Image
from torchvision import transforms as T

class Birds(torch.utils.data.Dataset):
    def __init__(self, path, crop=T.RandomResizedCrop(16)):
        listed = path if path.endswith(".csv") else os.path.join(path, "birds.csv")
        self.rows, self.home = [*csv.DictReader(open(listed))], os.path.dirname(listed)
        self.augment = T.Compose([crop, T.ToTensor()])

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        image = Image.open(os.path.join(self.home, self.rows[index]["file"])).convert("RGB")
        return self.augment(image), int(self.rows[index]["label"])

def in_pixels(path):
    return Birds(path, T.CenterCrop(16))

def elsewhere(path):
    return Birds("birds")

def broken(path):
    return Birds(path, lambda image: image.no_such_method())

def loader(path):
    return torch.utils.data.DataLoader(Birds(path), 4)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setattr(Search, "run", lambda search: search._try(Setup(1)))
    Path("their-own.py").write_text(MINE)
    for n in range(24):
        save(tmp_path / f"birds/images/{n}.jpg", picture(n, 6, 8).resize((80, 60)), quality=95)
    rows = "".join(f"images/{n}.jpg,{n % 3}\n" for n in range(24))
    Path("birds/birds.csv").write_text(f"file,label\n{rows}")
    return tmp_path


def test_the_advice_and_the_offer_keep_their_class(cli, home, monkeypatch):
    monkeypatch.setattr("fmtbench.bench.schedule.cases.DATASET_READERS", ("torch", "exec"))
    before = snapshot(home / "birds")
    result = cli("run", "birds", "--dataset", "their-own.py:Birds", "--limit", 16, *QUICK)
    assert result.status == 0, result.out + result.err
    assert {(r["format"], r["stored_size"], r["status"]) for r in rows_in(home / "out")} == {
        ("folder", "original", "ok"),
        ("folder", "18", "ok"),
    }
    results = Results.read(home / "out")
    split = results.variants[0].split
    assert min(split["reading"], split["decoding"], split["augmenting"]) > 0
    assert (results.data.count, "Where a sample's time goes" in result.out) == (16, True)
    advice = json.loads(Path("out/advice.json").read_text())["ssd"]
    offer = advice["with_loss"]
    assert (advice["convert"], advice["lossless"], 25 < offer["psnr"] < 60) == (None, True, True)
    assert cli("convert", "birds", "smaller", *offer["convert"]).status == 0
    for entry, path in ((advice, "birds"), (offer, "smaller")):
        assert type(loader_of(entry["code"], path).dataset).__name__ == "Birds"
        labels = torch.cat([labels for _, labels in loader_of(entry["validation"], path)])
        assert labels.tolist() == [0, 1, 2] * 8
    assert snapshot(home / "birds") == before


@pytest.mark.parametrize(
    ("name", "words"),
    [("in_pixels", "depends on the image's size"), ("elsewhere", "from the path that it is given")],
)
def test_no_smaller_copy_is_offered_where_it_would_mislead(home, name, words):
    run = Run(RunSettings("birds", storages=("ssd",), dataset=f"their-own.py:{name}"))
    with ExitStack() as stack:
        data = run._origin.make(home, stack, print)
    assert (len(data.copies), words in data.notes[0]) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("birds --dataset absent.py:f", ["absent.py", "does not exist"]),
        ("birds --dataset their-own.py:absent", ["their-own.py defines no absent"]),
        ("birds --dataset their-own.py:broken", ["their-own.py, line 26", "no_such_method"]),
        ("birds --dataset their-own.py:loader", ["their-own.py, line 28", "--baseline"]),
        ("birds/images --dataset their-own.py:Birds", ["their-own.py, line 9", "birds.csv"]),
        ("birds --dataset their-own.py:Birds --transform train", ["leave out --transform"]),
        ("--dataset their-own.py:Birds", ["needs the SOURCE"]),
    ],
)
def test_an_error_names_their_file_and_line(cli, home, arguments, words):
    result = cli("run", *arguments.split())
    assert (result.status > 0, result.out, result.err.count("\n")) == (True, "", 1)
    assert all(word in result.err for word in words), result.err
    assert sorted(os.listdir(home)) == ["birds", "their-own.py"]


def test_a_loader_that_changes_their_targets_fails_its_check(home, monkeypatch):
    job = Run(RunSettings("birds", storages=("ssd",), dataset="their-own.py:Birds")).job
    arguments = (job, home / "birds", "fmtbench", torch.device("cpu"))
    theirs.check_as_under_torch(*arguments)
    real = theirs.DataLoader
    wrong = lambda *given, **named: ([x, y + 1] for x, y in real(*given, **named))  # noqa: E731
    monkeypatch.setattr(theirs, "DataLoader", wrong)
    with pytest.raises(CheckError, match="other targets"):
        theirs.check_as_under_torch(*arguments)


def test_a_list_is_given_to_their_loader_and_copied_as_a_folder(cli, home):
    flags = "--baseline their-own.py:loader --transform train:16 --format folder --size 20"
    flags += " --reader direct --reuse 1 --limit 16"
    result = cli("run", "birds/birds.csv", *flags.split(), *QUICK)
    assert result.status == 0, result.out + result.err
    assert [(row["reader"], row["stored_size"]) for row in rows_in(home / "out")] == [
        ("yours", "original"),
        ("library", "original"),
        ("direct", "original"),
        ("direct", "20"),
    ]
    offer = json.loads(Path("out/advice.json").read_text())["ssd"]["with_loss"]
    assert cli("convert", "birds/birds.csv", "smaller", *offer["convert"]).status == 0
    loader = loader_of(offer["code"], "smaller")
    assert (loader.dataset[0]["image"].shape[1], sum(len(y) for _, y in loader)) == (20, 24)


@pytest.mark.parametrize("reader", DATASET_READERS)
def test_each_loader_is_up_and_idle_at_the_start_and_its_code_runs(home, monkeypatch, reader):
    run = Run(RunSettings("birds", storages=("ssd",), dataset="their-own.py:Birds"))
    device, before, seen, real = torch.device("cpu"), len(active_children()), [], Image.open
    loader = theirs.DatasetLoader(run.job, home / "birds", reader, device, batch_size=4, workers=1)
    loader.truncate(10)
    monkeypatch.setattr(Image, "open", lambda path: Path("read").touch() or real(path))

    def ready():
        time.sleep(0.1)
        seen.append((len(active_children()) - before, os.path.exists("read")))

    batches = [*loader.epoch_batches(ready)]
    assert (seen, len(batches), os.path.exists("read")) == ([(1, False)], 3, True)
    assert all(torch.equal(batch["theirs"][1], batch["index"] % 3) for batch in batches)
    code = advice_of(run, reader=reader)["code"]
    assert ("fuse='all'" in code, "fmtbench" in code) == (reader == "exec", reader != "torch")
    assert sum(len(labels) for _, labels in loader_of(code, "birds")) == 24
