"""Making samples of named entries, such as the keys of an LMDB or the datasets of an HDF5 file.

A pattern is an entry's name with `*` in place of its sample's key: `X_*` stands for `X_0`, `X_1`
and so on. It names a column, in messages and in --fields.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from fmtbench.formats.scanning import Refusal
from fmtbench.sources import splits
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.roles import role_of

EVERY = "*"
# Each cuts a name into what comes before its key, the key, and what follows.
_CUTS = [
    re.compile(r"(\D*)(\d+)(\D*)"),
    re.compile(r"(?s)()(.+)(/[^/]+)"),
    re.compile(r"(?s)([^/]+/)(.+)()"),
    re.compile(r"(?s)()(.+)([_.:-][A-Za-z]+)"),
    re.compile(r"(?s)([A-Za-z]+[_.:-])(.+)()"),
]
_MOST_PATTERNS = 256

# For each pattern, the number of the entry of each key.
Families = dict[str, dict[str, int]]
# Tells what sort of value an entry has, by its number. Entries of one sort can be of one column.
Sort = Callable[[int], Hashable]


@dataclass
class Grouping:
    keys: list[str]
    families: Families
    notes: list[str] = field(default_factory=list)

    def entries(self, key: str) -> list[tuple[str, int]]:
        return [(pattern, own[key]) for pattern, own in self.families.items() if key in own]

    def strays(self, names: Sequence[str]) -> list[str]:
        """The entries that belong to no sample."""
        taken = {number for key in self.keys for _, number in self.entries(key)}
        return [name for number, name in enumerate(names) if number not in taken]


def natural(name: object) -> list[str]:
    """A key for sorting that puts 2 before 10."""
    return [p.zfill(20) if p.isdigit() else p for p in re.split(r"(\d+)", str(name))]


def grouped(names: Sequence[str], sort: Sort, asked: Mapping[str, str]) -> Grouping:
    """`asked` is what --fields says. Any patterns in it choose the samples."""
    if patterns := {field: name for field, name in asked.items() if EVERY in name}:
        return _as_asked(names, patterns)
    numbers = dict(zip(names, range(len(names)), strict=True))
    return _as_fields(numbers, sort) or _one_each(numbers, sort)


def _families(numbers: dict[str, int], cut: re.Pattern[str]) -> Families:
    families = defaultdict[str, dict[str, int]](dict)
    for name, number in numbers.items():
        if found := cut.fullmatch(name):
            families[f"{found[1]}{EVERY}{found[3]}"][found[2]] = number
            if len(families) > _MOST_PATTERNS:
                return {}
    return families


def _sharing(families: Families) -> Families:
    """Those that have a key in common with another."""
    uses = Counter(chain(*families.values()))
    return {p: own for p, own in families.items() if any(uses[key] > 1 for key in own)}


def _size(families: Families) -> int:
    return sum(map(len, families.values()))


def _as_fields(numbers: dict[str, int], sort: Sort) -> Grouping | None:
    """`X_0` and `Y_0` are fields of one sample. `cat_0` and `dog_0`, which are alike, are not."""

    def differ(families: Families) -> bool:
        return len({(role_of(p), sort(min(own.values()))) for p, own in families.items()}) > 1

    readings = (_sharing(_families(numbers, cut)) for cut in _CUTS)
    likely = [each for each in readings if 2 * _size(each) > len(numbers) and differ(each)]
    if not likely:
        return None
    best = max(likely, key=lambda each: (_size(each), -len(each)))
    return Grouping(sorted({*chain(*best.values())}, key=natural), best)


def _one_each(numbers: dict[str, int], sort: Sort) -> Grouping:
    """An entry is no sample if both its name and its sort of value are unlike the others'."""
    marks = (re.compile(r"\d").search, re.compile("/").search, named_as_file)
    for mark in (*marks, lambda name: not role_of(name)):
        odd = {number for name, number in numbers.items() if not mark(name)}
        if 2 * len(odd) >= len(numbers):
            continue
        usual = sort(next(number for number in numbers.values() if number not in odd))
        numbers = {name: n for name, n in numbers.items() if n not in odd or sort(n) == usual}
        break
    grouping = Grouping(sorted(numbers, key=natural), {EVERY: numbers})
    alike = _sharing(_families(numbers, _CUTS[0]))
    if len(alike) == 2 and len({frozenset(own) for own in alike.values()}) == 1:
        first, second = alike
        grouping.notes.append(
            f"{first} and {second} were read as samples of their own. If they are pairs, give "
            f"--fields 'image={first},image2={second}'."
        )
    return grouping


def require_one_split(grouping: Grouping) -> None:
    starts: dict[str | None, str] = {}
    for key in grouping.keys:
        if not (found := splits.WORD.search(key.lower())) or re.search(r"\d", key[: found.start()]):
            return
        starts.setdefault(found.lastgroup, key[: found.end() + 1].rstrip("0123456789"))
    if len(starts) > 1:
        pattern = max(grouping.families, key=lambda pattern: role_of(pattern) == "image")
        own = pattern.replace(EVERY, starts.get("train", min(starts.values())) + EVERY)
        raise Refusal(
            f"it holds the splits {', '.join(map(str, starts))}",
            f"Choose one, as in --fields 'image={own}', or take all with 'image={pattern}'.",
        )


def _as_asked(names: Sequence[str], patterns: dict[str, str]) -> Grouping:
    fields = sorted(patterns, key=lambda field: field != "image")
    families = dict(_matching(names, patterns[field]) for field in fields)
    first = next(iter(families))
    # The other fields that lie beside it need not be named.
    start, unwanted = first.partition(EVERY)[0], (None, "image") if "image" in patterns else ()
    for folder in dict.fromkeys([start, start[: start.rfind("/") + 1], ""]):
        inside = {n.removeprefix(folder): at for at, n in enumerate(names) if n.startswith(folder)}
        for cut in _CUTS:
            beside = {folder + p: own for p, own in _sharing(_families(inside, cut)).items()}
            if first in beside:
                others = {p: own for p, own in beside.items() if role_of(p) not in unwanted}
                families |= others | families
    return Grouping(sorted(families[first], key=natural), families)


def _matching(names: Sequence[str], asked: str) -> tuple[str, dict[str, int]]:
    """A column may lie within an entry, as `X_*@label` and `train/*/label` can."""
    pattern = asked
    while pattern.count(EVERY) == 1:
        start, _, end = pattern.partition(EVERY)
        cut = re.compile(f"(?s){re.escape(start)}(.+){re.escape(end)}")
        if own := {found[1]: n for n, found in enumerate(map(cut.fullmatch, names)) if found}:
            return pattern, own
        pattern = pattern[: max(0, pattern.rfind("/"), pattern.rfind("@"))]
    raise Refusal(
        f"nothing in it is named like {asked}",
        f"Its names begin {', '.join(map(repr, names[:4]))}. In --fields, put one * for the part "
        "that differs between samples.",
    )
