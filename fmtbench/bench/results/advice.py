"""What to use on each storage."""

import math
from dataclasses import dataclass, replace

from fmtbench.bench.results.coverage import is_missing, unanswered
from fmtbench.bench.results.file import CaseResult, Results, StorageInfo, Utilisation, Variant
from fmtbench.bench.results.statistics import Estimate
from fmtbench.bench.results.summary import Row, baseline_among, measured_rows, under_most_load
from fmtbench.bench.settings import BUSY_ENOUGH, DATASET_READERS, NO_CACHE, YOURS

# A change costs time, disk and a second copy to keep in step. It should gain at least this, and
# more if it loses pixels too.
WORTH_CHANGING, WORTH_A_LOSS = 1.1, 1.2
# The advice may be this much slower than the fastest case.
NEAR = 1.1
# Of the advised case and the baseline, where trials go where they are needed.
LEAST_TRIALS = 3
# Among formats of one speed and size: few files that most tools can read come first.
PREFERENCE = ("hdf5", "lmdb", "webdataset", "zarr", "pickle")


@dataclass(frozen=True)
class Advice:
    storage: StorageInfo
    choice: Row
    # The choice by the speed of loading alone, which a step that never waits overrules.
    best: Row
    baseline: Row | None
    # Every way to load that was compared, fastest first, and those of them that may be advised.
    rows: list[Row]
    eligible: list[Row]
    # The same choice with reuse, for each amount measured.
    reused: list[Row]
    sampled: bool
    # What the decision needs and lacks. With any, the choice is only the best so far.
    unanswered: list[CaseResult]
    # Whether all that was planned on this storage was measured.
    complete: bool
    # The best choice that changes pixels. It may be this very choice.
    with_loss: "Advice | None" = None

    @property
    def converts(self) -> bool:
        return not self.choice.case.is_source

    @property
    def offer(self) -> "Advice | None":
        """The lossy choice, where the advice is another and it would gain enough over that."""
        lossy = self.with_loss
        if lossy is None or self.choice is not self.best or not self.choice.lossless:
            return None
        return lossy if lossy.choice.fresh.median >= WORTH_A_LOSS * self.best.fresh.median else None

    @property
    def speedup(self) -> Estimate | None:
        if self.choice is self.baseline:
            return None if self.unanswered else Estimate.of([1.0])
        return self.choice.fresh.over(self.baseline.fresh) if self.baseline else None

    @property
    def ties(self) -> list[Row]:
        others = (row for row in self.eligible if row is not self.choice)
        return [row for row in others if row.fresh.ties_with(self.choice.fresh)]

    @property
    def options(self) -> list[Row]:
        """The best way to read the folder, and the best for each thing that could be stored."""
        groups: dict[Variant | None, list[Row]] = {}
        for row in self.rows:
            if row.case.reader != YOURS:
                key = None if row.case.is_source else row.case.variant
                groups.setdefault(key, []).append(row)
        chosen = [self.best, *([self.with_loss.best] if self.with_loss else [])]
        return [
            next((row for row in chosen if row in rows), None) or pick(_sound(rows), self.sampled)
            for rows in groups.values()
        ]


def advise(results: Results) -> list[Advice]:
    """For each storage on which something that may be advised was measured."""
    measured = [row for row in measured_rows(results) if row.case.cache == NO_CACHE]
    by_storage = ([row for row in measured if row.storage == each] for each in results.storages)
    return [*filter(None, (_advise(under_most_load(rows), results) for rows in by_storage))]


def undecided_storages(results: Results) -> list[StorageInfo]:
    """Those on which too little was measured to say what to use."""
    lacking = {case.storage for case in unanswered(results.all_cases)}
    return [storage for storage in results.storages if storage.name in lacking]


def _advise(every: list[Row], results: Results) -> Advice | None:
    least_reuse = {way(row): row for row in sorted(every, key=lambda row: -row.case.reuse)}
    rows = sorted(least_reuse.values(), key=lambda row: -row.fresh.median)
    lossy = _faithful([row for row in rows if not row.lossless], results)
    eligible = _sound([r for r in rows if r.lossless or (results.accepts_loss and r in lossy)])
    if not eligible:
        return None
    storage, sampled, baseline = rows[0].storage, results.data.sampled, baseline_among(every)
    cases = [case for case in results.all_cases if case.storage == storage.name]
    lacking = unanswered(cases)

    def advice(choice: Row, best: Row, among: list[Row]) -> Advice:
        reused = [r for r in every if way(r) == way(choice) and r.case.reuse > choice.case.reuse]
        whole = not any(map(is_missing, cases)) and _is_settled([choice, baseline], results)
        return Advice(storage, choice, best, baseline, rows, among, reused, sampled, lacking, whole)

    choice = best = _best(eligible, sampled)
    if baseline and _fast_enough(feeding(baseline, results), feeding(best, results)):
        choice = baseline
    with_loss = None
    if lossy := _sound(lossy):
        offered = pick(lossy, sampled) if best.lossless else best
        with_loss = advice(offered, offered, lossy)
    return replace(advice(choice, best, eligible), with_loss=with_loss)


def _is_settled(rows: list[Row | None], results: Results) -> bool:
    """Whether they had their trials, and the step its turn."""
    settings = results.settings
    trials = LEAST_TRIALS if settings.get("adaptive") else settings["repeats"]
    unfed = (settings.get("step") or settings.get("step_time")) and not results.feeding
    return not unfed and all(row.fresh.count >= trials for row in rows if row)


def _fast_enough(before: list[Utilisation], after: list[Utilisation]) -> bool:
    """A step on the CPU may never wait, and still be slowed by the workers that share its cores."""
    if not before or before[0].utilisation < BUSY_ENOUGH:
        return False
    return not after or (after[0].rate or 0) <= WORTH_A_LOSS * (before[0].rate or 0)


def _sound(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not row.poorly_shuffled] or rows


def _faithful(lossy: list[Row], results: Results) -> list[Row]:
    """Where none passes a limit that the user never set, the closest may still be offered."""
    least = results.settings.get("min_psnr") or 0
    if not results.accepts_loss:
        least = min(least, max((row.psnr or 0 for row in lossy), default=0))
    return [row for row in lossy if (row.psnr or 0) >= least]


def _best(rows: list[Row], sampled: bool) -> Row:
    """Each larger change must earn its place: another loader, a conversion, a lossy one."""
    theirs = [row for row in rows if row.case.reader == YOURS]
    loose = [row for row in rows if row.case.is_source and row.case.reader != YOURS]
    stored = [row for row in rows if not row.case.is_source]
    lossless = [row for row in stored if row.lossless]
    candidates = [pick(each, sampled) for each in (stored, lossless, loose, theirs) if each]
    unconverted = [row for row in candidates if row.case.is_source]

    def earns(row: Row) -> bool:
        simpler = theirs if row.case.is_source else unconverted
        gain = WORTH_CHANGING if row.lossless else WORTH_A_LOSS
        return all(row is r or row.fresh.median >= gain * r.fresh.median for r in simpler)

    return next(filter(earns, candidates))


def pick(rows: list[Row], sampled: bool) -> Row:
    """Of those that are nearly as fast as the fastest, the one that a fixed preference favours."""
    fastest = max(row.fresh.median for row in rows)
    near = (row for row in rows if row.fresh.median * NEAR >= fastest)
    return min(near, key=lambda row: preference(row, sampled))


def preference(row: Row, sampled: bool) -> tuple[float | str, ...]:
    """Lower is better. No timing is part of it, so every run agrees."""
    case, copy = row.case, row.copy
    overhead = copy.bytes_on_disk / (copy.sample_bytes * row.count) - 1
    return (
        ("direct", *DATASET_READERS, case.reader).index(case.reader),
        not row.lossless,
        # Disk space, to a tenth: of what is stored, and then of what the format adds to it.
        round(10 * math.log(copy.sample_bytes)),
        max(0, int(10 * overhead)),
        # A sample flatters a global shuffle, which falls behind as the data grows.
        case.shuffle != ("block" if sampled else "global"),
        (*PREFERENCE, case.format).index(case.format),
        case.format,
    )


def way(row: Row) -> tuple[object, ...]:
    return row.case.format, row.case.variant, row.case.reader, row.case.shuffle


def feeding(row: Row, results: Results) -> list[Utilisation]:
    """How busy it kept the step, with no reuse and then more and more, in the better placement."""
    usual, staged = fed_from(row, results, "auto"), fed_from(row, results, "device")
    gains = usual and staged and (staged[0].rate or 0) >= WORTH_CHANGING * (usual[0].rate or 0)
    return staged if gains else usual


def fed_from(row: Row, results: Results, process_on: str) -> list[Utilisation]:
    case = row.case
    return [
        each
        for each in results.feeding
        if (each.storage, each.format, each.reader) == (case.storage, case.format, case.reader)
        and (each.encoding, each.size, each.quality) == case.variant
        and each.process_on == process_on
    ]


def payback_epochs(advice: Advice, results: Results) -> int | None:
    """After how many epochs the conversion has saved as much time as it took."""
    seconds = advice.choice.copy.conversion_seconds
    if seconds is None or advice.baseline is None:
        return None
    # Behind a step, an epoch takes as long as the slower of the two.
    before, after = (
        next((each.rate for each in feeding(row, results)), None) or row.fresh.median
        for row in (advice.baseline, advice.choice)
    )
    saved = results.data.count * (1 / before - 1 / after)
    return math.ceil(seconds / saved) if saved > 0 else None
