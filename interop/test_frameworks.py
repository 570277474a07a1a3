"""Both loaders, and `exec`, under real Lightning, accelerate and torchrun, on gloo."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import make_photos

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
EXAMPLES = re.findall(r"```python\n((?s:.*?))```", (HERE.parent / "docs/frameworks.md").read_text())


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", ["Loader", "DataLoader", "block"])
def test_lightning(tmp_path, name, devices):
    script = HERE / "train_with_lightning.py"
    subprocess.run([sys.executable, script, name, tmp_path, str(devices)], check=True, timeout=150)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(devices)]
    for epoch in "012":
        assert sorted(n for rank in ranks for n in rank["whole"][epoch]) == [*range(48)]
    for runs in ranks:
        whole = runs["whole"]
        assert len({*map(tuple, whole.values())}) == 3
        assert runs["reloaded"] == whole
        assert runs["at the end"] == {"1": whole["1"], "2": whole["2"]}
        assert runs["within"] == {"1": whole["1"][16 // devices :], "2": whole["2"]}
        assert runs["limited"] == {epoch: samples[:8] for epoch, samples in whole.items()}
        assert runs["limited, resumed"] == {"1": whole["1"][:8], "2": whole["2"][:8]}


@pytest.mark.parametrize("ranks", ["2", "4"])
def test_accelerate_gathers_each_sample_once(ranks):
    script = HERE / "train_with_accelerate.py"
    subprocess.run([*TORCHRUN, "--nproc-per-node", ranks, script], check=True, timeout=150)


@pytest.mark.parametrize("example", EXAMPLES[1:], ids=["ddp", "lightning", "accelerate"])
def test_the_examples_in_the_docs(tmp_path, example):
    make_photos(tmp_path / "photos", 70)
    (tmp_path / "train.py").write_text(EXAMPLES[0] + example)
    launcher = [sys.executable] if "lightning" in example else [*TORCHRUN, "--nproc-per-node", "2"]
    subprocess.run([*launcher, "train.py"], check=True, timeout=150)


EXEC, PAIR = ["-m", "fmtbench", "exec"], [*TORCHRUN, "--nproc-per-node", "2"]
# The ranks, how a script is started, and each way to start it under exec.
LAUNCHES = {
    "ddp": (
        2,
        PAIR,
        [[*PAIR, *EXEC], [sys.executable, *EXEC, *PAIR[1:]], [sys.executable, *EXEC, *PAIR]],
    ),
    "lightning": (2, [sys.executable], [[sys.executable, *EXEC]]),
    "trainer": (1, [sys.executable], [[sys.executable, *EXEC]]),
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("framework", LAUNCHES)
def test_an_unchanged_script_sees_the_same_samples_under_exec(tmp_path, framework):
    ranks, plain, launchers = LAUNCHES[framework]
    photos = make_photos(tmp_path / "photos", 40)

    def run(launcher, out):
        command = [*launcher, HERE / "train_unchanged.py", framework, photos, out]
        result = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert result.returncode == 0, result.stderr
        return [torch.load(f"{out}-{rank}") for rank in range(ranks)], result.stderr

    expected, _ = run(plain, "plain")
    assert all(len(batches) >= 10 for batches in expected)
    for number, launcher in enumerate(launchers):
        found, report = run(launcher, f"exec{number}")
        torch.testing.assert_close(found, expected, rtol=0, atol=2.5 / 255)
        assert "RandomHorizontalFlip: fused with decoding" in report
        assert "nothing" not in report.partition("fmtbench")[2]
        assert ranks == 1 or "on each of 2 ranks" in report or report.count("fmtbench, rank") == 2
        print(report)
