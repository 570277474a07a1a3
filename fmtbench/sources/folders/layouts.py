"""Folders that are probably not classes, and numberings that are probably not meant."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from fmtbench.core.errors import SourceError
from fmtbench.core.text import counted
from fmtbench.sources.samples.labels import positions
from fmtbench.sources.samples.table import Table
from fmtbench.sources.summary import some_of

_IMAGES = r"((jpe?g|png|raw|all|train|val|test)[ _-]?)?(images?|imgs?)|jpe?g|leftimg8bit"
_DERIVED = r"annotations?|masks|labels|gt(fine)?|ground[ _-]?truths?|segmentation\w*|trimaps"
_DERIVED += r"|\w*visuali[sz]ations?|thumbnails"
_UNSORTED = r"data|all|unknown|unlabell?ed|(train|val|valid|test)[_-]?\d*"


def _named(name: str, *patterns: str) -> bool:
    return re.fullmatch("|".join(patterns), name, re.IGNORECASE) is not None


def only_holds_images(table: Table) -> bool:
    """Whether its one subfolder is there to hold the images, as `val/images` is."""
    lone = "label" in table.values and len(table.classes) == 1
    return lone and _named(table.classes[0], _IMAGES, _UNSORTED)


def require_classes(table: Table) -> None:
    names = table.classes
    images = [name for name in names if _named(name, _IMAGES)]
    if images and len(names) > 1 and all(_named(n, _IMAGES, _DERIVED, "mask|label") for n in names):
        raise SourceError(
            f"{table.name} holds {some_of(names)}, which could be classes, or images and what was "
            f"made from them. Give {Path(table.name, images[0])} as the source, with --masks for "
            "any masks. If they are classes, name them with --classes."
        )


def without_false_classes(splits: dict[str, Table], fixed: list[str] | None) -> dict[str, Table]:
    """`test/images` beside `train/cat` has no labels, and must not shift the numbers of train."""
    real = fixed or [c for t in splits.values() if not only_holds_images(t) for c in t.classes]
    return {
        split: _unlabelled(table)
        if real and only_holds_images(table) and table.classes[0] not in real
        else table
        for split, table in splits.items()
    }


def _unlabelled(table: Table) -> Table:
    note = f"{table.name} has no labels: its one folder, {table.classes[0]!r}, is not a class."
    kinds = {name: kind for name, kind in table.kinds.items() if name != "label"}
    values = {name: each for name, each in table.values.items() if name != "label"}
    return replace(table, kinds=kinds, values=values, classes=[], notes=[*table.notes, note])


def doubts_of_folders(table: Table) -> list[str]:
    """Of a folder whose subfolders were taken as its classes."""
    names, notes, fix = table.classes, [], "To choose the numbers, list the names in --classes."
    if len(names) == 1:
        return [
            f"All the images of {table.name} are in {names[0]!r}, so that is its only class. If "
            f"it is none, give {Path(table.name, names[0])} as the source."
        ]
    if odd := [repr(name) for name in names if _named(name, _IMAGES, _DERIVED)]:
        notes.append(f"Taken as classes: {some_of(odd)}. If they are none, move them away.")
    filled = {*table.values["label"].tolist()} if names else set()
    if empty := [repr(name) for number, name in enumerate(names) if number not in filled]:
        notes.append(f"Empty folders have class numbers too: {some_of(empty)}. Remove any stray.")
    if all(name.isdecimal() for name in names):
        moved = [(n, name) for n, name in enumerate(names) if name.lstrip("0") != str(n or "")]
        for number, name in moved[:1]:
            notes.append(f"Folders are sorted as text, so {name!r} is class {number}. {fix}")
    composed = [normalize("NFC", name) for name in names]
    if composed != sorted(composed):
        notes.append(f"Accents are decomposed here, which changes the order of classes. {fix}")
    spellings = Counter(name.casefold() for name in {*composed})
    if alike := [repr(name) for name in sorted({*composed}) if spellings[name.casefold()] > 1]:
        notes.append(
            f"These classes differ only in case: {some_of(alike)}. Merge any that are one."
        )
    return notes


def doubts_of_splits(splits: dict[str, Table]) -> list[str]:
    trained = [
        c for name, t in splits.items() if name.lower().startswith("train") for c in t.classes
    ]
    notes = []
    for name, table in splits.items() if trained else ():
        known = positions(table.classes, trained) >= 0
        if new := [repr(each) for each, old in zip(table.classes, known, strict=True) if not old]:
            notes.append(
                f"The split {name} has {counted(len(new), 'class', 'classes')} that training "
                f"lacks: {some_of(new)}. All splits share one numbering. Rename any that is "
                "misspelled, or give each split by itself."
            )
    return notes
