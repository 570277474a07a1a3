"""What to use on each storage."""

import math
from dataclasses import dataclass

from fmtbench.bench.results.file import Results, StorageInfo
from fmtbench.bench.results.summary import Group, Row, groups_of, under_most_load
from fmtbench.bench.settings import NO_CACHE
from fmtbench.formats import FOLDER

# Converting costs time, disk and a second copy to keep in step. It should gain at least this.
WORTH_CONVERTING = 1.2


@dataclass(frozen=True)
class Advice:
    storage: StorageInfo
    choice: Row
    # Other cases that the measurements cannot tell from the fastest.
    ties: list[Row]
    baseline: Row | None
    # The same choice with reuse, for each amount measured.
    reused: list[Row]
    compared_formats: bool
    # A faster case whose shuffle is poor.
    passed_over: Row | None
    # The best in any other encoding, and with any other shuffle.
    other_encoding: Row | None
    other_shuffle: Row | None

    @property
    def converts(self) -> bool:
        return self.choice.case.format != FOLDER


def advise(results: Results) -> list[Advice]:
    groups, sampled = groups_of(results), results.data.sampled
    found = (_advise([g for g in groups if g.storage == s], sampled) for s in results.storages)
    return [advice for advice in found if advice]


def _advise(groups: list[Group], sampled: bool) -> Advice | None:
    every = [row for group in groups for row in group.rows + group.extras]
    rows = under_most_load([row for row in every if row.ok and row.case.cache == NO_CACHE])
    if not rows:
        return None
    least_reuse = {_way(row): row for row in sorted(rows, key=lambda row: -row.case.reuse)}
    ranked = sorted(least_reuse.values(), key=lambda row: -row.fresh.median)
    sound = [row for row in ranked if not row.poorly_shuffled]
    passed_over = ranked[0] if sound and sound[0] is not ranked[0] else None
    ranked = sound or ranked
    fastest = ranked[0]
    folder = next((row for row in ranked if row.case.format == FOLDER), None)
    if folder and fastest.fresh.median < WORTH_CONVERTING * folder.fresh.median:
        fastest, ranked = folder, [row for row in ranked if row.case.format == FOLDER]
    tied = [row for row in ranked if row.fresh.ties_with(fastest.fresh)]
    # A tie that rests on noisy trials is no reason to give up much speed.
    close = [row for row in tied if row.fresh.median >= 0.95 * fastest.fresh.median]
    choice = min(close, key=_cost)
    if sampled and choice.case.format != FOLDER:
        # A small sample flatters a global shuffle, which falls behind as the data grows.
        choice = next((r for r in tied if _way(r) == (*_way(choice)[:3], "block")), choice)
    stored = [row for row in ranked if row.case.format != FOLDER]
    other = "global" if choice.case.shuffle == "block" else "block"
    return Advice(
        groups[0].storage,
        choice,
        [row for row in tied if row is not choice],
        next((row for row in rows if row.is_baseline), None),
        [row for row in rows if _way(row) == _way(choice) and row.case.reuse > choice.case.reuse],
        any(row.case.format != FOLDER for row in rows),
        passed_over,
        next((r for r in stored if r.case.encoding != choice.case.encoding), None),
        next((r for r in stored if _way(r)[1:] == (*_way(choice)[1:3], other)), None),
    )


def _way(row: Row) -> tuple[str, ...]:
    return row.case.format, row.case.encoding, row.case.reader, row.case.shuffle


def _cost(row: Row) -> tuple[object, ...]:
    """Among equals: a true shuffle, the default reader, the least disk to a few percent, speed."""
    case, disk = row.case, round(20 * math.log(row.copy.bytes_on_disk))
    return case.shuffle != "global", case.reader != "direct", disk, -row.fresh.median
