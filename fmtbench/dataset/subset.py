"""`fmtbench.subset` and `fmtbench.split`."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fmtbench.core.columns import Array, Columns, checksum
from fmtbench.core.errors import UnsupportedError, UsageError
from fmtbench.core.samples import is_builtin
from fmtbench.core.strings import Strings
from fmtbench.dataset.base import Dataset, Traits, apportion, checked_indices
from fmtbench.dataset.wrapped import as_dataset
from fmtbench.images.codec import Framing

# A subset reads ahead if it has at least one in this many of the samples.
LEAST_AHEAD = 20


def subset(dataset: Any, indices: Sequence[int] | Array) -> Dataset:
    """These samples, in this order, or those where a mask is true. Nothing is copied."""
    whole, chosen = as_dataset(dataset), np.asarray(indices)
    if chosen.dtype == bool and chosen.shape == (len(whole),):
        chosen = np.flatnonzero(chosen)
    return Subset(whole, checked_indices(chosen, len(whole)))


def split(dataset: Any, sizes: Sequence[float], seed: int = 0) -> list[Dataset]:
    """Random parts that share no sample. `sizes` add up to 1, or to the number of samples."""
    whole, total = as_dataset(dataset), sum(sizes)
    if min(sizes, default=-1) < 0 or not (total == len(whole) or abs(total - 1) < 1e-6):
        raise UsageError(f"The sizes {list(sizes)} must add up to 1, or to {len(whole):,}.")
    order = np.random.default_rng(seed).permutation(len(whole))
    parts = np.split(order, np.cumsum(apportion(sizes, len(whole)))[:-1])
    # In stored order, so that blocks and streams still read forwards.
    return [Subset(whole, np.sort(part)) for part in parts]


class Subset(Dataset):
    def __init__(self, whole: Dataset, indices: Array) -> None:
        self.whole, self.indices = whole, indices
        self.fields, self.classes = whole.fields, whole.classes
        self._ascending = bool((np.diff(indices) >= 0).all())
        if whole.traits.mix is not None:
            raise UsageError("A weighted mix has no subsets. Take them first, and then concat.")
        if whole.traits.streams is not None and not self._ascending:
            raise UnsupportedError(
                "This reader can only stream, so a subset of it must ascend. Sort the indices, or "
                "open the dataset with reader='direct'."
            )

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def keys(self) -> Sequence[str]:
        return Strings.of(self.whole.keys[index] for index in self.indices.tolist())

    @property
    def labels(self) -> Array:
        labels: Array = self.whole.labels[self.indices]
        return labels

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.whole.fingerprint.encode() + self.indices.tobytes()).hexdigest()

    def version(self) -> str:
        return self.fingerprint + self.whole.version()

    @cached_property
    def traits(self) -> Traits:
        traits = replace(self.whole.traits, files=None)
        if traits.streams is not None:
            return replace(traits, streams=np.unique(np.searchsorted(self.indices, traits.streams)))
        return replace(traits, contiguous=traits.contiguous and self._ascending)

    @property
    def cached(self) -> bool:
        return self.whole.cached

    @property
    def forkable(self) -> bool:
        return self.whole.forkable

    @property
    def builtin(self) -> bool:
        return is_builtin(self) and self.whole.builtin

    def snapshot(self) -> object:
        return id(self.whole), self.whole.snapshot(), checksum(self.indices)

    def reading_ahead(self) -> Self:
        ahead = copy.copy(self)
        # A few samples of a large dataset are not worth all its blocks.
        if len(self) * LEAST_AHEAD >= len(self.whole):
            ahead.whole = self.whole.reading_ahead()
        return ahead

    def borrow(self, indices: Array) -> Columns:
        return self.whole.borrow(self.indices[indices])

    def read(self, indices: Array) -> Columns:
        return self.whole.read(self.indices[indices])

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[Framing] | None = None
    ) -> Columns:
        return self.whole.decode(self.indices[indices], columns, framings)

    def close(self) -> None:
        self.whole.close()
