"""How much memory a sample takes in the ring."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from fmtbench.loading.job import Job
from fmtbench.loading.order.seeds import Seeds

# Samples are weighed in rounds, until their mean is known to about this share.
_PRECISION = 0.03
_ROUND, _MOST_ROUNDS = 16, 64
# What Python adds to a value that is an object of its own.
_OBJECT_BYTES = 120


def held_bytes(job: Job) -> float:
    """From the fields where they tell, since reading samples takes time on slow storage."""
    dataset = job.dataset
    if not len(dataset):
        return 1
    if dataset.fields and not job.decode_early:
        return dataset.traits.stored_bytes
    if (
        dataset.fields
        and job.maker.resize is None
        and all(f.nbytes for f in dataset.fields.values())
    ):
        return sum(field.nbytes for field in dataset.fields.values())
    count = min(len(dataset), _ROUND * _MOST_ROUNDS)
    indices = dataset.traits.indices_at(np.arange(count))
    if dataset.traits.streams is None:
        indices = np.random.default_rng(0).choice(len(dataset), count, replace=False)
    sizes: list[int] = []
    for first in range(0, count, _ROUND):
        columns = job.fetch(indices[first : first + _ROUND], Seeds(0, 0, 0), first).value
        loose = sum(column.dtype == object for column in columns.values())
        sizes += [
            size_of(row) + loose * _OBJECT_BYTES for row in zip(*columns.values(), strict=True)
        ]
        if np.std(sizes) <= _PRECISION * np.mean(sizes) * np.sqrt(len(sizes)):
            break
    return float(np.mean(sizes))


def size_of(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    if isinstance(value, Image.Image):
        return value.width * value.height * (4 if len(value.getbands()) > 1 else 1)
    return int(getattr(value, "nbytes", 0) or sys.getsizeof(value))
