"""A list file's own columns, by their headings. Each holds numbers, or else `str` objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, Columns, objects


def as_column(values: Any) -> Array:
    """Unlike a list, it can be compared with a value to make a mask."""
    return values if isinstance(values, np.ndarray) else objects(values)


def spelled(value: Any) -> str:
    """The same for 7, 7.0 and "7", since a column's type goes by its other cells. A gap is ""."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def joined(parts: Sequence[Array | None], counts: Sequence[int]) -> Array:
    """End to end. Where a part has no such column, numbers are NaN and text is empty."""
    filled = [np.full(n, np.nan) if p is None else p for p, n in zip(parts, counts, strict=True)]
    if all(part.dtype != object for part in filled):
        return np.concatenate(filled)
    return objects([spelled(value) for part in filled for value in part.tolist()])


def joined_tables(tables: Sequence[Mapping[str, Array]], counts: Sequence[int]) -> Columns:
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: joined([table.get(name) for table in tables], counts) for name in names}
