"""What a trial does about a GPU, against stand-ins."""

import gc
import multiprocessing
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from fmtbench.bench.data.source import SourceData
from fmtbench.bench.results.ceilings import ceilings_of
from fmtbench.bench.results.file import Results
from fmtbench.bench.results.summary import rows_of
from fmtbench.bench.schedule.clients import _combined
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.spec import Storage
from fmtbench.bench.trial import client, stages
from fmtbench.bench.trial.spec import Case, Setup, Sizing, TrialSpec
from fmtbench.core import buffers, forks
from fmtbench.loading.device import Copier
from fmtbench.sources.folders.scan import scan_folder
from fmtbench.storage import engine


@pytest.fixture
def calls(monkeypatch):
    """What `stages` asks of the third of four GPUs."""
    calls = []

    class Recording(Copier):
        def send(self, batch):
            calls.append("from a slot" if buffers.slot_at(batch.data_ptr()) else "upload")
            return batch

    monkeypatch.setattr(stages, "resolve", lambda name: torch.device("cuda:2"))
    monkeypatch.setattr(stages, "copier_for", lambda device: Recording(torch.device("cpu")))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: calls.append(f"use {device}"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: calls.append("wait"))
    monkeypatch.setattr(forks, "freeze_in_every_fork", lambda: calls.append("freeze"))
    return calls


def test_a_ranks_gpu_is_current_and_started_before_any_clock(photos, tmp_path, monkeypatch, calls):
    settings = RunSettings(formats=("hdf5",), readers=("direct",), size="16")
    data = SourceData(scan_folder(photos), settings).build(tmp_path / "data", print)
    case = Case(data.copies[0], Storage("ssd"), "library", "warm", "global", reuse=1)
    spec = TrialSpec(case, Setup(0), Sizing(4, 24), data.folder, None, "cpu", 8, 0, 1, data.folder)
    monkeypatch.setattr(client, "perf_counter", lambda: calls.append("clock") or 1e12)
    client.run_trial(spec)
    assert case.uses_dataloader
    assert calls[:5] == ["use cuda:2", "freeze", "upload", "wait", "clock"]


def test_the_copy_is_timed_from_batch_memory(calls):
    assert stages.copy_rate(("cuda", 128, 3072)) > 0
    assert set(calls) == {"from a slot", "wait"}


@pytest.mark.parametrize(
    ("gpus", "machines", "cache", "ceiling"),
    [
        ([0, 0, 0, 0], 1, "none", 1000),
        ([0, 1, 0, 1], 1, "none", 2000),
        ([0, 1, 0, 1], 2, "none", 4000),
        ([0, 0, 0, 0], 1, "preload", None),
    ],
)
def test_the_copy_ceiling_counts_gpus_and_not_clients(gpus, machines, cache, ceiling):
    results = Results.read(Path(__file__).parents[1] / "fixtures/results-1.json")
    results.copy_rate, results.machine["machines"], case = 1000, machines, results.cases[0]
    trial = _combined([replace(case.trials[0], device=f"cuda:{gpu}") for gpu in gpus])
    case = replace(case, clients=4, reuse=1, cache=cache, trials=[trial])
    assert ceilings_of(rows_of(results, [case])[0], results).copy == ceiling


def test_torchs_workers_never_free_the_trials_garbage(tmp_path):
    class OnTheGpu:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    def trial():
        forks.freeze_in_every_fork()
        gc.disable()
        garbage = OnTheGpu()
        garbage.cycle = garbage
        del garbage
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        list(DataLoader([0], collate_fn=lambda samples: gc.collect(0), **options))
        gc.collect()

    process = multiprocessing.get_context("fork").Process(target=trial)
    process.start()
    process.join()
    assert [path.name for path in tmp_path.iterdir()] == [str(process.pid)]


def test_the_fork_that_talks_to_a_bucket_collects_no_garbage(monkeypatch, start_method):
    start_method("fork")
    monkeypatch.setattr(engine, "is_unused", lambda: True)
    assert (engine.in_subprocess(gc.isenabled), gc.isenabled()) == (False, True)
