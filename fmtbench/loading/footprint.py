"""How much memory a sample takes in the ring."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from fmtbench.loading.job import Job
from fmtbench.loading.randomness import Dice, Use, seeded_globals

_MEASURED = 32


def held_bytes(job: Job) -> float:
    """From the fields where they tell, since reading samples takes time on slow storage."""
    dataset = job.dataset
    if dataset.fields and not job.decode_early:
        return dataset.traits.stored_bytes
    if dataset.fields and job.resize is None and all(f.nbytes for f in dataset.fields.values()):
        return sum(field.nbytes for field in dataset.fields.values())
    last = len(dataset) - 1 if dataset.traits.streams is None else min(len(dataset), _MEASURED) - 1
    indices = np.unique(np.linspace(0, last, _MEASURED).astype(np.int64))
    dice = Dice(0, 0, 0)
    with seeded_globals(dice.rng(Use.READ)):
        return size_of(job.fetch(indices, dice, 0).value) / len(indices)


def size_of(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return sum(map(size_of, value))
    if isinstance(value, Image.Image):
        return value.width * value.height * (4 if len(value.getbands()) > 1 else 1)
    return int(getattr(value, "nbytes", 0) or sys.getsizeof(value))
