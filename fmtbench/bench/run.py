"""`fmtbench run`: from settings to a results file."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from fmtbench.bench.cases import Sizing, plan_cases
from fmtbench.bench.data import SourceData, existing_data
from fmtbench.bench.machine import describe_machine, library_versions
from fmtbench.bench.measure import Measurement
from fmtbench.bench.results import OK, RESULTS, CaseResult, CopyInfo, DataInfo, Results, StorageInfo
from fmtbench.bench.scratch import local_home, require_space, scratch_folder
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storages import Storage, parse_storages
from fmtbench.bench.subjects import Data, Subject
from fmtbench.core.errors import StorageError, cause
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.formats import FORMATS
from fmtbench.loading.device import resolve
from fmtbench.sources.folder import scan_folder
from fmtbench.sources.resolve import SourceOptions, tables_of
from fmtbench.sources.synthetic import Recipe, generate
from fmtbench.sources.walk import converted_in
from fmtbench.storage.mounts import mount_of

SAMPLE = Recipe(count=6144, height=96, width=128)
SAMPLE_SIZE = "64"


class Run:
    """Building one checks the arguments and lists the source. `measure` does the work."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        self.storages = parse_storages(settings.storages)
        self.device = resolve(settings.device)
        self.results: Results | None = None
        self._source = None if settings.source is None else Path(settings.source)
        found = converted_in(self._source) if self._source else []
        split = _main_split([path.parent.name for path in found])
        self._converted = [path for path in found if path.parent.name == split]
        self._sample: SourceData | None = None
        self._split = ""
        if self._source and not self._converted:
            tables = tables_of([self._source], SourceOptions(**settings.source_options))
            split = _main_split([*tables])
            self._sample = SourceData(tables[split], settings)
            if split:
                self._sample.notes.append(f"Of the splits, {split} was measured.")
            self._split = split

    def estimate(self) -> tuple[int, float]:
        """About how many cases there are, and how many seconds they will take."""
        settings = self.settings
        formats = len(settings.formats or self._converted or ("folder", *FORMATS))
        groups = formats * max(1, len(settings.encodings)) * len(self.storages)
        groups *= len(settings.shuffles) * len(settings.page_caches)
        cases = groups * len(settings.readers) * len(settings.reuse) * len(settings.caches)
        count = self._sample.count if self._sample else SAMPLE.count
        # Small data ends a cold trial early. Each trial also takes a process and an eviction.
        trial = 0.3 + min(settings.seconds, count / 16_000)
        return cases, count / 400 + trial * (cases * settings.repeats + 6 * groups)

    def measure(self, out: Path, progress: Callable[[str, int, int], None]) -> Results:
        with ExitStack() as stack:
            data = self._prepare(out, stack, lambda doing: progress(doing, 0, 0))
            sizing = Sizing.of(self.settings, data)
            folders, refusals = {}, {}
            for storage in self.storages:
                try:
                    progress(f"Preparing {storage.name}", 0, 0)
                    folders[storage.name] = _place(data, storage, stack)
                except StorageError as error:
                    if storage.profile is None:
                        raise
                    refusals[storage.name] = f"unavailable: {error}"
            cases = [
                (
                    case,
                    CaseResult(
                        **case.describe(), status=refusals.get(case.storage.name, "not run")
                    ),
                )
                for case in plan_cases(self.settings, self.storages, data)
            ]
            self.results = results = self._begin(data, sizing, [result for _, result in cases])
            results.write(out / RESULTS)
            measurement = Measurement(
                self.settings,
                data,
                sizing,
                folders,
                local_home(None, out),
                progress,
                lambda: results.write(out / RESULTS),
            )
            measurement.run([pair for pair in cases if pair[0].storage.name in folders])
        return results

    @property
    def succeeded(self) -> bool:
        """Something was measured, and whatever was not was impossible rather than wrong."""
        statuses = (
            {case.status.partition(":")[0] for case in self.results.cases}
            if self.results
            else set()
        )
        return OK in statuses and statuses <= {OK, "unsupported", "unavailable"}

    def _prepare(self, out: Path, stack: ExitStack, say: Callable[[str], None]) -> Data:
        if self._converted:
            say("Reading the data once, to know what it holds")
            return existing_data(self._converted, self.settings)
        work = stack.enter_context(scratch_folder(local_home(self._source, out)))
        if self._sample is None:
            say("Generating the sample images")
            generate(replace(SAMPLE, count=self.settings.limit or SAMPLE.count), work / "sample")
            settings = replace(self.settings, size=self.settings.size or SAMPLE_SIZE)
            self._sample = SourceData(scan_folder(work / "sample"), settings)
        return self._sample.build(work / "data", say)

    def _path_of(self, subject: Subject) -> str | None:
        return next(
            (str(path) for path in self._converted if path.absolute().name == subject.folder), None
        )

    def _begin(self, data: Data, sizing: Sizing, cases: list[CaseResult]) -> Results:
        resize = self._sample.resize if self._sample else data.loader_size
        return Results(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            settings=asdict(self.settings),
            machine=describe_machine(self.device),
            versions=library_versions(),
            data=DataInfo(
                name=self.settings.source or f"generated {SAMPLE.width}x{SAMPLE.height} images",
                count=data.count,
                source_count=data.source_count,
                classes=data.classes,
                shape=list(data.shape) if data.shape else None,
                decoded_bytes=data.decoded_bytes,
                batch_size=sizing.batch_size,
                ring_samples=sizing.ring_samples,
                size=str(resize) if resize else None,
                split=self._split,
                notes=list(data.notes),
            ),
            storages=[_describe(storage, data) for storage in self.storages],
            copies=[
                CopyInfo(**subject.describe(), path=self._path_of(subject))
                for subject in data.subjects
            ],
            cases=[case for case in cases if not case.control],
            controls=[case for case in cases if case.control],
        )


def _main_split(names: list[str]) -> str:
    return min(names, key=lambda name: not name.lower().startswith("train"), default="")


def _place(data: Data, storage: Storage, stack: ExitStack) -> Path:
    """The folder from which this storage's trials take the data."""
    if storage.profile is not None:
        EmulatedDisk(data.folder, storage.profile).close()
    if storage.path is None:
        return data.folder
    copy = stack.enter_context(scratch_folder(storage.path))
    require_space(copy, sum(subject.bytes_on_disk for subject in data.subjects))
    try:
        for subject in data.subjects:
            for path in map(Path, subject.files(data.folder)):
                target = copy / path.relative_to(data.folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
    except OSError as error:
        raise StorageError(
            f"Cannot copy the data to {storage.path}: {cause(error)}. "
            "Check that storage, or measure fewer samples with --limit."
        ) from error
    return copy


def _describe(storage: Storage, data: Data) -> StorageInfo:
    if storage.profile is not None:
        return StorageInfo(storage.name, True, str(storage.profile).replace(",", ", "))
    return StorageInfo(storage.name, False, mount_of(storage.path or data.folder).describe())
