from dataclasses import replace
from types import SimpleNamespace

import pytest

from fmtbench.bench.data.plan import Outline, plan_copies
from fmtbench.bench.job.code import Code
from fmtbench.bench.job.job import Job
from fmtbench.bench.schedule import model, search
from fmtbench.bench.schedule.budget import Forecast
from fmtbench.bench.schedule.cases import largest_batch
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.spec import parse_storages
from fmtbench.bench.trial.spec import Sizing


def samples_of_a_trial(rate, workers):
    def attempt(setup, samples):
        seconds = samples / rate
        return SimpleNamespace(seconds=seconds, fresh_rate=rate, workers=workers)

    case = SimpleNamespace(reader="direct", clients=1, copy=SimpleNamespace(checksums=range(10**5)))
    found = search.Search(case, Sizing(32, 1024), 1.0, attempt, transforms=True, expected=rate)
    found.run()
    return found.samples_of_a_trial(reuse=1)


@pytest.mark.parametrize(
    ("rate", "workers", "samples"),
    [
        pytest.param(400, 2, 448, id="a core each: about a second"),
        pytest.param(400, 6, 6 * 6 * 32, id="shared cores: six batches each"),
        pytest.param(100, 6, 320, id="very slow: a second for each worker on a core"),
        pytest.param(1500, 6, 1856, id="fast: a second is enough"),
    ],
)
def test_a_trial_outlasts_the_start_of_its_workers(monkeypatch, rate, workers, samples):
    monkeypatch.setattr(search, "usable_cores", lambda: 2)
    assert samples_of_a_trial(rate, workers) == samples


def test_the_estimate_follows_a_slow_transform_and_smaller_batches_keep_it_short(monkeypatch):
    monkeypatch.setattr(model, "slowness", lambda: 1)
    for module in (model, search):
        monkeypatch.setattr(module, "usable_cores", lambda: 2)
    settings = RunSettings(transform="mine.py:slow", adaptive=True).settled(True)
    copies = plan_copies(settings, ("256", None), "jpeg")
    outline = Outline.of_source(3000, copies, 70_000, lambda size: 400_000, 0.0015)

    def seconds(sample, batch):
        job = Job(Code("transform", "", ""), sample_seconds=sample, largest_batch=batch)
        return Forecast.of(settings, job, parse_storages(settings.storages), outline).seconds

    batch = largest_batch(settings, 0.03)
    assert (batch, largest_batch(settings, 0.002)) == (4, 32)
    assert largest_batch(replace(settings, step="mine.py:step"), 0.03) == 32
    assert max(seconds(0.001, 32), seconds(0.03, batch)) < 300 < seconds(0.03, 32)
    assert seconds(0.3, 32) > 5 * seconds(0.03, 32)
