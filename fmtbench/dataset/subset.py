"""`fmtbench.subset`."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fmtbench.core.columns import Array, Columns, checksum
from fmtbench.core.errors import UsageError
from fmtbench.core.origins import Origins
from fmtbench.core.strings import Strings
from fmtbench.dataset.base import Composite, Dataset, Traits, checked_indices, unless_ascending
from fmtbench.dataset.lookup import is_key
from fmtbench.dataset.wrapped import Facade, as_dataset
from fmtbench.images.codec import Framing

# A subset reads ahead if it has at least one in this many of the samples.
LEAST_AHEAD = 20


def subset(dataset: Any, indices: Sequence[int] | Sequence[str] | Array) -> Any:
    """Some of a dataset's samples. Nothing is copied.

    Args:
        dataset: Any map-style dataset. An `ImageFolder` gives an `ImageFolder`.
        indices: Their positions or their keys, in the order wanted, or a mask that is true for
            them. A key gives all the samples that have it.
    """
    whole, chosen = samples_behind(dataset), np.asarray(indices)
    if chosen.ndim == 1 and len(chosen) and is_key(next(iter(indices))):
        chosen = np.concatenate([*map(whole.samples_with, indices)])
    if chosen.dtype == bool and chosen.shape == (len(whole),):
        chosen = np.flatnonzero(chosen)
    part = Subset(whole, checked_indices(chosen, len(whole)))
    return dataset.over(part) if isinstance(dataset, Facade) else part


def samples_behind(dataset: Any) -> Dataset:
    return dataset.source if isinstance(dataset, Facade) else as_dataset(dataset)


class Subset(Composite):
    def __init__(self, whole: Dataset, indices: Array) -> None:
        self.members, self.indices = [whole], indices
        self.fields, self.classes = whole.fields, whole.classes
        if whole.traits.mix is not None:
            raise UsageError("A weighted mix has no subsets. Take them first, and then concat.")

    @property
    def whole(self) -> Dataset:
        return self.members[0]

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def keys(self) -> Sequence[str]:
        return Strings.of(self.whole.keys[index] for index in self.indices.tolist())

    @property
    def origins(self) -> Origins:
        return self.whole.origins.take(self.indices)

    @property
    def labels(self) -> Array:
        labels: Array = self.whole.labels[self.indices]
        return labels

    def sizes_at(self, indices: Array) -> Array:
        return self.whole.sizes_at(self.indices[indices])

    def column_headings(self) -> list[str]:
        return self.whole.column_headings()

    def column(self, name: str) -> Array:
        column: Array = self.whole.column(name)[self.indices]
        return column

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.whole.fingerprint.encode() + self.indices.tobytes()).hexdigest()

    def version(self) -> str:
        return self.fingerprint + self.whole.version()

    @cached_property
    def traits(self) -> Traits:
        whole = self.whole.traits
        rows = whole.rows_of(self.indices)
        order = np.argsort(rows, kind="stable")
        traits = replace(whole, files=None, order=unless_ascending(order))
        if whole.streams is None:
            return traits
        return replace(traits, streams=np.unique(np.searchsorted(rows[order], whole.streams)))

    def snapshot(self) -> object:
        return super().snapshot(), checksum(self.indices)

    def reading_ahead(self) -> Self:
        # A few samples of a large dataset are not worth all its blocks.
        return super().reading_ahead() if len(self) * LEAST_AHEAD >= len(self.whole) else self

    def lengths(self, indices: Array) -> Columns:
        return self.whole.lengths(self.indices[indices])

    def borrow(self, indices: Array) -> Columns:
        return self.whole.borrow(self.indices[indices])

    def in_place(self, indices: Array) -> Columns:
        return self.whole.in_place(self.indices[indices])

    def read(self, indices: Array) -> Columns:
        return self.whole.read(self.indices[indices])

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[Framing] | None = None
    ) -> Columns:
        return self.whole.decode(self.indices[indices], columns, framings)

    def decode_lazily(self, indices: Array, columns: Columns) -> Columns:
        return self.whole.decode_lazily(self.indices[indices], columns)
