"""One trial, with all of its clients reading from one storage at the same time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fmtbench.bench.results.file import Trial
from fmtbench.bench.schedule.torchrun import Team
from fmtbench.bench.trial.checks import CheckError
from fmtbench.bench.trial.client import Order, check_bytes, run_trial
from fmtbench.bench.trial.launcher import TrialError, Word, together
from fmtbench.emulator.disk import Emulated, EmulatedDisk, EmulatedStore
from fmtbench.emulator.shaper import Counters
from fmtbench.storage import pagecache


def attempt(order: Order, timeout: float, team: Team | None) -> Trial:
    """`order.samples` is for all the clients together."""
    clients, readings = order.case.clients, list[Counters]()
    with _emulated(order) as emulator:
        each = replace(order, samples=order.samples // clients)
        each = replace(each, data=emulator.path) if emulator else each
        orders = [replace(each, rank=rank, shares_machine=team is None) for rank in range(clients)]

        def at_meeting() -> None:
            readings.extend([emulator.counters()] if emulator else [])

        def exchange(words: list[Word]) -> list[Word]:
            at_meeting()
            return words

        if team is None:
            outcomes = together(run_trial, orders, timeout, exchange)
        else:
            outcomes = team.attempt(orders, timeout, at_meeting)
    read = np.concatenate([indices for _, indices in outcomes])
    if len(np.unique(read)) < len(read):
        raise TrialError("failed check: two clients delivered the same sample")
    trial = _combined([trial for trial, _ in outcomes])
    # The clients meet as the clock starts, as it stops, and to give their results.
    trial = _as_served(trial, *readings[-3:-1]) if readings else trial
    try:
        check_bytes(order, trial)
    except CheckError as error:
        raise TrialError(f"failed check: {error}") from error
    return trial


@contextmanager
def _emulated(order: Order) -> Iterator[Emulated | None]:
    storage = order.case.storage
    if storage.profile is None:
        yield None
        return
    # Or the real disk's delays would come on top of the emulated ones.
    pagecache.load(order.case.subject.files(order.home))
    kind = EmulatedStore if storage.over_http else EmulatedDisk
    with kind(order.home, storage.profile) as emulator:
        yield emulator


def _combined(trials: Sequence[Trial]) -> Trial:
    """All began together, so the whole took as long as the slowest."""
    if len(trials) == 1:
        return trials[0]
    return replace(
        min(trials, key=lambda trial: trial.fresh_rate),
        seconds=max(trial.seconds for trial in trials),
        first_batch_seconds=max(trial.first_batch_seconds for trial in trials),
        client_rates=[trial.fresh_rate for trial in trials],
        fresh=sum(trial.fresh for trial in trials),
        delivered=sum(trial.delivered for trial in trials),
        cpu_seconds=sum(trial.cpu_seconds for trial in trials),
        storage_bytes=sum(trial.storage_bytes for trial in trials),
    )


def _as_served(trial: Trial, before: Counters, after: Counters) -> Trial:
    served, intended = after.bytes - before.bytes, after.intended_seconds - before.intended_seconds
    return replace(
        trial,
        storage_bytes=served,
        storage_requests=after.requests - before.requests,
        lateness=(after.late_seconds - before.late_seconds) / intended if intended else None,
    )
