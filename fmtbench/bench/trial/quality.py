"""How well an epoch was shuffled, against a true shuffle of the same dataset."""

from collections.abc import Sequence

import numpy as np

from fmtbench.core.columns import Array

_TRUE_BATCHES = 256


def diversity(batches: Sequence[Array], labels: Array) -> float:
    """Classes in a batch, as a share of what a true shuffle gives."""
    size, rng = len(batches[0]), np.random.default_rng(0)
    ours = [len(np.unique(labels[batch])) for batch in batches if len(batch) == size]
    true = [len(np.unique(rng.choice(labels, size, replace=False))) for _ in range(_TRUE_BATCHES)]
    return float(np.mean(ours) / np.mean(true))


def neighbours(batches: Sequence[Array], count: int) -> float:
    """The share of samples that have the next stored one in their batch, less a true shuffle's."""
    kept = sum(int((np.diff(np.sort(batch)) == 1).sum()) for batch in batches)
    by_chance = sum(len(batch) * (len(batch) - 1) for batch in batches) / count
    return (kept - by_chance) / sum(map(len, batches))


def reuse_distance(batches: Sequence[Array], times: int) -> float:
    """The median number of batches from one use of a sample to the next."""
    numbers = np.repeat(np.arange(len(batches)), [*map(len, batches)])
    uses = numbers[np.argsort(np.concatenate(batches), kind="stable")].reshape(-1, times)
    return float(np.median(np.diff(uses)))
