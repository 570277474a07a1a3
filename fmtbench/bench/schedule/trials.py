"""The trials of a case: check its reader, search for its settings, and time it."""

import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from fmtbench.bench.data.copies import Data
from fmtbench.bench.job.job import Job
from fmtbench.bench.results.file import CaseResult, Trial
from fmtbench.bench.schedule.clients import attempt
from fmtbench.bench.schedule.search import Search
from fmtbench.bench.schedule.torchrun import TorchrunGroup
from fmtbench.bench.settings import NO_CACHE, RunSettings
from fmtbench.bench.trial.client import verify
from fmtbench.bench.trial.launcher import TrialError, in_fresh_process
from fmtbench.bench.trial.placement import check_placement
from fmtbench.bench.trial.spec import Case, Setup, Sizing, TrialSpec
from fmtbench.core.urls import Place
from fmtbench.formats import FOLDER

# A trial counts as hung after this long, plus the time that its samples would take at a crawl.
TIMEOUT_SECONDS = 60.0
CRAWL_SAMPLES_PER_SECOND = 20
# Wrong data gets no second try, and nor does an emulator that something has killed.
_MAY_PASS = re.compile(r"hung|failed:|crashed: (?!The emulated)|failed check: not (cold|warm)")
T = TypeVar("T")


@dataclass
class Trials:
    settings: RunSettings
    job: Job
    data: Data
    sizing: Sizing
    # The data folder on each storage that can be used.
    folders: dict[str, Place]
    # On a local disk, for caches that are files.
    local: Path
    group: TorchrunGroup | None = None
    # The failures that did not come again.
    mishaps: list[str] = field(default_factory=list)
    _verified: dict[tuple[str, str], float | TrialError | None] = field(default_factory=dict)
    _searches: dict[tuple[Any, ...], Search] = field(default_factory=dict)
    # What the first search found, for later ones in other formats or with another shuffle.
    _rates: dict[tuple[Any, ...], float] = field(default_factory=dict)

    def _next_trial(self, case: Case, result: CaseResult) -> Trial:
        if not result.trials:
            result.decode_rate, search = self._verify(case), self._search(case)
            result.search = [asdict(s) | {"fresh_samples_per_s": r} for s, r in search.tried]
            result.setup = asdict(search.best[0])
            result.samples = search.samples_of_a_trial(case.reuse)
            if spare := search.spare_trial(case, result.samples):
                return spare
        spec = self.spec(case, Setup(**result.setup), result.samples)
        return self.attempt(replace(spec, seed=len(result.trials) + 1))

    def spec(self, case: Case, setup: Setup, samples: int) -> TrialSpec:
        return TrialSpec(
            case,
            setup,
            self.sizing,
            data=self.folders[case.storage.name],
            loader_size=self.data.loader_size,
            device=self.settings.device,
            samples=samples,
            seconds=self.settings.seconds,
            seed=0,
            local=self.local,
            job=self.job,
        )

    def attempt(self, spec: TrialSpec) -> Trial:
        return self._twice(lambda: attempt(spec, _timeout(spec), self.group))

    def check(self, spec: TrialSpec) -> float | None:
        """Returns the ceiling of decoding."""
        return self._twice(lambda: in_fresh_process(verify, spec, _timeout(spec)))

    def check_placement(self, spec: TrialSpec) -> None:
        local = replace(spec, data=self.data.folder, samples=spec.samples // spec.case.clients)
        in_fresh_process(check_placement, local, _timeout(spec))

    def _twice(self, action: Callable[[], T]) -> T:
        """On a busy machine a request may time out, or the page cache change, by chance."""
        try:
            return action()
        except TrialError as error:
            if not _MAY_PASS.match(str(error)):
                raise
            outcome = action()
            self.mishaps.append(str(error))
            return outcome

    def _verify(self, case: Case) -> float | None:
        key = (case.copy.folder, case.opened_by)
        if key not in self._verified:
            spec = replace(self.spec(case, Setup(), self.data.count), data=self.data.folder)
            try:
                self._verified[key] = self.check(spec)
            except TrialError as error:
                self._verified[key] = error
        if isinstance(outcome := self._verified[key], TrialError):
            raise outcome
        return outcome

    def _search(self, case: Case) -> Search:
        """Cases that differ only in reuse or cache share one, so that it is all that differs."""
        case = replace(case, cache=NO_CACHE)
        shared = replace(case, reuse=1).describe()
        if case.reader == "direct" and case.copy.format != FOLDER and self.job.transform:
            # It reads all formats alike, and trials of one length compare best.
            del shared["format"]
        key = (*shared.values(),)

        def briefly(setup: Setup, samples: int) -> Trial:
            spec = self.spec(case, setup, samples)
            return self.attempt(replace(spec, seconds=spec.seconds / 3))

        if key not in self._searches:
            alike = (case.storage.name, case.copy.variant, case.reader, case.clients)
            transforms = self.job.transforms
            expected = self._rates.get(alike, 0) if transforms and not case.warm else 0
            search = Search(case, self.sizing, self.settings.seconds, briefly, transforms, expected)
            search.run()
            self._searches[key] = search
            if not case.warm:
                self._rates.setdefault(alike, search.steady_rate)
        return self._searches[key]


def _timeout(spec: TrialSpec) -> float:
    steps = spec.samples * spec.case.reuse / spec.sizing.batch_size
    crawl = spec.samples * (spec.case.reuse if spec.job.transform else 1) / CRAWL_SAMPLES_PER_SECOND
    crawl += 3 * spec.samples * spec.case.reuse * (spec.job.sample_seconds or 0)
    alone = TIMEOUT_SECONDS + 3 * spec.seconds + crawl + 3 * steps * (spec.step_time or 0)
    return alone * max(1, os.getloadavg()[0] / (os.cpu_count() or 1))
