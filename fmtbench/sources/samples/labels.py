"""One numbering of classes for several sources."""

from collections.abc import Iterable, Sequence
from unicodedata import normalize

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings


def canonical(name: str) -> str:
    # macOS spells an accented folder name in other code points than a text file does.
    return normalize("NFC", name)


def union(lists: Iterable[Sequence[str]]) -> list[str]:
    return sorted({canonical(name): name for names in lists for name in names}.values())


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
    wrong = (numbers < 0) | (numbers >= len(classes)) | (numbers % 1 != 0)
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
