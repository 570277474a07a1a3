"""Which samples a batch holds, after a collate function that may drop or reorder them."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from fmtbench.core.columns import Array
from fmtbench.dataset.base import Sample

# A row is known by about this many of its values.
_PROBES = 32


def rows_kept(samples: Sequence[Sample], batch: dict[str, Any]) -> Array | None:
    """The sample in each row, told by the values that came through unchanged. None if unknown."""
    columns = {name: value for name, value in batch.items() if _has_rows(value)}
    theirs, ours = list[list[Hashable]](), list[list[Hashable]]()
    for name in (name for name in columns if all(name in sample for sample in samples)):
        rows, given = [*map(_mark, columns[name])], [_mark(sample[name]) for sample in samples]
        if None not in rows and set(rows) <= set(given):
            theirs.append(rows)
            ours.append(given)
    if len({*map(len, theirs)}) == 1:
        places = defaultdict(list)
        for place, mark in reversed([*enumerate(zip(*ours, strict=True))]):
            places[mark].append(place)
        marks = [*zip(*theirs, strict=True)]
        # Of several samples that look alike, all must be there, or it is unknown which are.
        if all(len(places[mark]) == count for mark, count in Counter(marks).items()):
            return np.array([places[mark].pop() for mark in marks], np.int64)
    if not columns or max(map(len, columns.values())) >= len(samples):
        return np.arange(len(samples))
    warnings.warn(
        "collate left samples out, and their values do not tell which, so the batch has no "
        "'index'. Keep a field that tells samples apart unchanged.",
        stacklevel=1,
    )
    return None


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _mark(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
        return None
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value if isinstance(value, str | bytes | int | float) else None
    if isinstance(value, np.generic) or not value.ndim:
        number: Hashable = value.item()
        return number
    each = round(_PROBES ** (1 / value.ndim))
    probes = value[tuple(slice(side // (2 * each), None, side // each + 1) for side in value.shape)]
    return tuple(value.shape), repr(probes.tolist())
