"""One numbering of classes for several sources."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from unicodedata import normalize

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.sources.splits import in_order

# Whole-number labels have a class for each number up to the largest, if that is below this.
MOST_COUNTED = 100_000


def canonical(name: str) -> str:
    # macOS spells an accented folder name in other code points than a text file does.
    return normalize("NFC", name)


def counting(count: int) -> list[str]:
    """The classes of labels that are whole numbers, and keep their values."""
    return [*map(str, range(count))]


def is_counting(classes: Sequence[str]) -> bool:
    return bool(classes) and classes == counting(len(classes))


def union(lists: Iterable[Sequence[str]]) -> list[str]:
    given = [[*names] for names in lists if names]
    if given and all(map(is_counting, given)):
        return max(given, key=len)
    return sorted({canonical(name): name for names in given for name in names}.values())


def shared_by_splits(own: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The classes of each split: those of the training split, and then any that it lacks.

    Sets for face recognition or few-shot learning test on other classes than they train on. Such
    a split keeps its own.
    """
    uses = Counter(name for names in own.values() for name in {*map(canonical, names)})
    apart = {
        split: names
        for split, names in own.items()
        if len(names) > 1 and all(uses[canonical(name)] == 1 for name in names)
    }
    lists = [own[split] for split in in_order(own) if own[split] and split not in apart]
    first = next(iter(lists or [apart[split] for split in in_order(apart)]), [])
    known = {*map(canonical, first)}
    shared = first + [name for name in union(lists) if canonical(name) not in known]
    return dict.fromkeys(own, shared) | apart


def numbered(names: Sequence[str]) -> tuple[list[str], Array]:
    """The classes that labels given as text make, and those labels as numbers."""
    classes = sorted(set(names))
    return classes, positions(names, classes)


def positions(names: Sequence[str], classes: Sequence[str]) -> Array:
    """The number of each name among `classes`, or -1."""
    exact = {name: number for number, name in enumerate(classes)}
    alike = {canonical(name): number for name, number in exact.items()}
    return np.array([exact[n] if n in exact else alike.get(canonical(n), -1) for n in names])


def renumbered(
    labels: Array, own: list[str], classes: list[str], name: str, keys: Strings
) -> Array:
    """Labels that count into `own`, made to count into `classes`. With no names, they stay."""
    numbers = positions(own, classes)[labels] if own else labels
    # Among numbers that have no names, -1 is the usual mark for a sample of no class.
    least = -1 if not own and is_counting(classes) else 0
    wrong = (numbers < least) | (numbers >= len(classes)) | (numbers % 1 != 0)
    for row in np.flatnonzero(wrong).tolist():
        if own:
            raise SourceError(
                f"{name} has the class {own[labels[row]]!r}, which is not among the "
                f"{len(classes):,} given, such as {classes[0]!r}. Add it to --classes."
            )
        raise SourceError(
            f"{name} gives {keys[row]} the label {labels[row]}, and the classes are numbered 0 to "
            f"{len(classes) - 1}. Correct --classes, which count from 0, or if the labels of a "
            "list file are names, pass --columns label:str."
        )
    return numbers


def are_numerals(classes: Sequence[str]) -> bool:
    """Whether each is a whole number, and no two are the same one."""
    numerals = {int(name) for name in classes if name.isdecimal() and len(name) < 20}
    return 0 < len(numerals) == len(classes)
