"""What the ring or a cache holds of another library's dataset, so that no random draw is frozen.

An image folder is held as it is stored, wherever it lies among torch's wrappers, and its transform
runs for each use. Any other dataset's items are held whole, and must not be random.
"""

import copy
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fmtbench.core.columns import Array, Columns, merge, objects
from fmtbench.core.samples import acts_as, is_torchvision_folder
from fmtbench.dataset.base import Composite, Dataset, Traits
from fmtbench.dataset.wrapped import Facade, WrappedDataset, columns_of, items_of
from fmtbench.images.codec import Framing
from fmtbench.loading.reuse.repeatable import require_repeatable


class Items(WrappedDataset):
    """Each item whole."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.fields, self.classes = inner, {}, []

    def read(self, indices: Array) -> Columns:
        return {"item": objects(items_of(self.inner, indices.tolist()))}

    def items(self, indices: Array, columns: Columns) -> list[Any]:
        return [*columns["item"]]


class Held(Items):
    """Each item as it is before its transform, where that is known."""

    @property
    def traits(self) -> Traits:
        return Traits(draws=True)

    def read(self, indices: Array) -> Columns:
        held = np.empty(len(indices), object)
        for part, places, own in _by_part(self.inner, indices):
            held[places] = objects(_before_transform(part, own))
        return {"item": held}

    def items(self, indices: Array, columns: Columns) -> list[Any]:
        items = np.empty(len(indices), object)
        for part, places, own in _by_part(self.inner, indices):
            items[places] = objects(_transformed(part, own, columns["item"][places]))
        return [*items]

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[Framing] | None = None
    ) -> Columns:
        named = columns_of(self.items(indices, columns), self.inner)
        return super().decode(indices, named, framings)


def holdable(dataset: Dataset, holder: str) -> Dataset:
    """The same samples, for `holder` to keep. It refuses those that would be frozen."""
    parts = [part for each in _wrapped_in(dataset) for part in _parts(each.inner)]
    for part in (part for part in parts if not _separable(part)):
        require_repeatable(part, holder)
    return _held(dataset) if any(map(_separable, parts)) else dataset


def require_fixed(dataset: Dataset, holder: str) -> None:
    """For a holder that keeps finished items."""
    for each in _wrapped_in(dataset):
        for part in _parts(each.inner):
            require_repeatable(part, holder)


def _wrapped_in(dataset: Dataset) -> Iterator[WrappedDataset]:
    if isinstance(dataset, WrappedDataset):
        yield dataset
    for member in dataset.members if isinstance(dataset, Composite) else ():
        yield from _wrapped_in(member)


def _held(dataset: Dataset) -> Dataset:
    if isinstance(dataset, WrappedDataset):
        held = Held(dataset.inner)
        held.classes = dataset.classes
        return held
    if isinstance(dataset, Composite):
        dataset = copy.copy(dataset)
        dataset.members = [*map(_held, dataset.members)]
        vars(dataset).pop("traits", None)
    return dataset


def _parts(dataset: Any) -> Iterator[Any]:
    """The datasets within torch's wrappers."""
    if acts_as(dataset, Subset):
        yield from _parts(dataset.dataset)
    elif acts_as(dataset, ConcatDataset):
        for member in dataset.datasets:
            yield from _parts(member)
    else:
        yield dataset


def _located(dataset: Any, index: int) -> tuple[Any, int]:
    if acts_as(dataset, Subset):
        return _located(dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset))
    if acts_as(dataset, ConcatDataset):
        number = bisect_right(dataset.cumulative_sizes, index)
        first = dataset.cumulative_sizes[number - 1] if number else 0
        return _located(dataset.datasets[number], index - first)
    return dataset, index


def _by_part(dataset: Any, indices: Array) -> Iterator[tuple[Any, list[int], list[int]]]:
    """Each part that these samples are in, their places among `indices`, and its own indices."""
    located = [_located(dataset, index) for index in indices.tolist()]
    places = defaultdict[int, list[int]](list)
    for place, (part, _) in enumerate(located):
        places[id(part)].append(place)
    for own in places.values():
        yield located[own[0]][0], own, [located[place][1] for place in own]


def _separable(part: Any) -> bool:
    """Whether its reading can be told from its transform."""
    if isinstance(part, Facade):
        return len(part) == len(part.source)  # type: ignore[arg-type]
    return is_torchvision_folder(part) and type(part).__getitem__.__module__.startswith(
        "torchvision."
    )


def _before_transform(part: Any, indices: list[int]) -> Sequence[Any]:
    if not _separable(part):
        return list(items_of(part, indices))
    if not isinstance(part, Facade):
        return [part.loader(part.samples[index][0]) for index in indices]
    stored = part.source.read(np.array(indices))
    rows = range(len(indices))
    return [{name: column[[row]] for name, column in stored.items()} for row in rows]


def _transformed(part: Any, indices: list[int], held: Array) -> Sequence[Any]:
    if not _separable(part):
        return [*held]
    if isinstance(part, Facade):
        stored = merge(len(held), ((np.array([row]), each) for row, each in enumerate(held)))
        with part.holding(indices, stored):
            return list(items_of(part, indices))
    loaded = copy.copy(part)
    loaded.samples = [(image, part.samples[i][1]) for image, i in zip(held, indices, strict=True)]
    loaded.loader = lambda image: image
    return [loaded[row] for row in range(len(held))]
