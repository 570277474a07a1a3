"""A column of another tool's dataset as labels."""

import re
from dataclasses import replace

import numpy as np

from fmtbench.formats.survey import NUMBERS, TEXT, Column
from fmtbench.sources.samples.labels import numbered


def as_numbers(column: Column) -> Column:
    """A database of bytes spells out its numbers, and "-1" or "0.5" is no class's name."""
    texts = column.texts if column.holds == TEXT else None
    if not texts or not all(re.fullmatch(r"\s*-?\d{1,15}(\.\d+)?(e-\d+)?\s*", t) for t in texts):
        return column
    values = np.array([*map(float, texts)])
    return Column(NUMBERS, column.counts, values.nbytes, values.dtype.str, (), values)


def as_labels(column: Column, names: list[str] | None) -> tuple[Column, list[str], list[str]]:
    """Whole numbers become int64 and text becomes classes. Then come their names, and any notes."""
    values = column.values
    if column.holds == TEXT:
        texts = [text.strip() for text in column.texts or ()]
        if all(text.isdecimal() for text in texts):
            names, values = None, np.array([*map(int, texts)])
        else:
            names, values = numbered(texts)
    if values is None or values.size != len(values):
        return column, [], []
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.int64).reshape(-1)
    if (labels != values.reshape(-1)).any():
        return column, [], []
    least, most = int(labels.min()), int(labels.max())
    notes = [f"Labels run from 1 to {most}, as they are stored. They were not shifted."] * (
        least == 1
    )
    column = replace(column, holds=NUMBERS, dtype=labels.dtype.str, shape=(), values=labels)
    return column, names if names and least >= 0 and most < len(names) else [], notes
