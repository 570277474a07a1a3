"""Any map-style torch Dataset, made to look like one of ours."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Self

import numpy as np

from fmtbench.core.columns import Array, Columns, objects, take
from fmtbench.core.errors import UsageError
from fmtbench.core.origins import Origins, origins_of
from fmtbench.core.samples import classes_of, is_map_style, keys_of, named
from fmtbench.core.strings import Strings
from fmtbench.dataset.base import Dataset, SampleWithBoxes, no_labels
from fmtbench.dataset.framing import framed_columns
from fmtbench.images.codec import Framing

_held: ContextVar[tuple[object, dict[int, int], Columns]] = ContextVar("held")


class Facade:
    """A dataset that hands out the samples of one of ours in another form."""

    source: Dataset

    @property
    def keys(self) -> Sequence[str]:
        """Each sample's path in the source."""
        return self.source.keys

    @property
    def origins(self) -> Origins:
        return self.source.origins

    def over(self, source: Dataset) -> Self:
        """The same for other samples."""
        other = copy.copy(self)
        other.source = source
        return other

    @contextmanager
    def holding(self, indices: Sequence[int], stored: Columns) -> Iterator[None]:
        """Within this block, and in this thread, these samples are not read again."""
        token = _held.set((self, {index: row for row, index in enumerate(indices)}, stored))
        try:
            yield
        finally:
            _held.reset(token)

    def stored(self, indices: Array) -> Columns:
        """As `source.read`."""
        owner, rows, stored = _held.get((None, {}, {}))
        if owner is self and rows.keys() >= {*indices.tolist()}:
            return take(stored, np.array([rows[index] for index in indices.tolist()]))
        return self.source.read(indices)


def as_dataset(dataset: Any) -> Dataset:
    return dataset if isinstance(dataset, Dataset) else WrappedDataset(dataset)


def items_of(dataset: Any, keys: Any) -> Any:
    together = getattr(dataset, "__getitems__", None)
    return together(keys) if together else [dataset[key] for key in keys]


def columns_of(items: Sequence[Any], dataset: object) -> Columns:
    if isinstance(items[0], SampleWithBoxes):
        raise UsageError(
            f"A {type(dataset).__name__} hides which values are boxes, so transforms would "
            "leave them behind. Use fmtbench.subset, split or concat. If you move the boxes "
            "yourself, return dict(sample)."
        )
    samples = [*map(named, items)]
    return {name: objects([sample[name] for sample in samples]) for name in samples[0]}


class WrappedDataset(Dataset):
    """It declares no fields, so its values pass through the loader as the objects that they are."""

    def __init__(self, inner: Any) -> None:
        if not is_map_style(inner):
            raise UsageError(
                f"A {type(inner).__name__} is not a map-style dataset. Pass the result of "
                "fmtbench.open(path), or anything with __len__ and __getitem__."
            )
        self.inner = inner
        self.fields = {}
        self.classes = classes_of(inner)

    def __len__(self) -> int:
        return len(self.inner)

    @cached_property
    def keys(self) -> Sequence[str]:
        return Strings.of(keys_of(self.inner))

    @property
    def origins(self) -> Origins:
        return origins_of(self.inner)

    @cached_property
    def labels(self) -> Array:
        for name in ("targets", "labels"):
            if (known := getattr(self.inner, name, None)) is not None and len(known) == len(self):
                return np.asarray(known)
        if "label" not in named(self.inner[0]):
            raise no_labels(f"This {type(self.inner).__name__}")
        return np.array([int(named(self.inner[index])["label"]) for index in range(len(self))])

    @property
    def fingerprint(self) -> str:
        return f"{type(self.inner).__qualname__} of {len(self)}"

    @property
    def forkable(self) -> bool:
        return self.inner.source.forkable if isinstance(self.inner, Facade) else True

    def read(self, indices: Array) -> Columns:
        return columns_of(items_of(self.inner, indices.tolist()), self.inner)

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[Framing] | None = None
    ) -> Columns:
        return columns if framings is None else framed_columns(columns, {}, framings)
