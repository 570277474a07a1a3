"""How busy a real or simulated step stays, and the least reuse that keeps it busy enough."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from fmtbench.bench.results.file import CaseResult, Utilisation
from fmtbench.bench.schedule.scheduler import Scheduler
from fmtbench.bench.settings import BUSY_ENOUGH, YOURS
from fmtbench.bench.trial.launcher import TrialError
from fmtbench.bench.trial.spec import Case, Setup, Sizing

MOST_REUSE = 32
# Long against the time that the ring takes to fill and to drain.
_FETCHED_BATCHES, _MOST_SECONDS = 48, 15.0


def measure_utilisation(
    scheduler: Scheduler, case: Case, result: CaseResult, climb: bool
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
        yield Utilisation(*way, busy, result.size, result.quality, busy * unfed)
        if busy >= BUSY_ENOUGH:
            return
        # Reuse multiplies utilisation at best, so any amount below this one would fail too.
        reuse = max(reuse + 1, math.floor(BUSY_ENOUGH / busy) if reuse == 1 else 0)
