"""`fmtbench.subset` and `fmtbench.split`."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self
from unicodedata import normalize

import numpy as np

from fmtbench.core.columns import Array, Columns, checksum
from fmtbench.core.errors import UnsupportedError, UsageError, require_choice
from fmtbench.core.strings import Strings
from fmtbench.dataset.base import Composite, Dataset, Traits, apportion, checked_indices
from fmtbench.dataset.wrapped import Facade, WrappedDataset, as_dataset
from fmtbench.images.codec import Framing

# A subset reads ahead if it has at least one in this many of the samples.
LEAST_AHEAD = 20


def subset(dataset: Any, indices: Sequence[int] | Array) -> Any:
    """Some of a dataset's samples. Nothing is copied.

    Args:
        dataset: Any map-style dataset. An `ImageFolder` gives an `ImageFolder`.
        indices: Their positions, in the order wanted, or a mask that is true for them.
    """
    whole, chosen = _samples_of(dataset), np.asarray(indices)
    if chosen.dtype == bool and chosen.shape == (len(whole),):
        chosen = np.flatnonzero(chosen)
    part = Subset(whole, checked_indices(chosen, len(whole)))
    return dataset.over(part) if isinstance(dataset, Facade) else part


def split(
    dataset: Any,
    sizes: Sequence[float],
    seed: int = 0,
    *,
    stratify: bool = False,
    by: str = "position",
) -> list[Any]:
    """Random parts that share no sample.

    Args:
        dataset: Any map-style dataset. An `ImageFolder` gives `ImageFolder`s.
        sizes: Of the parts. They add up to 1, or to the number of samples.
        seed: Decides which samples go where.
        stratify: Whether each class is divided in the same proportions.
        by: "key" chooses samples by their paths in the source, so that a folder and its
            conversions split alike. "position" goes by the stored order, which converting changes.
    """
    require_choice("value of by", by, ("position", "key"))
    whole, total = _samples_of(dataset), sum(sizes)
    if min(sizes, default=-1) < 0 or not (total == len(whole) or abs(total - 1) < 1e-6):
        raise UsageError(f"The sizes {list(sizes)} must add up to 1, or to {len(whole):,}.")
    rng, counts = np.random.default_rng(seed), apportion(sizes, len(whole))
    order = _by_key(whole, rng) if by == "key" else rng.permutation(len(whole))
    if stratify:
        order = _stratified(order, whole.labels, counts)
    # In stored order, so that blocks and streams still read forwards.
    return [subset(dataset, np.sort(part)) for part in np.split(order, np.cumsum(counts)[:-1])]


def _samples_of(dataset: Any) -> Dataset:
    return dataset.source if isinstance(dataset, Facade) else as_dataset(dataset)


def _by_key(dataset: Dataset, rng: np.random.Generator) -> Array:
    """By a hash of each key, so that adding samples moves few of the others to another part."""
    if isinstance(dataset, WrappedDataset):
        raise UsageError(
            f"A {type(dataset.inner).__name__} has no keys to split by. Use fmtbench.open or "
            "fmtbench.ImageFolder, or by='position'."
        )
    salt = rng.bytes(16)
    # macOS spells an accented name in other code points than Linux does.
    names = (normalize("NFC", key).encode(errors="surrogateescape") for key in dataset.keys)
    hashes = b"".join(hashlib.blake2b(name, digest_size=8, salt=salt).digest() for name in names)
    return np.argsort(np.frombuffer(hashes, "<u8"), kind="stable")


def _stratified(order: Array, labels: Array, counts: Array) -> Array:
    """Lines the classes up, and deals them out with each part's turns evenly spaced."""
    if labels.ndim != 1:
        raise UsageError("stratify needs one label for each sample, and these have several.")
    # Classes stand in the order of their first samples, which does not depend on their numbers.
    _, firsts, classes = np.unique(labels[order], return_index=True, return_inverse=True)
    lined_up = order[np.argsort(firsts[classes], kind="stable")]
    turns = np.concatenate([(np.arange(count) + 0.5) / max(1, count) for count in counts])
    dealt = np.empty_like(order)
    dealt[np.argsort(turns, kind="stable")] = lined_up
    return dealt


class Subset(Composite):
    def __init__(self, whole: Dataset, indices: Array) -> None:
        self.members, self.indices = [whole], indices
        self.fields, self.classes = whole.fields, whole.classes
        self._ascending = bool((np.diff(indices) >= 0).all())
        if whole.traits.mix is not None:
            raise UsageError("A weighted mix has no subsets. Take them first, and then concat.")
        if whole.traits.streams is not None and not self._ascending:
            raise UnsupportedError(
                "This reader can only stream, so a subset of it must ascend. Sort the indices, or "
                "open the dataset with reader='direct'."
            )

    @property
    def whole(self) -> Dataset:
        return self.members[0]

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

    def snapshot(self) -> object:
        return super().snapshot(), checksum(self.indices)

    def reading_ahead(self) -> Self:
        # A few samples of a large dataset are not worth all its blocks.
        return super().reading_ahead() if len(self) * LEAST_AHEAD >= len(self.whole) else self

    def borrow(self, indices: Array) -> Columns:
        return self.whole.borrow(self.indices[indices])

    def read(self, indices: Array) -> Columns:
        return self.whole.read(self.indices[indices])

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[Framing] | None = None
    ) -> Columns:
        return self.whole.decode(self.indices[indices], columns, framings)
