"""A conversion from start to end: begin or resume, write, publish."""

import json
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from fmtbench.conversion.assemble import Assembly, recorded
from fmtbench.conversion.execute import Progress, Task, execute, write_failed
from fmtbench.conversion.plan import Plan
from fmtbench.conversion.prepare import BadSampleError, ShapeVariesError
from fmtbench.conversion.settings import Settings
from fmtbench.conversion.shard import Shard
from fmtbench.conversion.staging import Staging
from fmtbench.core.errors import DatasetError, SourceError
from fmtbench.core.schema import Field
from fmtbench.core.urls import Place
from fmtbench.sources.samples.base import Source
from fmtbench.storage.stores import store_at

# After a bad sample, less work than this is not worth leaving a hidden folder behind for.
_WORTH_KEEPING_SECONDS = 60


@dataclass
class Conversion:
    """What `convert` did.

    Attributes:
        datasets: The folder of each, by its path within the output: "lmdb", or "train/lmdb".
        count: The samples that were written.
        classes: The name of each class.
        skipped: The key of each sample that was skipped, and why.
        left_out: Counts of the files and columns that are not samples, by reason.
        recoloured: Counts of the images that changed colour type, by their own.
        seconds: How long it took.
        shares: The share of that time which each dataset would have taken alone.
        notes: What there is to know of the source, such as values that were not carried over.
        sizes: The bytes of each dataset.
        skipped_list: One of the files that list skipped samples.
        copied: For the format folder: by each path that was given, its place in the copy.
    """

    datasets: dict[str, Place] = field(default_factory=dict)
    count: int = 0
    classes: list[str] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    recoloured: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    shares: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    skipped_list: Place | None = None
    copied: dict[str, Path] = field(default_factory=dict)


@dataclass
class Transaction:
    staging: Staging
    skip_errors: bool
    resume: bool
    overwrite: bool
    workers: int | Executor

    def convert(
        self, splits: Mapping[str, Source], settings: Settings, progress: Progress
    ) -> Conversion:
        start, staging = time.monotonic(), self.staging
        with staging.locked([staging.out / s / n for s in splits for n in settings.formats]):
            self._stamps = {name: source.stamp() for name, source in splits.items()}
            if self.resume and (finished := self._resumed(settings)):
                return finished
            plans = self._begin(splits, settings)
            try:
                result = self._publish(self._write(plans, progress))
            except BadSampleError as error:
                staging.keep = self.resume or time.monotonic() - start > _WORTH_KEEPING_SECONDS
                flags = "--on-error skip" + " --resume" * (staging.keep and staging.has_work())
                raise SourceError(
                    f"{error} Repair or remove the file, or pass {flags} to go on without it."
                ) from error
            except SourceError:
                staging.keep = False
                raise
            except OSError as error:
                raise write_failed(staging.out, error) from error
            staging.keep = False
        return replace(result, seconds=time.monotonic() - start)

    def _resumed(self, settings: Settings) -> Conversion | None:
        """The result, if nothing is left to do."""
        if not self.staging.has_conversion():
            self.resume = False
            return None if self.overwrite else self._finished(settings)
        # A copy is made before the other formats, so the unfinished work may be theirs.
        theirs = {*settings.formats}.isdisjoint(self.staging.read_plan()["asked"]["formats"])
        return self._finished(settings) if theirs else None

    def _finished(self, settings: Settings) -> Conversion | None:
        """What there is to resume when the interruption came after the last step."""
        result = Conversion()
        for split, stamp in self._stamps.items():
            for name in settings.formats:
                target = self.staging.out / split / name
                manifest = self.staging.manifest_at(target)
                if manifest is None or manifest.settings != recorded(settings, stamp):
                    return None
                key = os.path.join(split, name)
                result.datasets[key], result.sizes[key] = target, manifest.size
            assert manifest is not None
            result.count, result.classes = result.count + manifest.count, manifest.classes
        return result

    def _begin(self, splits: Mapping[str, Source], settings: Settings) -> list[Plan]:
        staging = self.staging
        plans = [self._plan(source, settings, name) for name, source in splits.items()]
        self._asked = self._request(settings)
        if self.resume:
            plans = self._as_recorded(plans)
        elif staging.has_conversion() and not self.overwrite:
            raise DatasetError(
                f"{staging.out} holds an unfinished conversion. "
                "Pass --resume to finish it, or --overwrite to start again."
            )
        for plan in plans:
            for name in settings.formats:
                if not (self.resume and staging.is_published(plan.staged / name, plan.out / name)):
                    self._check(plan.out / name)
        if not self.resume:
            staging.clear()  # Which frees the numbers of what was given up.
            plans = [replace(plan, first=staging.first_shard(plan.targets)) for plan in plans]
            self._start_afresh(plans)
        return plans

    def _plan(self, source: Source, settings: Settings, split: str) -> Plan:
        return Plan.of(source, settings, split, self.staging)

    def _shard(self, plan: Plan, number: int, threads: int) -> Task:
        return Shard(plan, number, self.skip_errors, threads)

    def _check(self, target: Place) -> None:
        """Refuses if what is there may not be replaced."""
        self.staging.check(target, self.overwrite)

    def _request(self, settings: Settings) -> dict[str, Any]:
        """As the plan's file gives it back."""
        return {**json.loads(json.dumps(asdict(settings))), "source": self._stamps}

    def _as_recorded(self, plans: list[Plan]) -> list[Plan]:
        earlier = self.staging.read_plan()
        for name, value in self._asked.items():
            if earlier["asked"].get(name) != value:
                was = earlier["asked"].get(name)
                change = "the source" if name == "source" else f"the setting {name}, then {was},"
                raise DatasetError(
                    f"Cannot resume in {self.staging.out}: {change} has changed. "
                    "Put it back, or pass --overwrite without --resume to start again."
                )
        self.overwrite = self.overwrite or earlier["overwrite"]
        found = msgspec.convert(earlier["found"], list[list[Field]])
        return [
            replace(plan, found={field.name: field for field in fields}, first=first)
            for plan, fields, first in zip(plans, found, earlier["first"], strict=True)
        ]

    def _start_afresh(self, plans: Sequence[Plan]) -> None:
        self.staging.clear()
        for plan in plans:
            # One by one, since making the parents would reopen a gate that was shut.
            for name in ("", *plan.settings.formats):
                (plan.staged / name).mkdir()
        found = [[*map(asdict, plan.found.values())] for plan in plans]
        record: dict[str, Any] = {"asked": self._asked, "found": found, "overwrite": self.overwrite}
        self.staging.write_plan(record | {"first": [plan.first for plan in plans]})

    def _write(self, plans: list[Plan], progress: Progress) -> list[Plan]:
        while True:
            self._check_space(plans)
            self._claim(plans)
            try:
                execute(plans, self.workers, self._shard, progress)
                return plans
            except ShapeVariesError as error:
                plans = self._with_varying(plans, *error.args)
                self._start_afresh(plans)

    def _claim(self, plans: Sequence[Plan]) -> None:
        self.staging.claim(
            {
                plan.out / name: range(plan.first, plan.first + len(plan.shards))
                for plan in plans
                for name in plan.settings.formats
                if not self.staging.is_published(plan.staged / name, plan.out / name)
            }
        )

    def _with_varying(self, plans: list[Plan], name: str, split: str, key: str) -> list[Plan]:
        """The plans to start again with, now that the field `name` of `key` has another shape."""
        plans = [plan.with_varying(name) if plan.split == split else plan for plan in plans]
        if not self.staging.uploads:
            return plans
        # New names, since a task that was given up may yet upload under the old ones.
        return [replace(plan, first=plan.first + len(plan.shards)) for plan in plans]

    def _check_space(self, plans: Sequence[Plan]) -> None:
        for plan in plans:
            plan.remove_unfinished()
        needed = sum(plan.bytes_to_write() for plan in plans if not plan.uploads)
        advice = ", or ask for fewer formats, a smaller --size or --encoding jpeg"
        store_at(self.staging.folder).require_space(needed, "this", advice, self.staging.out)

    def _publish(self, plans: Sequence[Plan]) -> Conversion:
        result, moves = Conversion(classes=plans[0].source.classes), []
        assemblies = [Assembly(plan) for plan in plans]
        total_seconds = sum(assembly.seconds for assembly in assemblies)
        for plan, assembly in zip(plans, assemblies, strict=True):
            result.count += len(assembly.keys)
            result.skipped += assembly.skipped
            result.recoloured += assembly.recoloured
            result.left_out += plan.source.left_out
            for name in plan.settings.formats:
                staged, target = plan.staged / name, plan.out / name
                key = os.path.join(plan.split, name)
                others = sum(assembly.own_seconds.values()) - assembly.own_seconds[name]
                result.datasets[key], result.sizes[key] = target, assembly.size(name)
                if assembly.skipped:
                    result.skipped_list = result.skipped_list or self.staging.skipped_list(target)
                result.shares[key] = (assembly.seconds - others) / total_seconds
                if not self.staging.is_published(staged, target):
                    assembly.complete(name, self._stamps[plan.split])
                    self._prepare(staged, target)
                    moves.append((staged, target))
        for staged, target in moves:
            self._move(staged, target)
        return result

    def _prepare(self, staged: Path, target: Place) -> None:
        """The last step for each format before any is moved."""
        self._check(target)  # Again, because hours may have passed.

    def _move(self, staged: Path, target: Place) -> None:
        self.staging.publish(staged, target)
