"""`fmtbench exec`: a script sees what it sees without it, and gets a report."""

import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_photos, picture, save
from PIL import Image
from torch.utils import data
from torch.utils._pytree import tree_leaves
from torchvision import transforms as T

import fmtbench
from fmtbench.compat.script import everywhere, settings
from fmtbench.compat.script.report import report
from fmtbench.compat.script.takeover import taken_over
from fmtbench.transforms.lazy import LazyImage

SCRIPTS = Path(__file__).with_name("scripts")
SHAPES = ("imagenet_example", "references", "timms", "diffusion", "own")
EXEC = (sys.executable, "-m", "fmtbench", "exec")


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """What the script saw and printed: by itself, under exec, and observed."""
    root = tmp_path_factory.mktemp("exec")
    make_photos(root / "photos", 24)
    launchers = {"plain": [sys.executable], "exec": EXEC, "observed": [*EXEC, "--observe"]}
    runs = {}
    for name, launcher in launchers.items():
        runs[name] = run(*launcher, SCRIPTS / "shapes.py", root / "photos", root / name, *SHAPES)
        assert runs[name].returncode == 0, runs[name].stderr
        runs[name].seen = torch.load(root / name)
    return runs


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("mode", "levels"), [("exec", 3), ("observed", 0)])
def test_a_script_sees_the_same_samples(shapes, shape, mode, levels):
    assert shapes[mode].stdout == shapes["plain"].stdout
    ours, theirs = (tree_leaves(shapes[name].seen[shape]) for name in (mode, "plain"))
    for found, expected in zip(ours, theirs, strict=True):
        if isinstance(expected, torch.Tensor):
            # A level of a normalised image is about 1/57.
            atol = levels / 57 * (expected.ndim == 4)
            torch.testing.assert_close(found, expected, rtol=0, atol=atol)
        else:
            assert found == expected


def sections(text):
    found = re.findall(r"^fmtbench: (.*)\n((?:  .*\n)+)", text, re.MULTILINE)
    return {name: " ".join(body.split()) for name, body in found}


def test_the_report_covers_each_loader(shapes):
    taken, observed = (sections(shapes[mode].stderr) for mode in ("exec", "observed"))
    assert taken.keys() == observed.keys()
    by_kind = {name.split()[0]: body for name, body in taken.items()}
    fused = {"ImageFolder", "Subset", "ImageDataset", "Captioned", "Photos", "Stream"}
    assert by_kind.keys() == fused | {"range"}
    for kind in fused:
        assert re.search(r"waited \d+% .* reading \d+%.* fused with decoding.* next", by_kind[kind])
    assert "torch's, since its dataset is an IterableDataset" in by_kind["Stream"]
    assert "since it makes its own iterator" in by_kind["range"]
    assert all(re.search(r" at shapes\.py:\d+( #2)?$", name) for name in taken)
    assert all("fused nothing" in body for body in observed.values())


def test_spawned_ranks_and_workers(tmp_path):
    result = run(*EXEC, SCRIPTS / "ranks.py", save(tmp_path / "0.jpg", picture(0)))
    assert result.stdout == f"{[[index, 'LazyImage'] for index in (0, 2, 4, 6)]}\n", result.stderr
    (body,) = sections(result.stderr).values()
    assert "4 batches, 1 worker" in body and "decoding" in body


@pytest.mark.parametrize(
    "code",
    [
        "import sys; print(sys.argv, __name__, sys.path, input(), 'numpy' in sys.modules); exit(7)",
        "import signal; print([*map(signal.getsignal, (2, 13, 15))]); signal.raise_signal(15)",
        "import sitecustomize\nprint(sitecustomize.MINE)\ndef fail(): raise KeyError(1)\nfail()",
        "not python (",
    ],
)
def test_the_process_is_the_scripts_own(tmp_path, code):
    (tmp_path / "sitecustomize.py").write_text("MINE = 1")
    (tmp_path / "train.py").write_text(code)
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    options = {"cwd": tmp_path, "input": "typed", "env": os.environ | {"PYTHONPATH": paths}}
    options["env"]["TMPDIR"] = str(tmp_path)
    arguments = ("train.py", "--observe", "--help", "--", "-m", "a b")
    ours, theirs = run(*EXEC, *arguments, **options), run(sys.executable, *arguments, **options)
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    assert re.sub("fmtbench: the script used no .*\n", "", ours.stderr) == theirs.stderr
    assert ours.returncode < 0 or not [*tmp_path.glob("fmtbench*")]


def test_an_error_in_a_dataset_and_then_ctrl_c(tmp_path):
    (tmp_path / "train.py").write_text(
        "import time, torch; torch.multiprocessing.set_start_method('fork')\n"
        "class Faulty:\n"
        "    def __getitem__(self, index):\n"
        "        return 1 / (index - 4)\n"
        "try:\n"
        "    [*torch.utils.data.DataLoader(Faulty(), sampler=range(9), num_workers=1)]\n"
        "except ZeroDivisionError as error:\n"
        "    print(repr(str(error)), flush=True)\n"
        "    time.sleep(100)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*EXEC, tmp_path / "train.py"], **pipes) as process:
        assert 'train.py", line 4, in __getitem__' in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        err = process.stderr.read()
    assert process.returncode == -signal.SIGINT
    assert re.search(
        r"KeyboardInterrupt\n\nfmtbench: Faulty by range at train.py:6\n.*4 batches", err
    )


def test_what_cannot_be_run_is_refused(cli, tmp_path):
    result = cli("exec", tmp_path / "absent.py")
    assert result.status == 1 and f"{tmp_path / 'absent.py'} does not exist" in result.err
    assert "Unknown device 'gpu'" in cli("exec", "--device", "gpu", __file__).err
    assert "takes no --device" in cli("exec", "--observe", "--device", "cuda", __file__).err


class Calls(data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.function()


def fetched(function):
    return next(taken_over(data.DataLoader(Calls(function), None, collate_fn=lambda item: item)))


def test_batches_go_to_the_device():
    assert next(taken_over(data.DataLoader(range(4), 2), "meta")).device.type == "meta"


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_pillow_keeps_its_meaning(tmp_path, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(tmp_path / "0.jpg", picture(0, 64, 48).convert(mode), exif=exif)

    def uses():
        with Image.open(path) as opened:
            images = [opened.convert("RGB"), opened.convert("RGB")]
        with path.open("rb") as file:
            images.append(Image.open(file).convert("RGB"))
        drafted = Image.open(path)
        drafted.draft(None, (12, 16))
        images += [opened, drafted.convert("RGB"), Image.open(path).convert("L")]
        images[0].putpixel((0, 0), (1, 2, 3))
        return [(np.array(image).tolist(), dict(image.getexif())) for image in images]

    assert fetched(uses) == uses()


def test_nothing_changes_outside_fetching(tmp_path, monkeypatch):
    path, steps, kinds = save(tmp_path / "0.jpg", picture(0)), T.Compose([T.ToTensor()]), []
    everywhere.prepare.cache_clear()

    def note():
        image = Image.open(path).convert("RGB")
        steps(image)
        # Only a program leaves a lazy image as it is.
        kinds.append((type(image) is LazyImage, getattr(image, "source", None) is not None))

    def in_both_threads():
        note()
        thread = threading.Thread(target=note)
        thread.start(), thread.join()

    fetched(in_both_threads), note()
    assert kinds == [(True, True), (False, False), (False, False)]


WAIT = {"name": "D", "pid": 1, "unchanged": None, "delegated": None, "workers": 4, "kept": False}
WAIT |= {"size": 8, "batches": 100, "passes": 1, "waited": 5.0, "starting": 0.1, "looped": 10.0}
WORK = {"name": "D", "samples": 1000, "seconds": 8.0, "split": [0, 1, 1, 0], "libraries": []}


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({"waited": 0.2}, "Nothing."),
        ({"batches": 1}, "Too few batches"),
        ({"workers": 1}, "Raise num_workers from 1 to 4"),
        ({"passes": 20, "starting": 4.0}, "Pass persistent_workers=True"),
        ({"split": [8, 1, 1, 0]}, "Copy the data to a faster disk"),
        ({"split": [0, 8, 2, 0]}, "Make the files smaller, since decoding takes 80%"),
        ({"split": [0, 8, 2, 0], "samples": 10**5}, "No one cause stands out"),
        ({"split": [0, 1, 1, 8]}, "Speed up the dataset's own code"),
        ({"split": [0, 1, 9, 0], "unfused": [["Warp", "it is odd", 6.0]]}, "Replace Warp"),
        ({"libraries": ["torchvision"]}, "Run it without --observe"),
    ],
)
def test_the_next_step_is_the_one_that_gains_most(monkeypatch, changes, step):
    monkeypatch.setattr(settings, "observing", "libraries" in changes)
    wait = WAIT | {name: value for name, value in changes.items() if name in WAIT}
    work = WORK | {name: value for name, value in changes.items() if name not in WAIT}
    assert f"next {step}" in sections(report([wait, work], cores=4))["D"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("fuse", [True, "all"])
def test_a_loader_can_reach_as_far_as_exec_does(tmp_path, fuse, workers):
    path = save(tmp_path / "0.jpg", picture(0))
    kinds = Calls(lambda: type(Image.open(path).convert("RGB")).__name__)
    loader = fmtbench.DataLoader(kinds, None, num_workers=workers, fuse=fuse)
    assert next(iter(loader)) == ("LazyImage" if fuse == "all" else "Image")
