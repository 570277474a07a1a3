import csv
import itertools
import json
import os
import re
import signal
import subprocess

import h5py
import numpy as np
import psutil
import pytest
import zarr
from helpers import command, is_gone, our_mounts, run_python, snapshot, wait_until

import fmtbench
from fmtbench.bench.results.file import Results
from fmtbench.bench.schedule.scheduler import Scheduler
from fmtbench.bench.schedule.search import Search
from fmtbench.bench.storage.spec import parse_storage
from fmtbench.bench.trial.launcher import in_fresh_process
from fmtbench.bench.trial.spec import Setup
from fmtbench.core.units import parse_bytes, parse_seconds
from fmtbench.emulator.disk import Emulated
from fmtbench.formats import FORMATS

QUICK = ("--repeats", 1, "--seconds", 0.01)
ONE_CASE = (
    *QUICK,
    "--format",
    "lmdb",
    "--reader",
    "direct",
    "--reuse",
    1,
    "--shuffle",
    "block",
    "--encoding",
    "original",
)
COLUMNS = (
    "format encoding reader storage emulated device workers page_cache shuffle reuse status "
    "samples_per_s fresh_samples_per_s storage_mb_per_s"
)


def rows_in(out):
    with open(out / "results.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_by_default_every_format_meets_both_readers_storages_and_amounts_of_reuse(cli, photos):
    *table, estimate = cli("run", photos, "--size", 16, "--dry-run").out.split("Estimate: ")
    planned = {
        tuple(words[:1] + words[2:4] + words[6:7])
        for words in map(str.split, table[0].splitlines())
    }
    ways = itertools.product(("folder", *FORMATS), ("direct", "library"), ("network", "ssd"), "14")
    assert (planned >= {*ways}, estimate.startswith("48 cases")) == (True, True)


@pytest.mark.mount
def test_the_whole_job(cli, photos, tmp_path, monkeypatch):
    # The search has tests of its own, and would be two thirds of the trials.
    monkeypatch.setattr(Search, "run", lambda search: search._try(Setup(1)))
    monkeypatch.setattr("fmtbench.bench.data.plan.FORMATS", ("hdf5",))
    before, out = snapshot(photos), tmp_path / "out"
    result = cli("run", photos, "--size", 16, *QUICK, "--out", out)
    assert result.status == 0, result.out + result.err
    assert sorted(os.listdir(out)) == [
        "advice.json",
        "report.html",
        "report.md",
        "results.csv",
        "results.json",
    ]
    # Any further row is an advised case from outside the grid.
    rows = rows_in(out)[:16]
    assert list(rows[0])[:14] == COLUMNS.split()
    assert sorted(
        (r["format"], r["reader"], r["storage"], r["emulated"], r["reuse"]) for r in rows
    ) == [
        (name, reader, *storage, reuse)
        for name in ("folder", "hdf5")
        for reader in ("direct", "library")
        for storage in (("network", "true"), ("ssd", "false"))
        for reuse in "14"
    ]
    for row in rows:
        assert row["status"] == "ok"
        delivered, fresh = float(row["samples_per_s"]), float(row["fresh_samples_per_s"])
        assert delivered == pytest.approx(fresh * int(row["reuse"]))
        assert float(row["storage_mb_per_s"]) > 0
        assert all(
            row[name] for name in ("batch_p99_s", "memory_bytes", "class_diversity", "bottleneck")
        )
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
    program += (
        "print(sum(len(batch['index']) for batch in loader), loader.dataset[0]['image'].shape)"
    )
    assert run_python(program, cwd=tmp_path).endswith("61 torch.Size([3, 16, 16])\n")


def test_where_it_cannot_mount_the_rest_still_runs(cli, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setattr("fmtbench.storage.engine.find_spec", lambda name: None)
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
    assert (results["version"], results["data"]["count"]) == (2, 50)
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
    # Python itself complains in a child whose parent is killed while starting it.
    assert b"Traceback" not in err or (ending == signal.SIGKILL and b"from_parent" in err)
    if ending == signal.SIGINT:
        assert run.returncode == 130
        assert "stopped before every case" in (out / "report.md").read_text()
    else:
        assert os.listdir(nas)
        again = cli("run", photos, *ONE_CASE, *storages[2:], "--out", out, "--overwrite")
        assert again.status == 0
    assert not os.listdir(nas)
    assert not list(out.glob(".fmtbench*"))


def test_resume_keeps_what_was_measured(cli, photos, tmp_path, monkeypatch):
    arguments = ("run", photos, *ONE_CASE, "--repeats", 2, "--storage", "ssd", "--out", tmp_path)
    real, calls = Scheduler._next_trial, []

    def three_trials(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(Scheduler, "_next_trial", three_trials)
    assert cli(*arguments).status == 130
    before = [case.trials for case in Results.read(tmp_path).cases]
    assert "--resume or --overwrite" in cli(*arguments).err
    assert "the setting 'size' was None" in cli(*arguments, "--resume", "--size", 8).err
    assert cli(*arguments, "--resume").status == 0
    after = [case.trials for case in Results.read(tmp_path).cases]
    assert (sorted(map(len, before)), [*map(len, after)], len(calls)) == ([1, 2], [2, 2], 5)
    assert all(now[: len(then)] == then for then, now in zip(before, after, strict=True))


def test_a_crashed_case_is_recorded_and_the_run_goes_on(cli, photos, tmp_path, monkeypatch):
    real = Scheduler.attempt

    def crashing(scheduler, spec):
        loose = spec.case.copy.format == "folder"
        return in_fresh_process(os._exit, 3, 60) if loose else real(scheduler, spec)

    monkeypatch.setattr(Scheduler, "attempt", crashing)
    assert cli("run", photos, *ONE_CASE, "--storage", "ssd", "--out", tmp_path).status == 1
    assert [row["status"].partition(":")[0] for row in rows_in(tmp_path)] == ["crashed", "ok"]


@pytest.mark.mount
@pytest.mark.parametrize("reading", [1, 3])
def test_a_killed_emulator_gives_a_partial_report(cli, photos, tmp_path, monkeypatch, reading):
    """It dies before the clients read, or as the clock stops."""
    real, calls = Emulated.counters, itertools.count(1)

    def counters(emulator):
        if next(calls) == reading:
            emulator._server.kill()
            emulator._server.wait()
        return real(emulator)

    monkeypatch.setattr(Emulated, "counters", counters)
    monkeypatch.setattr("fmtbench.bench.schedule.run.why_unavailable", lambda storage: None)
    ran = cli("run", photos, *ONE_CASE, "--storage", "network", "--out", tmp_path)
    statuses = [row["status"] for row in rows_in(tmp_path)]
    assert (ran.status, statuses) == (1, ["crashed: The emulated disk's server died.", "ok"])
    assert "This report is partial: 1 case went wrong" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("format", ["zarr", "hdf5"])
def test_the_report_gives_the_shape_of_the_chunks(cli, tmp_path, format):
    pixels, chunks = np.zeros((64, 16, 16, 3), np.uint8), (4, 16, 16, 3)
    if format == "zarr":
        zarr.create_array(tmp_path / format, data=pixels + 1, chunks=chunks, shards=(32, 16, 16, 3))
    else:
        with h5py.File(tmp_path / format, "w") as file:
            file.create_dataset("images", data=pixels, chunks=chunks)
    flags = ("--storage", "ssd", "--reuse", 1, "--reader", "library", "--page-cache", "warm")
    cli("run", tmp_path / format, *QUICK, *flags, "--out", tmp_path / "out")
    expected = "4x16x16x3 (3.1 kB)" + ", 8 to a file" * (format == "zarr")
    assert Results.read(tmp_path / "out").copies[0].chunks == expected
    assert "4x16x16x3" in (tmp_path / "out" / "report.md").read_text()


def test_a_dry_run_makes_nothing_and_a_budget_cuts_the_work(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fmtbench.bench.schedule.model.slowness", lambda: 1)
    monkeypatch.setattr("fmtbench.bench.schedule.model.usable_cores", lambda: 2)
    whole = cli("run", "--dry-run").out
    room = parse_seconds(
        re.search("in about (.*?),", whole)[1].replace(" min", "m").replace(" ", "")
    )
    cut = cli("run", "--dry-run", "--budget", f"{room}s").out
    assert len([line for line in whole.splitlines() if line.startswith("zarr")]) == 8
    assert not os.listdir(tmp_path)
    sizes = [parse_bytes(re.search(r"with (.*B) of data", out)[1]) for out in (whole, cut)]
    assert sizes[1] < sizes[0]
    assert "over the budget" not in cut
    assert "over the budget" in cli("run", "--dry-run", "--budget", "1s").out


def test_a_spent_budget_stops_the_run(cli, photos, tmp_path):
    result = cli("run", photos, *ONE_CASE, "--storage", "ssd", "--budget", "1ms", "--out", tmp_path)
    assert (result.status, {row["status"] for row in rows_in(tmp_path)}) == (1, {"not run"})
    assert "Too little was measured to advise" in result.out
    assert json.loads((tmp_path / "advice.json").read_text())["ssd"]["complete"] is False


@pytest.mark.mount
def test_the_simulated_accelerator_starves_until_reuse_feeds_it(cli, many, tmp_path):
    fmtbench.convert(many / "photos", tmp_path, formats="hdf5", size=64)
    # A batch of 16 takes 24 ms on this link, so no machine can keep a step of 10 ms busy.
    arguments = ("--storage", "network:bandwidth=8MB/s", "--step-time", "10ms", "--batch-size", 16)
    options = ("--reader", "direct", "--reuse", 1, "--shuffle", "block", "--out", tmp_path / "out")
    result = cli("run", tmp_path, *QUICK, *arguments, *options)
    fed = Results.read(tmp_path / "out").feeding
    assert (fed[0].reuse, len(fed) > 1) == (1, True)
    assert fed[0].utilisation < 0.9
    assert f"Reuse({fed[-1].reuse})" in result.out
    assert "starved" in result.out


@pytest.mark.mount
@pytest.mark.parametrize("kind", ["file", "block"])
def test_probe_prints_a_spec_that_can_be_used(cli, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    spec = f"network:latency=20ms,bandwidth=50MB/s,kind={kind}"
    found = json.loads(cli("probe", spec, "--seconds", 0.1, "--json").out)
    profile = parse_storage(found["spec"]).profile
    assert (profile.kind, found["emulated"]) == (kind, True)
    assert profile.latency >= 0.019
    assert profile.bandwidth <= 50e6
    assert "To imitate it: --storage network:latency=" in cli("probe", "ssd", "--seconds", 0.01).out
    assert not os.listdir(tmp_path)
