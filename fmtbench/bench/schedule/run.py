"""`fmtbench run`: from settings to a results file."""

import json
import math
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec

from fmtbench.bench.data.copies import Data, size_of
from fmtbench.bench.data.origin import SAMPLE_SIZE, Origin, origin_of
from fmtbench.bench.job.job import Job
from fmtbench.bench.results.file import NOT_RUN, OK, RESULTS, CaseResult, DataInfo, Results
from fmtbench.bench.results.machine import describe_machine, library_versions, machines
from fmtbench.bench.schedule.budget import USUAL_SECONDS, Forecast, within_budget
from fmtbench.bench.schedule.cases import largest_batch, plan_cases, sizing_for
from fmtbench.bench.schedule.leaders import undecided
from fmtbench.bench.schedule.model import Model
from fmtbench.bench.schedule.scheduler import Progress, Scheduler
from fmtbench.bench.schedule.torchrun import TorchrunGroup
from fmtbench.bench.schedule.trials import TIMEOUT_SECONDS
from fmtbench.bench.schedule.utilisation import add_utilisation
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.deploy import deploy, why_unavailable, with_fallback
from fmtbench.bench.storage.probe import describe_storage
from fmtbench.bench.storage.scratch import local_home
from fmtbench.bench.storage.spec import Storage, parse_storages
from fmtbench.bench.trial.launcher import TrialError, in_fresh_process, preload_frameworks, tried
from fmtbench.bench.trial.preflight import Preflight, preflight
from fmtbench.bench.trial.spec import Case, Sizing
from fmtbench.bench.trial.stages import assess, copy_rate
from fmtbench.core.errors import Error, UsageError
from fmtbench.loading.device import resolve

# How far past its estimate a run may go for a close contest.
_LATE = 1.1


class Run:
    """Building one checks the arguments and lists the source. `measure` does the work."""

    def __init__(self, settings: RunSettings, earlier: Results | None = None) -> None:
        """With `earlier`, it goes on from those results."""
        self._start = time.monotonic()
        self._deadline = self._start + (settings.budget or math.inf)
        self.storages = [*map(with_fallback, parse_storages(settings.storages))]
        self.device = resolve(settings.device)
        for storage in (each for each in self.storages if each.path is None and machines() > 1):
            raise UsageError(
                f"Ranks on other machines cannot read {storage.name}. Give --storage a bucket, or "
                "a path that they all have mounted."
            )
        self.results: Results | None = None
        self._origin, self._earlier = origin_of(settings, tried), earlier
        settings, self.job = self._origin.settings, _tried_job(self._origin)
        self.reading = self._origin.reading
        self._origin.plan(self.job)
        outline = self._origin.outline
        batch = largest_batch(settings, Model(self.job, outline).sample_seconds)
        self.job = replace(self.job, largest_batch=earlier.data.batch_size if earlier else batch)
        if earlier is not None:
            if earlier.settings.get("budget"):
                settings = replace(settings, seconds=earlier.settings["seconds"])
                outline = outline.with_count(min(outline.count, earlier.data.count))
            now = {"budget": settings.budget, "adaptive": settings.adaptive}
            then = asdict(RunSettings(min_psnr=0)) | earlier.settings | now
            _require_same("setting", then, asdict(settings))
        elif settings.budget:
            left = self._deadline - time.monotonic()
            settings, outline = within_budget(settings, self.job, self.storages, outline, left)
        self.settings, self._origin.outline = settings, outline
        self.forecast = Forecast.of(settings, self.job, self.storages, outline)
        # Of the whole run, were there no budget.
        self.seconds = time.monotonic() - self._start + self.forecast.seconds

    @property
    def succeeded(self) -> bool:
        """Something was measured, and whatever was not was impossible rather than wrong."""
        cases = self.results.all_cases if self.results else []
        statuses = {case.outcome for case in cases}
        return OK in statuses and statuses <= {OK, NOT_RUN, "unsupported", "unavailable"}

    def measure(self, out: Path, progress: Progress, group: TorchrunGroup | None = None) -> None:
        with ExitStack() as stack:
            data = self._origin.make(out, stack, lambda doing: progress(doing, 0, 0))
            sizing = sizing_for(self.settings, data, self.job)
            local = local_home(data.folder, out)
            cases = [
                (case, CaseResult(**case.describe()))
                for case in plan_cases(self.settings, self.storages, data.copies)
            ]
            results, folders = self._begin(data, sizing, cases), {}
            for storage in self.storages:
                progress(f"Preparing {storage.name}", 0, 0)
                results.storages.append(describe_storage(storage, data.folder, local))
                if reason := _why_unsupported(storage, data) or why_unavailable(storage):
                    for result in (r for c, r in cases if c.storage is storage and not r.trials):
                        result.status = f"unavailable: {reason}"
                else:
                    size = size_of(data.copies)
                    folders[storage.name] = deploy(data.folder, data.files(), size, storage, stack)
            self.results = results
            results.write(out / RESULTS)
            stepping, left = self.forecast.stepping_seconds, self._deadline - time.monotonic()
            expected = min(_LATE * self.seconds, max(self.seconds, USUAL_SECONDS)) - stepping
            scheduler = Scheduler(
                *(self.settings, self.job, data, sizing, folders, local),
                deadline=self._deadline - min(stepping, max(0, left) / 3),
                group=group,
                expected_end=self._start + expected,
                mishaps=results.mishaps,
            )
            cases = [pair for pair in cases if pair[0].storage.name in folders]
            save = partial(results.write, out / RESULTS)
            scheduler.run(cases, progress, save, partial(undecided, results, self.settings.repeats))
            if (self.settings.step_time or self.job.step) and time.monotonic() < self._deadline:
                progress("Feeding the step", 0, 0)
                add_utilisation(results, scheduler, cases, self.device.type == "cuda")

    def _begin(self, data: Data, sizing: Sizing, cases: list[tuple[Case, CaseResult]]) -> Results:
        facts = vars(data) | vars(sizing) | {"shape": data.shape or None}
        facts |= {"name": self._origin.name, "split": self._origin.split}
        facts |= {name: getattr(self._origin, name) for name in ("validation_split", "split_paths")}
        facts["notes"] = data.notes + self.job.notes
        results = Results(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            settings=asdict(self.settings),
            machine=describe_machine(self.device),
            versions=library_versions(),
            data=msgspec.convert(facts, DataInfo),
            storages=[],
            copies=[copy.describe() for copy in data.copies],
            cases=[result for case, result in cases if not (case.extra or result.control)],
            controls=[result for _, result in cases if result.control],
            extras=[result for case, result in cases if case.extra],
            job=self.job.describe(),
        )
        lossy = any(copy.encoding == "jpeg" and copy.path is None for copy in data.copies)
        if self.job.dataset:
            results.variants = data.variants
        elif self.job.transform or lossy:
            results.variants = tried(assess, (self.job, data))
        if self._earlier is not None:
            _take_over(self._earlier, results)
        if self.device.type != "cpu":
            batch = (self.settings.device, sizing.batch_size, data.decoded_bytes)
            with suppress(TrialError):
                results.copy_rate = in_fresh_process(copy_rate, batch, TIMEOUT_SECONDS)
        return results


def _tried_job(origin: Origin) -> Job:
    settings, job = origin.settings, Job.of(origin.settings, origin.fields)
    if not job.users_code:
        return job
    preload_frameworks(str(code.home) for code in job.users_code)
    with ExitStack() as stack:
        dataset, path = origin.preview(stack)
        size = settings.delivered_size or (
            None if settings.source or job.transform else SAMPLE_SIZE
        )
        asked = Preflight(job, dataset, path, size, settings.usual_batch_size, settings.device)
        return tried(preflight, asked)


def _why_unsupported(storage: Storage, data: Data) -> str | None:
    if not storage.mounted and data.variants:
        return "your Dataset reads paths, and this storage has none"
    if not storage.mounted and any(copy.catalog for copy in data.copies):
        return "another tool's dataset cannot be read over HTTP; convert it"
    return None


def _require_same(what: str, earlier: dict[str, object], now: dict[str, object]) -> None:
    earlier, now = json.loads(json.dumps([earlier, now]))  # Tuples become lists, as in the file.
    for name, value in now.items():
        if earlier.get(name) != value:
            raise Error(
                f"Cannot resume: the {what} {name!r} was {earlier.get(name)}, and is now {value}. "
                "Put it back, or pass --overwrite to start again."
            )


def _take_over(earlier: Results, results: Results) -> None:
    """Cases that failed are tried afresh."""
    for what, parts in (("machine's", "machine"), ("version of", "versions")):
        _require_same(what, getattr(earlier, parts), getattr(results, parts))
    then, now = (
        asdict(r.data) | {"sizes": [c.sample_bytes for c in r.copies]} for r in (earlier, results)
    )
    _require_same("data's", then, now)
    for old, new in zip(earlier.all_cases, results.all_cases, strict=True):
        if old.status == OK:
            vars(new).update(vars(old))
