"""Each check of a trial, shown to fire."""

import os
import time
from dataclasses import replace

import numpy as np
import pytest

from fmtbench.bench.data.source import SourceData
from fmtbench.bench.schedule.cases import Case, Setup, Sizing
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.spec import Storage
from fmtbench.bench.trial import client as trial
from fmtbench.bench.trial import quality
from fmtbench.bench.trial.checks import CheckError
from fmtbench.bench.trial.launcher import TrialError, in_fresh_process
from fmtbench.formats.direct import DirectReader
from fmtbench.loading.loader import Loader
from fmtbench.sources.folder import scan_folder


@pytest.fixture(scope="module")
def order(photos, tmp_path_factory):
    settings = RunSettings(formats=("hdf5",), readers=("direct",), size="16")
    data = SourceData(scan_folder(photos), settings).build(
        tmp_path_factory.mktemp("r") / "data", print
    )
    case = Case(data.subjects[1], Storage("ssd"), "direct", "cold", "block", reuse=2)
    return trial.Order(
        case, Setup(), Sizing(4, 24), data.folder, None, "cpu", 48, 0.01, 1, data.folder
    )


def tamper(monkeypatch, change):
    read = DirectReader.read

    def wrong(reader, indices):
        columns = read(reader, indices)
        change(columns, indices)
        return columns

    monkeypatch.setattr(DirectReader, "read", wrong)


def test_a_sound_trial(order):
    result, _ = trial.run_trial(order)
    assert (result.fresh, result.delivered, result.epochs, result.cached_share) == (48, 96, 1, 0)
    assert result.storage_bytes >= 48 * 16 * 16 * 3
    trial.verify(order)


def test_one_wrong_pixel_in_one_sample(order, monkeypatch):
    def change(columns, indices):
        columns["image"][indices == 37, 5, 5, 1] ^= 1

    tamper(monkeypatch, change)
    with pytest.raises(CheckError, match="sample 37"):
        trial.verify(order)


@pytest.mark.parametrize("name", ["image", "label"])
def test_a_reader_that_gives_its_neighbours_values(order, monkeypatch, name):
    tamper(monkeypatch, lambda columns, _: columns.update({name: columns[name][::-1].copy()}))
    with pytest.raises(CheckError, match="not delivered as the source has it"):
        trial.run_trial(order)


@pytest.mark.parametrize(
    "change", [lambda b: b[:-1], lambda b: [*b, b[0]], lambda b: [b[1], *b[1:]]]
)
def test_dropped_and_repeated_batches(order, monkeypatch, change):
    real = Loader.__iter__
    monkeypatch.setattr(Loader, "__iter__", lambda loader: iter(change(list(real(loader)))))
    with pytest.raises(CheckError, match="delivered"):
        trial.run_trial(order)


def test_an_eviction_that_does_nothing(order, monkeypatch):
    trial.run_trial(replace(order, case=replace(order.case, page_cache="warm")))
    monkeypatch.setattr(os, "posix_fadvise", lambda *_: None)
    with pytest.raises(CheckError, match="stayed cached"):
        trial.run_trial(order)
    # Where the kernel will not say what is cached, the bytes read still tell.
    monkeypatch.setattr(trial.pagecache, "evict", lambda paths: None)
    with pytest.raises(CheckError, match="came from storage"):
        trial.check_bytes(order, trial.run_trial(order)[0])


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
