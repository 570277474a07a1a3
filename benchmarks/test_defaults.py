"""`workers=None` and `executor="auto"` against settings chosen by hand, on cached data."""

from functools import partial
from statistics import median

import pytest
from workloads import WORKLOADS, converted, epoch_rate

import fmtbench
from fmtbench.core.resources import usable_cores
from fmtbench.storage import pagecache

BY_HAND = [(n, "thread") for n in (0, usable_cores())]
BY_HAND += [(n, "process") for n in (usable_cores(), usable_cores() + 1)]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_defaults_come_near_the_best(alternate, target, workload):
    path = converted(workload, "hdf5")
    pagecache.load(pagecache.files_under(path))

    def rival(workers, executor):
        settings = {"size": WORKLOADS[workload][2], "workers": workers, "executor": executor}
        return partial(epoch_rate, fmtbench.Loader(fmtbench.open(path), device="cpu", **settings))

    by_hand = {f"{workers} {executor}": rival(workers, executor) for workers, executor in BY_HAND}
    rates = alternate({"defaults": rival(None, "auto")} | by_hand)
    best = max(by_hand, key=lambda name: median(rates[name]))
    target(f"against the best ({best})", rates["defaults"], rates[best], at_least=0.85)
