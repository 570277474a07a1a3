"""What a trial does about a GPU, against stand-ins."""

import gc
import json
import multiprocessing
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import picture, save
from torch.utils.data import DataLoader

import fmtbench
from fmtbench.bench.data.source import SourceData
from fmtbench.bench.job.code import Code
from fmtbench.bench.job.job import Job
from fmtbench.bench.results.ceilings import ceilings_of
from fmtbench.bench.results.file import CaseResult, Results
from fmtbench.bench.results.summary import rows_of
from fmtbench.bench.schedule import trials
from fmtbench.bench.schedule.clients import _combined
from fmtbench.bench.schedule.scheduler import Scheduler
from fmtbench.bench.schedule.utilisation import add_utilisation
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.spec import Storage
from fmtbench.bench.trial import client, stages
from fmtbench.bench.trial.launcher import TrialError, status_of
from fmtbench.bench.trial.spec import Case, Setup, Sizing, TrialSpec
from fmtbench.core import buffers, forks
from fmtbench.loading import placement
from fmtbench.loading.device import Copier
from fmtbench.report.decision import decision
from fmtbench.report.recipe import to_json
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


STEPS = """\
from torchvision import transforms as T
fused = T.Compose([T.RandomResizedCrop(16), T.ToTensor()])
own_last = T.Compose([fused, lambda image: image + 0])

def step(batch):
    assert batch[0].shape[1:] == (3, 16, 16)
"""


@pytest.fixture
def placed(gpu, tmp_path, monkeypatch):
    """Feeds a step from both places, with every trial in this process, where the stand-in is."""
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr(client, "start_device", lambda name: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(trials, "in_fresh_process", here)
    monkeypatch.setattr(trials, "attempt", lambda spec, *_: here(client.run_trial, spec)[0])
    (tmp_path / "their-steps.py").write_text(STEPS)
    for n in range(16):
        save(tmp_path / "in" / "ab"[n % 2] / f"{n}.jpg", picture(n, 6, 8).resize((40, 32)))

    def feed(name):
        settings = RunSettings(formats=("folder",), transform=name, size="original", device="cuda")
        job = (
            Job.of(settings, fmtbench.open(tmp_path / "in").fields) if name == "train:16" else None
        )
        job = job or Job(
            Code.named("transform", f"{tmp_path}/their-steps.py:{name}"), takes_images=True
        )
        step = Code.named("step", f"{tmp_path}/their-steps.py:step")
        job = replace(job, step=step, step_seconds=0.001, step_takes=("image", "label"))
        data = SourceData(scan_folder(tmp_path / "in"), settings).build(tmp_path / "data", print)
        results = Results.read(Path(__file__).parents[1] / "fixtures/results-1.json")
        case = Case(
            data.copies[0], Storage(results.storages[0].name), "direct", "warm", "global", 1
        )
        result = CaseResult(**case.describe(), status="ok", samples=16, setup={"workers": 0})
        result.trials, results.job = results.cases[0].trials, job.describe()
        results.cases, results.controls, results.extras, results.feeding = [result], [], [], []
        results.storages, places = results.storages[:1], {case.storage.name: data.folder}
        scheduler = Scheduler(
            replace(settings, seconds=0.001), job, data, Sizing(4, 16), places, tmp_path
        )
        add_utilisation(results, scheduler, [(case, result)], has_gpu=True)
        return results

    return feed


def here(action, argument, timeout=None):
    try:
        return action(argument)
    except fmtbench.Error as error:
        raise TrialError(status_of(error)) from error


@pytest.mark.parametrize("transform", ["train:16", "fused"])
def test_both_placements_feed_the_step_and_the_better_is_advised(placed, gpu, transform):
    results = placed(transform)
    usual, staged = results.feeding
    assert (usual.process_on, staged.process_on, gpu.launches > 8) == ("auto", "device", True)
    for gain, words in ((1.5, "Leave the transform to it"), (1.05, "Keep the transform in")):
        results.feeding = [usual, replace(staged, rate=gain * usual.rate)]
        (advice,) = json.loads(to_json(results)).values()
        assert ("process_on='device'" in advice["code"]) == (gain == 1.5)
        assert "process_on" not in advice["validation"]
        assert words in dict(decision(results).parts[0].facts)["GPU"]


def test_a_stage_that_has_nothing_to_do_is_not_advised(placed):
    results = placed("own_last")
    assert [each.process_on for each in results.feeding] == ["auto"]
    assert "found nothing to leave" in results.job.placement_failure


def test_a_stage_that_goes_wrong_after_its_first_batch_is_not_advised(placed, gpu, monkeypatch):
    real = placement._filled
    monkeypatch.setattr(placement, "_filled", lambda b, made: real(b, [t.flip(-1) for t in made]))
    results = placed("train:16")
    assert [each.process_on for each in results.feeding] == ["auto"]
    assert "images differ from the CPU's" in results.job.placement_failure
