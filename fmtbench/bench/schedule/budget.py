"""What a run will measure and cost, before any of it is made."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from fmtbench.bench.data.copies import Data, size_of
from fmtbench.bench.data.plan import Outline
from fmtbench.bench.job.job import Job
from fmtbench.bench.results.advice import LEAST_TRIALS
from fmtbench.bench.results.coverage import DECIDING, urgencies
from fmtbench.bench.results.file import CaseResult, Trial
from fmtbench.bench.schedule.cases import plan_cases, sizing_for
from fmtbench.bench.schedule.leaders import MOST_TRIALS, lacks_trials
from fmtbench.bench.schedule.model import Model
from fmtbench.bench.schedule.trials import Trials
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.spec import Storage
from fmtbench.bench.trial.spec import Case, TrialSpec

# Close contests are cut short to end a run within this, where the rest leaves room.
USUAL_SECONDS = 270
# Of a longer run, they may add this share.
_CONTESTED_SHARE = 0.15
_CUTS, _LEAST_SECONDS, _LEAST_SAMPLES = (1, 0.85, 0.7, 0.55, 0.4, 0.25), 0.25, 500
_PLANNED_SHARE = 0.9


class _Rehearsal(Trials):
    """Takes the very steps of a run, with trials that only add up their time."""

    model: Model
    spent = 0.0

    def attempt(self, spec: TrialSpec) -> Trial:
        trial = self.model.trial(spec)
        self.spent += trial.seconds + self.model.around(spec, trial)
        return trial

    def check(self, spec: TrialSpec) -> None:
        self.spent += self.model.checking(spec.case)

    def seconds_of(self, case: Case, result: CaseResult) -> float:
        """Of one more trial."""
        before = self.spent
        result.trials.append(self._next_trial(case, result))
        return self.spent - before


@dataclass(frozen=True)
class Forecast:
    cases: list[Case]
    seconds: float
    # Until each storage has its advice, and at the end, for the step.
    deciding_seconds: float
    stepping_seconds: float
    # On the local disk, and again on each real storage.
    disk_bytes: int

    @classmethod
    def of(
        cls, settings: RunSettings, job: Job, storages: list[Storage], outline: Outline
    ) -> "Forecast":
        """For a quiet machine."""
        count, disk, model = outline.count, size_of(outline.copies), Model(job, outline)
        copies = [
            replace(copy, folder=str(copy.copy_key), checksums=np.zeros(count))
            for copy in outline.copies
        ]
        data = Data(Path(), copies, count, count, 0, outline.decoded_bytes, None)
        places = {storage.name: Path() for storage in storages}
        run = _Rehearsal(settings, job, data, sizing_for(settings, data, job), {**places}, Path())
        run.model = model
        cases = [
            (case, CaseResult(**case.describe())) for case in plan_cases(settings, storages, copies)
        ]
        deciding, rest, least, wanted = 0.0, 0.0, 0.0, 0.0
        for urgency, (case, result) in zip(urgencies([r for _, r in cases]), cases, strict=True):
            first, again = run.seconds_of(case, result), run.seconds_of(case, result)
            if urgency == DECIDING:
                deciding += first
            else:
                rest += first
            if not settings.adaptive:
                rest += (settings.repeats - 1) * again
            elif urgency == DECIDING:
                each, tried = result.trials[-1].seconds, range(1, MOST_TRIALS)
                more = sum(lacks_trials([each] * n, MOST_TRIALS, settings.seconds) for n in tried)
                # About three in five are the baseline, the advice and the offer.
                least, wanted = least + 0.6 * (LEAST_TRIALS - 1) * again, wanted + more * again
        making = model.making() + sum(1 + disk / 100e6 * bool(s.path) for s in storages)
        stepping = len(storages) * (
            30 if settings.step else min(40, 300 * (settings.step_time or 0))
        )
        once = making + deciding + rest + stepping
        repeating = min(wanted, max(least, USUAL_SECONDS - once, _CONTESTED_SHARE * once))
        decided = making + deciding + least + stepping
        return cls([case for case, _ in cases], once + repeating, decided, stepping, disk)


def within_budget(
    settings: RunSettings, job: Job, storages: list[Storage], outline: Outline, seconds: float
) -> tuple[RunSettings, Outline]:
    """Cut so that all of it fits, or where nothing achieves that, so that what decides does."""

    def forecast(plan: tuple[RunSettings, Outline]) -> Forecast:
        return Forecast.of(plan[0], job, storages, plan[1])

    plans, room = [*_cuts(settings, outline)], _PLANNED_SHARE * seconds
    whole = (plan for plan in plans if forecast(plan).seconds <= room)
    deciding = (plan for plan in plans if forecast(plan).deciding_seconds <= room)
    return next(chain(whole, deciding), plans[-1])


def _cuts(settings: RunSettings, outline: Outline) -> Iterator[tuple[RunSettings, Outline]]:
    """Ever shorter trials, and fewer samples of a source that is not converted yet."""
    for share in _CUTS:
        length = min(settings.seconds, max(_LEAST_SECONDS, round(share * settings.seconds, 2)))
        count = min(outline.count, max(_LEAST_SAMPLES, int(share**3 * outline.count)))
        cut = outline.with_count(count) if outline.decode_seconds else outline
        yield replace(settings, seconds=length), cut
