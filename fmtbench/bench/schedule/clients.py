"""One trial, with all of its clients reading from one storage at the same time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from fmtbench.bench.results.file import Trial
from fmtbench.bench.schedule.torchrun import TorchrunGroup
from fmtbench.bench.trial.checks import CheckError, check_bytes, check_disjoint
from fmtbench.bench.trial.client import run_trial
from fmtbench.bench.trial.launcher import Message, TrialError, run_together, status_of
from fmtbench.bench.trial.spec import TrialSpec
from fmtbench.core.errors import StorageError
from fmtbench.emulator.disk import Emulated
from fmtbench.emulator.shaper import Counters
from fmtbench.storage import pagecache


def attempt(spec: TrialSpec, timeout: float, group: TorchrunGroup | None) -> Trial:
    """`spec.samples` is for all the clients together."""
    clients, readings = spec.case.clients, list[Counters]()
    with _emulated(spec) as emulator:
        each = replace(spec, samples=spec.samples // clients)
        each = replace(each, data=emulator.path) if emulator else each
        specs = [replace(each, rank=rank, shares_machine=group is None) for rank in range(clients)]

        def at_barrier() -> None:
            # Other ranks wait here, so a dead server is reported once the trial has ended.
            with suppress(StorageError):
                readings.extend([emulator.counters()] if emulator else [])

        def exchange(messages: list[Message]) -> list[Message]:
            at_barrier()
            return messages

        if group is None:
            outcomes = run_together(run_trial, specs, timeout, exchange)
        else:
            outcomes = group.attempt(specs, timeout, at_barrier)
    trial = _combined([trial for trial, _ in outcomes])
    # The clients pass a barrier as the clock starts, as it stops, and to give their results.
    trial = _as_served(trial, *readings[-3:-1]) if readings else trial
    try:
        check_disjoint([indices for _, indices in outcomes])
        check_bytes(spec, trial)
    except CheckError as error:
        raise TrialError(status_of(error)) from error
    return trial


@contextmanager
def _emulated(spec: TrialSpec) -> Iterator[Emulated | None]:
    """Each trial has a server of its own, so one that dies costs one case and not the run."""
    if spec.case.storage.profile is None:
        yield None
        return
    # Or the real disk's delays would come on top of the emulated ones.
    pagecache.load(spec.case.copy.files(spec.home))
    try:
        with spec.case.storage.emulate(spec.home) as emulator:
            try:
                yield emulator
            finally:
                # If it has died, that is the cause of whatever the clients met.
                emulator.counters()
    except StorageError as error:
        raise TrialError(f"crashed: {error}") from error


def _combined(trials: Sequence[Trial]) -> Trial:
    """All began together, so the whole took as long as the slowest."""
    if len(trials) == 1:
        return trials[0]
    slowest = min(trials, key=lambda trial: trial.fresh_rate)
    fellows = sum(trial.cpu_seconds for trial in trials if trial is not slowest)
    return replace(
        slowest,
        queued_seconds=sum(trial.queued_seconds for trial in trials),
        others_seconds=max(0.0, slowest.others_seconds - fellows),
        seconds=max(trial.seconds for trial in trials),
        first_batch_seconds=max(trial.first_batch_seconds for trial in trials),
        client_rates=[trial.fresh_rate for trial in trials],
        devices=len({trial.device for trial in trials}),
        fresh=sum(trial.fresh for trial in trials),
        delivered=sum(trial.delivered for trial in trials),
        cpu_seconds=sum(trial.cpu_seconds for trial in trials),
        storage_bytes=sum(trial.storage_bytes for trial in trials),
    )


def _as_served(trial: Trial, before: Counters, after: Counters) -> Trial:
    served, intended = after.bytes - before.bytes, after.intended_seconds - before.intended_seconds
    return replace(
        trial,
        others_seconds=max(0.0, trial.others_seconds - after.cpu_seconds + before.cpu_seconds),
        storage_bytes=served,
        storage_requests=after.requests - before.requests,
        lateness=(after.late_seconds - before.late_seconds) / intended if intended else None,
    )
