"""How busy a real or simulated step stays, and the least reuse that keeps it busy enough."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from fmtbench.bench.results.advice import advise
from fmtbench.bench.results.file import CaseResult, Results, Utilisation
from fmtbench.bench.schedule.scheduler import Cases, Scheduler
from fmtbench.bench.settings import BUSY_ENOUGH, YOURS
from fmtbench.bench.trial.launcher import TrialError
from fmtbench.bench.trial.spec import Case, Setup, Sizing

MOST_REUSE = 32
# Long against the time that the ring takes to fill and to drain.
_FETCHED_BATCHES, _MOST_SECONDS = 48, 15.0


def add_utilisation(results: Results, scheduler: Scheduler, cases: Cases, has_gpu: bool) -> None:
    """For the baseline, the advice and the offer."""
    real = scheduler.job.step is not None
    for advice in advise(results):
        rows = (advice.baseline, advice.choice, advice.offer and advice.offer.choice)
        for case, result in (p for p in cases if any(row and row.case is p[1] for row in rows)):
            # Reuse changes training, so it is never advised for a real step unasked.
            climb = result is advice.choice.case and not real
            try:
                results.feeding += measure_utilisation(scheduler, case, result, climb)
            except TrialError as error:
                results.job.failure = str(error).partition(": ")[2]
                return
            # Work on the GPU takes from the step, so only a real one can judge it.
            if has_gpu and real and scheduler.job.transforms and result.has_placement:
                try:
                    results.feeding += _on_the_device(scheduler, case, result)
                except TrialError as error:
                    results.job.placement_failure = str(error).partition(": ")[2]


def _on_the_device(scheduler: Scheduler, case: Case, result: CaseResult) -> Iterator[Utilisation]:
    spec = scheduler.spec(replace(case, reuse=1), Setup(**result.setup), result.samples)
    scheduler.check_placement(spec)
    # Far more samples, since it may be far faster.
    samples = min(scheduler.data.count // case.clients * case.clients, 8 * result.samples)
    alone = scheduler.attempt(replace(spec, samples=samples, process_on="device"))
    return measure_utilisation(scheduler, case, replace(result, trials=[alone]), False, "device")


def measure_utilisation(
    scheduler: Scheduler, case: Case, result: CaseResult, climb: bool, process_on: str = "auto"
) -> Iterator[Utilisation]:
    """With no reuse, and if `climb`, with more and more until the mark is reached."""
    step = scheduler.settings.step_time or scheduler.job.step_seconds
    batch = scheduler.sizing.batch_size
    count = scheduler.data.count // case.clients
    assert step is not None
    reuse, rate = 1, median(trial.fresh_rate for trial in result.trials)
    while reuse <= (MOST_REUSE if climb else 1):
        each = max(step * reuse, batch / rate)
        batches = max(4, min(_FETCHED_BATCHES, int(_MOST_SECONDS / each)))
        samples = case.clients * min(count, batches * batch)
        spec = scheduler.spec(replace(case, reuse=reuse), Setup(**result.setup), samples)
        # The least ring that works, because a short trial would spend its time filling a large one.
        sizing = Sizing(batch, min(count, 2 * (reuse + 1) * batch)) if reuse > 1 else spec.sizing
        spec = replace(spec, process_on=process_on)
        try:
            trial = scheduler.attempt(replace(spec, sizing=sizing, step_time=step, seconds=0))
        except TrialError:
            if scheduler.job.step:
                raise
            return
        theirs = scheduler.job.batch_size if case.reader == YOURS else None
        unfed = case.clients * (theirs or batch) / (trial.step_seconds or step)
        busy = trial.utilisation or 0.0
        if scheduler.job.step:
            # What was prefetched before the first step flatters a short trial. In the long run
            # a step gets no more than the loader gives alone.
            busy = min(busy, rate / unfed)
        way = (case.storage.name, result.format, result.encoding, result.reader, reuse)
        yield Utilisation(*way, busy, result.size, result.quality, busy * unfed, process_on)
        if busy >= BUSY_ENOUGH:
            return
        # Reuse multiplies utilisation at best, so any amount below this one would fail too.
        reuse = max(reuse + 1, math.floor(BUSY_ENOUGH / busy) if reuse == 1 else 0)
