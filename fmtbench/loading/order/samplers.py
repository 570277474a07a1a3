"""Samplers that torch lacks. Like torch's, they draw from its generator, which `Loader` seeds."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fmtbench.core.columns import Array, offsets_of
from fmtbench.core.errors import UsageError, require_whole
from fmtbench.core.randomness import rng_from_torch
from fmtbench.dataset.wrapped import as_dataset


def _classes_of(dataset: Any) -> tuple[Array, Array]:
    """Each sample's class, numbered without gaps, and the size of each class."""
    _, classes, sizes = np.unique(
        as_dataset(dataset).labels, return_inverse=True, return_counts=True
    )
    return classes, sizes


class WeightedSampler(torch.utils.data.Sampler[int]):
    """Draws samples with replacement.

    Args:
        weights: One for each sample, which is drawn in proportion to it.
        count: How many draws make an epoch. The default is the number of samples.
    """

    def __init__(self, weights: Sequence[float] | Array, count: int | None = None) -> None:
        self.weights = np.asarray(weights, np.float64)
        total = self.weights.sum()
        if self.weights.ndim != 1 or (self.weights < 0).any() or not 0 < total < np.inf:
            raise UsageError("Give a weight of 0 or more for each sample, and not only zeros.")
        self.count = len(self.weights) if count is None else count
        require_whole("count", self.count, 1)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        chances = self.weights / self.weights.sum()
        yield from rng_from_torch().choice(len(chances), self.count, p=chances).tolist()


class ClassBalancedSampler(WeightedSampler):
    """Draws every class equally often, with replacement.

    Args:
        dataset: Its labels are the classes.
        count: How many draws make an epoch. The default is the number of samples.
    """

    def __init__(self, dataset: Any, count: int | None = None) -> None:
        classes, sizes = _classes_of(dataset)
        super().__init__(1 / sizes[classes], count)


class PKSampler(torch.utils.data.Sampler[list[int]]):
    """A batch sampler that takes a few samples from each of a few classes.

    Args:
        dataset: Its labels are the classes.
        p: How many classes a batch has.
        k: How many samples of each. They repeat only if a class has fewer.
        batches: How many make an epoch. By default it has about as many samples as the dataset.
    """

    def __init__(self, dataset: Any, p: int, k: int, batches: int | None = None) -> None:
        require_whole("p", p, 1)
        require_whole("k", k, 1)
        classes, sizes = _classes_of(dataset)
        if p > len(sizes):
            raise UsageError(f"p is {p}, and the dataset has only {len(sizes)} classes.")
        self.p, self.k = p, k
        self.batches = max(1, len(classes) // (p * k)) if batches is None else batches
        require_whole("batches", self.batches, 1)
        self._members, self._edges = np.argsort(classes, kind="stable"), offsets_of(sizes)

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        rng = rng_from_torch()
        for _ in range(self.batches):
            batch = []
            for chosen in rng.choice(len(self._edges) - 1, self.p, replace=False):
                members = self._members[self._edges[chosen] : self._edges[chosen + 1]]
                drawn = rng.choice(members, min(self.k, len(members)), replace=False)
                batch += np.resize(drawn, self.k).tolist()
            yield batch
