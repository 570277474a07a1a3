"""Any map-style torch Dataset, made to look like one of ours."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.errors import UsageError
from fmtbench.core.samples import classes_of, is_map_style, named
from fmtbench.core.strings import Strings
from fmtbench.dataset.base import Dataset, SampleWithBoxes, no_labels
from fmtbench.dataset.framing import framed_columns
from fmtbench.images.codec import Framing


class Facade:
    """A dataset that hands out the samples of one of ours in another form."""

    source: Dataset

    def over(self, source: Dataset) -> Self:
        """The same for other samples."""
        other = copy.copy(self)
        other.source = source
        return other


def as_dataset(dataset: Any) -> Dataset:
    return dataset if isinstance(dataset, Dataset) else WrappedDataset(dataset)


def items_of(dataset: Any, keys: Any) -> Any:
    together = getattr(dataset, "__getitems__", None)
    return together(keys) if together else [dataset[key] for key in keys]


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
        return Strings.of(map(str, range(len(self))))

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
        items = items_of(self.inner, indices.tolist())
        if isinstance(items[0], SampleWithBoxes):
            raise UsageError(
                f"A {type(self.inner).__name__} hides which values are boxes, so transforms would "
                "leave them behind. Use fmtbench.subset, split or concat. If you move the boxes "
                "yourself, return dict(sample)."
            )
        samples = [*map(named, items)]
        return {name: objects([sample[name] for sample in samples]) for name in samples[0]}

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[Framing] | None = None
    ) -> Columns:
        return columns if framings is None else framed_columns(columns, {}, framings)
