"""From raw trials to the figures of each case, and the doubts that go with them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from fmtbench.bench.results.file import (
    FAULTS,
    IDENTICAL,
    NOT_RUN,
    OK,
    CaseResult,
    CopyInfo,
    Fidelity,
    Results,
    StepTime,
    StorageInfo,
    Trial,
)
from fmtbench.bench.results.statistics import Estimate
from fmtbench.bench.settings import NO_CACHE, YOURS
from fmtbench.core.text import counted

SMALL_SAMPLES = 5_000
SMALL_BYTES = 200_000_000
# Of the cores' time. The kernel's own work for a trial takes less than this.
CROWDED = 0.2
FLAGS = {
    "busy": "other programs took over a fifth of the cores' time from it",
    "unstable": "its fastest trial was over 1.5 times its slowest",
    "short": "a trial took under 0.1 s, so fixed costs weigh heavily",
    "late": "the emulator's replies came over 50% later than its profile says",
    "poor shuffle": "its batches held under 80% of the classes that a true shuffle gives, or kept "
    "over 30% of stored neighbours together",
    "readahead": "it read most of the dataset to deliver part of it, which a larger dataset "
    "would not allow",
}


@dataclass(frozen=True, eq=False)
class Row:
    case: CaseResult
    copy: CopyInfo
    storage: StorageInfo
    # Samples in the dataset.
    count: int
    # Of what it stores.
    fidelity: Fidelity | None
    steps: list[StepTime]
    cores: int

    @property
    def psnr(self) -> float | None:
        """None where something was lost, and it is not known how much."""
        if self.fidelity:
            return self.fidelity.psnr
        changed = self.case.encoding == "jpeg" or self.case.size is not None
        return None if changed and self.copy.path is None else IDENTICAL

    @property
    def lossless(self) -> bool:
        return self.psnr == IDENTICAL

    @property
    def ok(self) -> bool:
        return self.case.status == OK

    @cached_property
    def fresh(self) -> Estimate:
        return Estimate.of([trial.fresh_rate for trial in self.case.trials])

    @cached_property
    def delivered(self) -> Estimate:
        return Estimate.of([trial.delivered / trial.seconds for trial in self.case.trials])

    def typical(self, figure: Callable[[Trial], float | None]) -> float | None:
        values = [value for value in map(figure, self.case.trials) if value is not None]
        return median(values) if values and self.ok else None

    @cached_property
    def figures(self) -> dict[str, float | None]:
        """What is shown of a case beside its speed, in the order of the columns of results.csv."""
        of_trial: dict[str, Callable[[Trial], float | None]] = {
            "storage_mb_per_s": lambda t: t.storage_bytes / t.seconds / 1e6,
            "first_batch_s": lambda t: t.first_batch_seconds,
            "cpu_us_per_sample": lambda t: 1e6 * t.cpu_seconds / t.delivered,
            # Bytes from storage for each byte that was wanted.
            "read_amplification": lambda t: t.storage_bytes / (t.fresh * self.copy.sample_bytes),
            "emulator_lateness": lambda t: t.lateness,
            "requests_per_sample": lambda t: t.storage_requests and t.storage_requests / t.fresh,
            "batch_p50_s": lambda t: t.batch_seconds[0] if t.batch_seconds else None,
            "batch_p95_s": lambda t: t.batch_seconds[1] if t.batch_seconds else None,
            "batch_p99_s": lambda t: t.batch_seconds[-1] if t.batch_seconds else None,
            "memory_bytes": lambda t: t.memory_bytes,
            "class_diversity": lambda t: t.diversity,
            "neighbours_kept": lambda t: t.neighbours,
            "reuse_distance": lambda t: t.reuse_distance,
        }
        return {name: self.typical(figure) for name, figure in of_trial.items()}

    @property
    def neighbours(self) -> float | None:
        """As shown: never below 0, though by chance a true shuffle may keep more together."""
        return (kept := self.figures["neighbours_kept"]) and max(0, kept)

    @property
    def slowest_client(self) -> float | None:
        return self.typical(lambda trial: min(trial.client_rates, default=trial.fresh_rate))

    @property
    def poorly_shuffled(self) -> bool:
        return (self.figures["class_diversity"] or 1) < 0.8 or (self.neighbours or 0) > 0.3

    @property
    def is_plain(self) -> bool:
        return (self.case.reuse, self.case.cache) == (1, NO_CACHE)

    @property
    def flags(self) -> list[str]:
        if not self.ok:
            return []
        trials = self.case.trials
        rates = [trial.fresh_rate for trial in trials]
        swallowed = trials[0].storage_bytes > self.copy.bytes_on_disk / 2
        wasteful = (self.figures["read_amplification"] or 0) > 2
        raised = {
            "busy": crowding(trials, self.cores) > CROWDED,
            "unstable": max(rates) > 1.5 * min(rates),
            "short": median(trial.seconds for trial in trials) < 0.1,
            "poor shuffle": self.poorly_shuffled,
            "late": (self.figures["emulator_lateness"] or 0) > 0.5,
            "readahead": swallowed and wasteful and trials[0].fresh < self.count,
        }
        return [name for name in FLAGS if raised[name]]

    @property
    def is_baseline(self) -> bool:
        return self.case.is_baseline


def crowding(trials: list[Trial], cores: int) -> float:
    """The share of the cores' time that trials wanted, and other programs had."""
    lost = (min(t.queued_seconds, t.others_seconds, cores * t.seconds) for t in trials)
    return sum(lost) / cores / sum(trial.seconds for trial in trials) if trials else 0.0


@dataclass(frozen=True)
class Group:
    """The cases that may be compared: one storage, one shuffle, the same caches and clients."""

    storage: StorageInfo
    page_cache: str
    shuffle: str
    cache: str
    clients: int
    rows: list[Row]
    controls: list[Row]
    extras: list[Row]

    @property
    def baseline(self) -> Row | None:
        return baseline_among(self.rows)


def baseline_among(rows: list[Row]) -> Row | None:
    """The user's own loader if it was measured, and else torch's."""
    found = [row for row in rows if row.is_baseline and row.ok]
    return min(found, key=lambda row: row.case.reader != YOURS, default=None)


def rows_of(results: Results, cases: list[CaseResult]) -> list[Row]:
    copies = {copy.copy_key: copy for copy in results.copies}
    storages = {storage.name: storage for storage in results.storages}
    variants = {each.variant: (each.fidelity, each.steps) for each in results.variants}
    return [
        Row(
            *(case, copies[case.copy_key], storages[case.storage], results.data.count),
            *variants.get(case.variant, (None, [])),
            results.machine["cores"],
        )
        for case in cases
    ]


def measured_rows(results: Results) -> list[Row]:
    """The cases that have figures, without the controls."""
    return [row for row in rows_of(results, results.cases + results.extras) if row.ok]


def under_most_load(rows: list[Row]) -> list[Row]:
    """The rows that tell most about a storage: cold if any are, and with the most clients."""
    rows = [row for row in rows if row.case.page_cache == "cold"] or rows
    most = max((row.case.clients for row in rows), default=0)
    return [row for row in rows if row.case.clients == most]


def groups_of(results: Results) -> list[Group]:
    groups: dict[tuple[str, str, str, str, int], Group] = {}
    kinds = {"rows": results.cases, "controls": results.controls, "extras": results.extras}
    for kind, cases in kinds.items():
        for row in rows_of(results, cases):
            case = row.case
            key = (case.storage, case.page_cache, case.shuffle, case.cache, case.clients)
            group = groups.setdefault(key, Group(row.storage, *key[1:], [], [], []))
            getattr(group, kind).append(row)
    return list(groups.values())


def is_too_small(results: Results) -> bool:
    data = results.data
    return data.count < SMALL_SAMPLES and data.count * data.decoded_bytes < SMALL_BYTES


def cautions(results: Results) -> list[str]:
    """What a reader must know before trusting any figure."""
    data, notes = results.data, list(results.data.notes)
    if is_too_small(results):
        notes.insert(
            0,
            f"This dataset is too small to mean much: with {data.count:,} samples, start-up and "
            f"readahead outweigh the format. Batches were sized to {data.batch_size} and the ring "
            f"to {data.ring_samples:,} samples. Measure {SMALL_SAMPLES:,} or more before deciding.",
        )
    if data.sampled:
        notes.append(
            f"A random {data.count:,} of the {data.source_count:,} samples were measured. "
            "Figures for all of them are projected."
        )
    trials = [trial for case in results.all_cases for trial in case.trials]
    if (lost := crowding(trials, results.machine["cores"])) > CROWDED:
        notes.append(
            f"The machine was busy: other programs took {lost:.0%} of the cores' time from the "
            "trials. Rates are too low, and gains are unsure. Run again when it is quiet."
        )
    if max(len(case.trials) for case in results.all_cases) == 1:
        notes.append("No case has more than one trial, so the figures have no intervals.")
    if results.mishaps:
        notes.append(
            f"{counted(len(results.mishaps), 'trial')} passed only on a second try. The first "
            f"failure was this: {results.mishaps[0]}"
        )
    if results.job.placement_failure:
        notes.append(f"The transform stays on the CPU: {results.job.placement_failure}")
    if results.job.failure:
        notes.append(f"The step could not be measured: {results.job.failure}")
    if lost := sum(case.outcome in FAULTS for case in results.all_cases):
        notes.append(
            f"This report is partial: {counted(lost, 'case')} went wrong, and the advice is from "
            "the rest. 'Not measured' says why, and --resume tries again."
        )
    if left := sum(case.status == NOT_RUN for case in results.all_cases):
        notes.append(
            f"Too little was measured for a whole report: the run was stopped before every case "
            f"had a trial, and {left} of {len(results.all_cases)} have none. --resume finishes it."
        )
    return notes
