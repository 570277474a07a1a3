"""Saying how a source was read, so that a wrong guess is seen."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def some_of(names: Sequence[str], most: int = 8, between: str = ", ") -> str:
    """All of a few, or the first ones and the last."""
    if len(names) > most:
        names = [*names[: most - 2], f"{len(names) - most + 1:,} more", names[-1]]
    return between.join(names)


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.most_common())


def left_out_line(counts: Counter[str]) -> list[str]:
    return [f"Left out: {tally(+counts)}."] * bool(+counts)


def classes_line(classes: Sequence[str]) -> list[str]:
    numbered = [f"{number} {name!r:.60}" for number, name in enumerate(classes)]
    return [f"Classes: {some_of(numbered, 12)}."] * bool(classes)


def sample_line(key: str, values: Mapping[str, Any], classes: Sequence[str], split: str) -> str:
    parts = []
    for name, value in values.items():
        if isinstance(value, str):
            parts.append(f"{name} {value[:80]!r}{'...' * (len(value) > 80)}")
        elif np.ndim(value):
            parts.append(f"{name} [{some_of([*map(str, np.ravel(value))])}]")
        else:
            named = name == "label" and value in range(len(classes))
            parts.append(f"{name} {value!s}{f' ({classes[int(value)]!r:.60})' if named else ''}")
    its = f", with {some_of(parts)}" if parts else ""
    return f"The first sample{f' of {split}' if split else ''} is {key!r}{its}."
