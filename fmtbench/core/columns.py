"""Samples travel as columns: one array a field, with a row for each sample.

A column is dense where every value has one shape, and of dtype object where values are encoded
bytes or differ in shape. Either kind is gathered and scattered by the same indexing.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fmtbench.core import buffers

Array = NDArray[Any]
Columns = dict[str, Array]


def objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, dtype=object, count=len(values))


def plain(array: Array) -> Array:
    """As torch wants it: in C order and writable. It is copied only if it is not."""
    usable = (
        array.flags.c_contiguous and array.flags.writeable and min(array.strides, default=0) >= 0
    )
    return array if usable else array.copy()


def checksum(*values: Any) -> int:
    """Of some arrays and bytes, end to end."""
    total = 0
    for value in values:
        data = value if isinstance(value, bytes) else np.ascontiguousarray(value).data
        total = zlib.crc32(data, total)
    return total


def take(columns: Columns, rows: Array | slice) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def as_objects(column: Array) -> Array:
    # Copies, since one view would keep the whole column's memory alive.
    return column if column.dtype == object else objects([row.copy() for row in column])


def merge(count: int, pieces: Iterable[tuple[Array, Columns]]) -> Columns:
    """Join pieces, each given with the rows that it fills. Columns stay dense while they can."""
    merged: Columns = {}
    for rows, columns in pieces:
        for name, column in columns.items():
            if name not in merged:
                merged[name] = buffers.empty((count, *column.shape[1:]), column.dtype)
            held = merged[name]
            if (held.shape[1:], held.dtype) != (column.shape[1:], column.dtype):
                merged[name], column = as_objects(held), as_objects(column)
            merged[name][rows] = column
    return merged


def stack(values: Iterable[Array], count: int) -> Array:
    """A dense column if these arrays are alike. Each is copied in as it comes."""
    each = iter(values)
    return build(lambda row, out: next(each), count)


def build(make: Callable[[int, Array | None], Array], count: int) -> Array:
    """As `stack`, from `make(row, out)`, which saves a copy if it fills and returns `out`."""
    first = make(0, None)
    column = buffers.empty((count, *first.shape), first.dtype)
    column[0] = first
    for row in range(1, count):
        out = None if column.dtype == object else column[row, ...]
        value = make(row, out)
        if out is not None and (out.shape, out.dtype) != (value.shape, value.dtype):
            column, out = np.concatenate([as_objects(column[:row]), [None] * (count - row)]), None
        if out is None:
            column[row] = value if value.flags.owndata else value.copy()
        elif value is not out:
            out[...] = value
    return column


def split_by_part(starts: Array, indices: Array) -> Iterator[tuple[int, Array, Array]]:
    """For each part that `indices` touch: its number, their rows, and its own ascending indices."""
    rows = np.argsort(indices, kind="stable")
    parts = np.searchsorted(starts, indices[rows], side="right") - 1
    for first, last in runs(parts, step=0):
        part = int(parts[first])
        yield part, rows[first:last], indices[rows[first:last]] - starts[part]


def runs(values: Array, step: int = 1) -> Iterable[tuple[int, int]]:
    """The slices of `values` within which each is `step` more than the one before."""
    if len(values) == 0:
        return []
    return pairwise([0, *(np.flatnonzero(np.diff(values) != step) + 1).tolist(), len(values)])


def offsets_of(lengths: Sequence[int] | Array) -> Array:
    """Where each of these lengths starts when they lie end to end, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def inverse(permutation: Array) -> Array:
    places = np.empty(len(permutation), np.int64)
    places[permutation] = np.arange(len(permutation))
    return places


def spread(count: int, most: int) -> Array:
    """Up to `most` of `count` positions, evenly spaced from the first to the last."""
    return np.unique(np.linspace(0, count - 1, most).astype(np.int64))
