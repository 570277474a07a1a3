"""Any map-style torch Dataset, made to look like one of ours."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image
from torch.utils.data import Subset

from fmtbench.core.columns import Array, Columns, objects, take
from fmtbench.core.errors import UsageError
from fmtbench.core.origins import Origins, origins_of
from fmtbench.core.samples import (
    acts_as,
    classes_of,
    is_map_style,
    is_torchvision_folder,
    keys_of,
    named,
)
from fmtbench.core.strings import Strings
from fmtbench.dataset.base import Dataset, SampleWithBoxes, no_labels
from fmtbench.dataset.framing import as_tensor, framed_columns, pictures_of
from fmtbench.images.codec import Framing
from fmtbench.images.headers import size_in_file

_held: ContextVar[tuple[object, dict[int, int], Columns]] = ContextVar("held")


class _OfSource:
    """Unlike a property, it lets a subclass use the name for something of its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, facade: "Facade | None", owner: type) -> Any:
        return self if facade is None else getattr(facade.source, self._name)


class Facade:
    """A dataset that hands out the samples of one of ours in another form."""

    source: Dataset
    sizes, columns, category_ids, index_of = _OfSource(), _OfSource(), _OfSource(), _OfSource()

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

    def sizes_at(self, indices: Array) -> Array:
        return _sizes_of(self.inner, indices)

    def column_headings(self) -> list[str]:
        """Those of a Hugging Face dataset."""
        return [*getattr(self.inner, "column_names", ())]

    def column(self, name: str) -> Array:
        column = np.array([*self.inner[name]])
        return column.astype(object) if column.dtype.kind == "U" else column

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


def _sizes_of(dataset: Any, indices: Array) -> Array:
    """Its own `sizes`, or those in its files' headers. Failing that, each item must be made."""
    if np.shape(known := getattr(dataset, "sizes", ())) == (len(dataset), 2):
        return np.asarray(known, np.int64)[indices]
    if acts_as(dataset, Subset):
        return _sizes_of(dataset.dataset, np.asarray(dataset.indices)[indices])
    if is_torchvision_folder(dataset) and len(dataset.samples) == len(dataset):
        sizes = [size_in_file(dataset.samples[index][0], False) for index in indices.tolist()]
    else:
        sizes = [_size_of(named(dataset[index])) for index in indices.tolist()]
    return np.array(sizes, np.int64).reshape(-1, 2)


def _size_of(item: dict[str, Any]) -> tuple[int, ...]:
    name, kind = next(iter(pictures_of(item, {}).items()))
    if isinstance(image := item[name], Image.Image):
        return image.height, image.width
    return (
        image.shape[:2]
        if isinstance(image, np.ndarray)
        else as_tensor(name, image, kind).shape[-2:]
    )
