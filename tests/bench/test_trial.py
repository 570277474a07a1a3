"""Each check of a trial, shown to fire."""

import os
import subprocess
import time
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from fmtbench.bench.data.source import SourceData
from fmtbench.bench.results.summary import CROWDED, crowding
from fmtbench.bench.schedule import clients, trials
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.spec import Storage
from fmtbench.bench.trial import client, quality
from fmtbench.bench.trial.checks import CheckError, check_bytes
from fmtbench.bench.trial.epoch import time_epoch
from fmtbench.bench.trial.launcher import TrialError, in_fresh_process
from fmtbench.bench.trial.loaders import loader_for
from fmtbench.bench.trial.spec import Case, Setup, Sizing, TrialSpec
from fmtbench.dataset.converted import ConvertedDataset
from fmtbench.formats import FORMATS, READERS
from fmtbench.loading.loader import Loader
from fmtbench.sources.folders.scan import scan_folder
from fmtbench.storage import pagecache


@pytest.fixture(scope="module")
def data(photos, tmp_path_factory):
    settings = RunSettings(formats=("hdf5",), readers=("direct",), size="16")
    folder = tmp_path_factory.mktemp("r") / "data"
    return SourceData(scan_folder(photos), settings).build(folder, print)


@pytest.fixture(scope="module")
def spec(data):
    case = Case(data.copies[1], Storage("ssd"), "direct", "cold", "block", reuse=2)
    return TrialSpec(
        case, Setup(), Sizing(4, 24), data.folder, None, "cpu", 48, 0.01, 1, data.folder
    )


def tamper(monkeypatch, change):
    read = ConvertedDataset.read

    def wrong(dataset, indices):
        columns = read(dataset, indices)
        change(columns, indices)
        return columns

    monkeypatch.setattr(ConvertedDataset, "read", wrong)


def test_a_sound_trial(spec):
    result, _ = client.run_trial(spec)
    assert (result.fresh, result.delivered, result.epochs, result.cached_share) == (48, 96, 1, 0)
    assert result.storage_bytes >= 48 * 16 * 16 * 3
    client.verify(spec)


def test_one_wrong_pixel_in_one_sample(spec, monkeypatch):
    def change(columns, indices):
        columns["image"][indices == 37, 5, 5, 1] ^= 1

    tamper(monkeypatch, change)
    with pytest.raises(CheckError, match="sample 37"):
        client.verify(spec)


@pytest.mark.parametrize("name", ["image", "label"])
def test_a_reader_that_gives_its_neighbours_values(spec, monkeypatch, name):
    tamper(monkeypatch, lambda columns, _: columns.update({name: columns[name][::-1].copy()}))
    with pytest.raises(CheckError, match="not delivered as the source has it"):
        client.run_trial(spec)


def with_a_sample_twice_in_a_batch(batches):
    """Two places trade samples, so each sample still comes as often as it should."""
    first = batches[0]["index"]
    other = next(batch["index"] for batch in batches[1:] if first[0] in batch["index"])
    other[other == first[0]], first[1] = first[1].item(), first[0].item()
    return batches


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b[:4], "different samples were delivered, not 48"),
        (lambda b: b[:-1], "delivered 1 times, not 2"),
        (lambda b: [*b, b[0]], "delivered 3 times, not 2"),
        (lambda b: [b[1], *b[1:]], r"delivered [13] times, not 2"),
        (with_a_sample_twice_in_a_batch, "a batch held a sample twice"),
        (
            lambda b: [{n: v if n == "index" else v[1:] for n, v in x.items()} for x in b],
            "a batch of 4 came with 3 samples",
        ),
    ],
)
def test_batches_that_are_not_the_epoch(spec, monkeypatch, change, message):
    real = Loader.__iter__
    monkeypatch.setattr(Loader, "__iter__", lambda loader: iter(change(list(real(loader)))))
    with pytest.raises(CheckError, match=message):
        client.run_trial(spec)


def test_warm_data_that_leaves_the_page_cache(spec, monkeypatch):
    real = client.check_counts

    def evicting(*arguments):
        pagecache.evict(spec.case.copy.files(spec.data))
        real(*arguments)

    monkeypatch.setattr(client, "check_counts", evicting)
    with pytest.raises(CheckError, match="not warm"):
        client.run_trial(replace(spec, case=replace(spec.case, page_cache="warm")))


def test_clients_that_read_the_same_share(spec, monkeypatch):
    two = replace(spec, case=replace(spec.case, clients=2))
    assert clients.attempt(two, 60, None).fresh == 48
    real = clients.run_together

    def all_as_the_first(action, specs, *rest):
        return real(action, [specs[0]] * len(specs), *rest)

    monkeypatch.setattr(clients, "run_together", all_as_the_first)
    with pytest.raises(TrialError, match="failed check: two clients delivered the same sample"):
        clients.attempt(two, 60, None)


@pytest.mark.parametrize(
    ("copy", "reader", "workers"), [(0, "library", 0), (0, "library", 2), (1, "direct", 2)]
)
def test_no_loader_reads_before_the_clock_starts(
    spec, monkeypatch, tmp_path, data, copy, reader, workers
):
    case = replace(spec.case, copy=data.copies[copy], reader=reader, reuse=1)
    dataset, mark, seen = case.copy.open(spec.data, reader, {}), tmp_path / "read", []
    real = type(dataset).read
    monkeypatch.setattr(type(dataset), "read", lambda *given: mark.touch() or real(*given))
    loader = loader_for(replace(spec, case=case, setup=Setup(workers)), dataset, None)
    mark.unlink(missing_ok=True)

    def wait():
        time.sleep(0.3)
        seen.append(mark.exists())

    epoch = time_epoch(loader, None, wait)
    dataset.close()
    assert (seen, mark.exists(), len(epoch.arrivals)) == ([False], True, 12)
    assert epoch.waited >= 0.3


def test_an_eviction_that_does_nothing(spec, monkeypatch):
    client.run_trial(replace(spec, case=replace(spec.case, page_cache="warm")))
    monkeypatch.setattr(os, "posix_fadvise", lambda *_: None)
    with pytest.raises(CheckError, match="stayed cached"):
        client.run_trial(spec)
    # Where the kernel will not say what is cached, the bytes read still tell.
    monkeypatch.setattr(pagecache, "evict", lambda paths: None)
    with pytest.raises(CheckError, match="came from storage"):
        check_bytes(spec, client.run_trial(spec)[0])


def test_each_trial_has_a_process_of_its_own_that_may_hang_or_crash():
    pids = {in_fresh_process(os.readlink, "/proc/self", 60) for _ in range(2)}
    assert len(pids - {str(os.getpid())}) == 2
    with pytest.raises(TrialError, match="hung"):
        in_fresh_process(time.sleep, 600, 0.5)
    with pytest.raises(TrialError, match=r"crashed.* 3"):
        in_fresh_process(os._exit, 3, 60)


def test_shuffle_quality_against_a_true_shuffle():
    labels = np.repeat(np.arange(10), 1000)
    stored = np.split(np.arange(10_000), 100)
    shuffled = np.split(np.random.default_rng(1).permutation(10_000), 100)
    assert (quality.diversity(stored, labels), quality.neighbours(stored, 10_000)) == pytest.approx(
        (0.1, 0.98), abs=0.01
    )
    assert (
        quality.diversity(shuffled, labels),
        quality.neighbours(shuffled, 10_000),
    ) == pytest.approx((1, 0), abs=0.01)
    assert quality.reuse_distance(stored[:7] * 3, times=3) == 7


@pytest.mark.parametrize(
    ("failure", "passes"),
    [
        ("failed: Cannot read a shard: the server did not answer in time", True),
        ("hung: no result after 60 s", True),
        ("failed check: not warm: only 90% of the data stayed cached", True),
        ("failed check: sample 3 was not delivered as the source has it", False),
    ],
)
def test_bad_luck_gets_a_second_try_and_wrong_data_none(spec, monkeypatch, failure, passes):
    monkeypatch.setattr(trials, "attempt", Mock(side_effect=[TrialError(failure), "a trial"]))
    running = trials.Trials(RunSettings(), spec.job, None, spec.sizing, {}, spec.local)
    with nullcontext() if passes else pytest.raises(TrialError, match="sample 3"):
        assert running.attempt(spec) == "a trial"
    assert running.mishaps == [failure] * passes


def test_a_trial_notices_another_program_on_its_core(spec):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rival = subprocess.Popen(["sh", "-c", "while :; do :; done"])

    def step(batch):
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            pass

    try:
        with spec.case.copy.open(spec.data, "direct", {}) as dataset:
            epoch = time_epoch(loader_for(spec, dataset, None), step, lambda: None)
    finally:
        os.sched_setaffinity(0, cores)
        rival.kill()
        rival.wait()
    assert crowding([epoch], cores=1) > CROWDED


@pytest.mark.parametrize("reader", READERS)
def test_every_format_passes_a_trial_and_its_checks(photos, spec, tmp_path, reader):
    settings = RunSettings(readers=("direct",), encodings=("raw",), size="16")
    data = SourceData(scan_folder(photos), settings).build(tmp_path / "data", print)
    for copy in data.copies:
        case = replace(spec.case, copy=copy, reader=reader)
        each = replace(spec, case=case, data=data.folder, setup=Setup(0, "thread"))
        assert client.run_trial(each)[0].delivered == 96
        client.verify(each)
    assert [copy.format for copy in data.copies] == ["folder", *FORMATS]
