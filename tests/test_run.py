import csv
import json
import os
import signal
import subprocess

import psutil
import pytest
from helpers import command, is_gone, our_mounts, run_python, snapshot, wait_until

from fmtbench.formats import FORMATS

QUICK = ("--repeats", 1, "--seconds", 0.01)
ONE_CASE = (*QUICK, "--format", "lmdb", "--reader", "direct", "--reuse", 1)
COLUMNS = (
    "format encoding reader storage emulated device workers page_cache shuffle reuse status "
    "samples_per_s fresh_samples_per_s storage_mb_per_s"
)


def rows_in(out):
    with open(out / "results.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.mount
def test_the_whole_job(cli, photos, tmp_path):
    before, out = snapshot(photos), tmp_path / "out"
    result = cli("run", photos, "--size", 16, "--reuse", "1,4", *QUICK, "--out", out)
    assert result.status == 0, result.out + result.err
    assert result.out.startswith("Estimate: 48 cases")
    assert sorted(os.listdir(out)) == ["report.html", "report.md", "results.csv", "results.json"]
    rows = rows_in(out)
    assert list(rows[0])[:14] == COLUMNS.split()
    assert sorted(
        (r["format"], r["reader"], r["storage"], r["emulated"], r["reuse"]) for r in rows
    ) == [
        (name, reader, *storage, reuse)
        for name in ("folder", *FORMATS)
        for reader in ("direct", "library")
        for storage in (("network", "true"), ("ssd", "false"))
        for reuse in "14"
    ]
    for row in rows:
        assert row["status"] == "ok"
        delivered, fresh = float(row["samples_per_s"]), float(row["fresh_samples_per_s"])
        assert delivered == pytest.approx(fresh * int(row["reuse"]))
        assert float(row["storage_mb_per_s"]) > 0
    assert rows[0]["executor"] == "dataloader"
    report = (out / "report.md").read_text()
    for text in (result.out, report):
        assert "too small to mean much" in text
        assert "network (emulated)" in text
    assert "Where the gain comes from" in report
    assert snapshot(photos) == before
    assert not our_mounts()

    # The advice is there to be pasted.
    blocks = [block.split("\n", 1) for block in report.split("```")[1::2]]
    program = "import fmtbench, shlex, subprocess, sys\n"
    for language, code in blocks[: [language for language, _ in blocks].index("python") + 1]:
        shell = f"subprocess.run([sys.executable, '-m', *shlex.split({code!r})], check=True)\n"
        program += shell if language == "sh" else code
    program += "print(sum(len(batch['index']) for batch in loader), dataset[0]['image'].shape)"
    assert run_python(program, cwd=tmp_path).endswith("61 torch.Size([3, 16, 16])\n")


def test_where_it_cannot_mount_the_rest_still_runs(cli, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    result = cli("run", photos, *ONE_CASE, "--out", tmp_path)
    assert result.status == 0
    statuses = {row["storage"]: row["status"] for row in rows_in(tmp_path)}
    assert statuses["ssd"] == "ok"
    assert "install fuse3" in statuses["network"]
    assert "install fuse3" in result.out


def test_a_real_path_gets_a_copy_and_keeps_its_own_files(cli, photos, tmp_path):
    nas = tmp_path / "nas"
    (nas / ".fmtbench-run-mine").mkdir(parents=True)
    (nas / ".fmtbench-run-mine" / "notes").write_text("mine")
    arguments = ("--storage", f"nas={nas}", "--page-cache", "cold,warm", "--out", tmp_path / "out")
    assert cli("run", photos, *ONE_CASE, *arguments).status == 0
    assert {
        (row["storage"], row["page_cache"], row["status"]) for row in rows_in(tmp_path / "out")
    } == {
        ("nas", "cold", "ok"),
        ("nas", "warm", "ok"),
    }
    assert snapshot(nas) == {".fmtbench-run-mine/notes": b"mine"}


def test_converted_data_and_a_shuffle_that_a_reader_cannot_do(cli, converted, tmp_path):
    before = snapshot(converted("jpeg"))
    arguments = ("--format", "webdataset", "--shuffle", "global", "--reuse", 1, "--storage", "ssd")
    assert cli("run", converted("jpeg"), *QUICK, *arguments, "--out", tmp_path).status == 0
    library, direct = rows_in(tmp_path)
    assert library["status"].startswith("unsupported")
    assert library["samples_per_s"] == ""
    assert (direct["status"], direct["encoding"]) == ("ok", "jpeg")
    assert snapshot(converted("jpeg")) == before


def test_memory_is_never_called_cold(cli, photos, tmp_path):
    result = cli("run", photos, *ONE_CASE, "--storage", "ram=/dev/shm", "--out", tmp_path)
    assert result.status == 1
    assert all("not cold" in row["status"] for row in rows_in(tmp_path))


def test_with_no_source_it_generates_one(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("run", *ONE_CASE, "--storage", "ssd", "--limit", 50).status == 0
    results = json.loads((tmp_path / "fmtbench-results" / "results.json").read_text())
    assert (results["version"], results["data"]["count"]) == (1, 50)
    assert results["data"]["shape"] == [64, 64, 3]
    assert {"torch", "lmdb"} <= results["versions"].keys()


@pytest.mark.mount
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_nothing(cli, photos, tmp_path, ending):
    out, nas = tmp_path / "out", tmp_path / "nas"
    nas.mkdir()
    storages = ("--storage", "network:latency=200ms", "--storage", f"nas={nas}")
    arguments = command("run", photos, *ONE_CASE, *storages, "--out", out)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        wait_until(lambda: (out / "results.json").exists() and our_mounts(), 60)
        family = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(ending)
        _, err = run.communicate(timeout=60)
    wait_until(lambda: all(map(is_gone, family)) and not our_mounts())
    assert b"Traceback" not in err
    if ending == signal.SIGINT:
        assert run.returncode == 130
        assert "stopped before every case" in (out / "report.md").read_text()
    else:
        assert os.listdir(nas)
        again = cli("run", photos, *ONE_CASE, *storages[2:], "--out", out, "--overwrite")
        assert again.status == 0
    assert not os.listdir(nas)
    assert not list(out.glob(".fmtbench*"))
