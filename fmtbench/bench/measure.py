"""Running the cases: check each reader, search for its settings, then interleave the trials."""

import random
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fmtbench.bench.cases import Case, Setup, Sizing
from fmtbench.bench.launcher import TrialError, in_fresh_process
from fmtbench.bench.results import OK, CaseResult, Trial
from fmtbench.bench.settings import NO_CACHE, RunSettings
from fmtbench.bench.subjects import Data
from fmtbench.bench.trial import Order, run_trial, verify
from fmtbench.bench.tuning import Search

# A trial counts as hung after this long, plus the time that its samples would take at a crawl.
PATIENCE_SECONDS = 60.0
CRAWL_SAMPLES_PER_SECOND = 20


@dataclass
class Measurement:
    settings: RunSettings
    data: Data
    sizing: Sizing
    # The data folder on each storage that can be used.
    folders: dict[str, Path]
    # On a local disk, for caches that are files.
    local: Path
    # Called with what is being done, the steps done and the steps in all.
    progress: Callable[[str, int, int], None]
    save: Callable[[], None]

    def run(self, cases: list[tuple[Case, CaseResult]]) -> None:
        self._verified: dict[tuple[str, str], str | None] = {}
        self._searches: dict[tuple[Any, ...], Search] = {}
        ready = []
        for number, (case, result) in enumerate(cases):
            self.progress("Tuning", number, len(cases))
            try:
                self._verify(case)
                search = self._search(case)
            except TrialError as error:
                result.status = str(error)
                continue
            setup, rate = search.best
            result.options = setup.options
            result.search = [asdict(s) | {"fresh_samples_per_s": r} for s, r in search.tried]
            ready.append(
                (case, result, setup, search.samples_for(setup, rate * self.settings.seconds))
            )
        total = len(ready) * self.settings.repeats
        for repeat in range(self.settings.repeats):
            # A new order each time, so that drift in the machine lands on no case in particular.
            random.Random(repeat).shuffle(ready)
            for number, (case, result, setup, samples) in enumerate(ready):
                self.progress("Measuring", repeat * len(ready) + number, total)
                if repeat == 0 or result.status == OK:
                    try:
                        result.trials.append(self._trial(case, setup, samples, seed=repeat + 1))
                        result.status = OK
                    except TrialError as error:
                        result.status = str(error)
                    self.save()

    def _order(self, case: Case, setup: Setup, samples: int, seconds: float, seed: int) -> Order:
        folder, size = self.folders[case.storage.name], self.data.loader_size
        device = self.settings.device
        return Order(
            case, setup, self.sizing, folder, size, device, samples, seconds, seed, self.local
        )

    def _trial(self, case: Case, setup: Setup, samples: int, seed: int) -> Trial:
        seconds = self.settings.seconds if seed else self.settings.seconds / 3
        order = self._order(case, setup, samples, seconds, seed)
        return in_fresh_process(run_trial, order, self._timeout(samples))

    def _timeout(self, samples: int) -> float:
        return PATIENCE_SECONDS + 3 * self.settings.seconds + samples / CRAWL_SAMPLES_PER_SECOND

    def _verify(self, case: Case) -> None:
        key = (case.subject.folder, case.reader)
        if key not in self._verified:
            order = replace(self._order(case, Setup(), 0, 0, 0), data=self.data.folder)
            try:
                self._verified[key] = in_fresh_process(
                    verify, order, self._timeout(self.data.count)
                )
            except TrialError as error:
                self._verified[key] = str(error)
        if self._verified[key]:
            raise TrialError(self._verified[key])

    def _search(self, case: Case) -> Search:
        """Cases that differ only in reuse or cache share one, so that it is all that differs."""
        case = replace(case, cache=NO_CACHE)
        key = (case.subject.folder, case.reader, case.storage.name, case.page_cache, case.shuffle)
        if key not in self._searches:
            search = Search(
                case,
                self.sizing,
                self.settings.seconds,
                lambda setup, samples: self._trial(case, setup, samples, seed=0),
            )
            search.run()
            self._searches[key] = search
        return self._searches[key]
