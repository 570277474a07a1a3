"""The order of the trials: what decides first, and then rounds that interleave the cases."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from operator import itemgetter

from fmtbench.bench.results.advice import LEAST_TRIALS
from fmtbench.bench.results.coverage import DECIDING, urgencies
from fmtbench.bench.results.file import OK, CaseResult
from fmtbench.bench.schedule.trials import Trials
from fmtbench.bench.trial.launcher import TrialError
from fmtbench.bench.trial.spec import Case

# Called with what is being done, the steps done and the steps in all.
Progress = Callable[[str, int, int], None]
Cases = list[tuple[Case, CaseResult]]


@dataclass
class Scheduler(Trials):
    # On the monotonic clock. No trial begins after it.
    deadline: float = math.inf
    # After this, a close contest gets no more trials, so that the run keeps to its estimate.
    expected_end: float = math.inf

    def run(
        self,
        cases: Cases,
        progress: Progress,
        save: Callable[[], None],
        undecided: Callable[[], list[CaseResult]],
    ) -> None:
        """Gives trials in rounds to the cases that lack them, so it can finish an earlier run."""
        for doing, due in self._rounds(cases, undecided):
            for done, (case, result) in enumerate(due):
                if time.monotonic() > self.deadline:
                    return
                progress(doing, done, len(due))
                try:
                    result.trials.append(self._next_trial(case, result))
                    result.status = OK
                except TrialError as error:
                    result.status = str(error)
                save()

    def _rounds(
        self, cases: Cases, undecided: Callable[[], list[CaseResult]]
    ) -> Iterator[tuple[str, Cases]]:
        adaptive, repeats = self.settings.adaptive, self.settings.repeats
        ranked = [*zip(urgencies([result for _, result in cases]), cases, strict=True)]
        ranked = sorted((each for each in ranked if not each[1][1].trials), key=itemgetter(0))

        def again(number: int, most: float) -> tuple[str, Cases]:
            wanted = {*map(id, undecided() if adaptive else [result for _, result in cases])}
            due = [(c, r) for c, r in cases if id(r) in wanted and r.status == OK]
            due = [(case, result) for case, result in due if len(result.trials) < most]
            # A new order each time, so that drift in the machine lands on no case in particular.
            return f"Measuring again, round {number}", random.Random(number).sample(due, len(due))

        yield "Measuring what decides", [pair for rank, pair in ranked if rank == DECIDING]
        if adaptive and self.settings.budget:
            yield from (again(number, number) for number in range(2, LEAST_TRIALS + 1))
        yield "Measuring the rest", [pair for rank, pair in ranked if rank != DECIDING]
        for number in count(2) if adaptive else range(2, repeats + 1):
            late = time.monotonic() > self.expected_end
            doing, due = again(number, (LEAST_TRIALS if late else math.inf) if adaptive else number)
            if adaptive and not due:
                return
            yield doing, due
