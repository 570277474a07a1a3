"""What the loader needs of a dataset."""

import copy
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self
from unicodedata import normalize

import numpy as np
import torch

from fmtbench.core import forks
from fmtbench.core.coco import CategoryIds, merged_ids
from fmtbench.core.columns import Array, Columns, inverse, plain, take
from fmtbench.core.errors import UsageError
from fmtbench.core.origins import Origins
from fmtbench.core.resources import Closing
from fmtbench.core.samples import is_builtin
from fmtbench.core.schema import Field, Fields, name_of
from fmtbench.dataset.lookup import ColumnView, KeyIndex, is_key
from fmtbench.dataset.sized import framings_of
from fmtbench.images.codec import Framing
from fmtbench.sources.samples.headings import Headings
from fmtbench.storage.base import Store

Sample = dict[str, Any]
_STREAMED_BYTES = 256 << 20


class CloseListener(Protocol):
    def dataset_closed(self) -> None: ...


# Told whenever a dataset on storage is closed.
close_listeners: "weakref.WeakSet[CloseListener]" = weakref.WeakSet()


@dataclass(frozen=True)
class Mix:
    """How many samples an epoch takes from between each pair of edges."""

    edges: Array
    quotas: Array


@dataclass(frozen=True)
class Traits:
    """What reading a dataset is like. The loader plans by this, and never by a format's name.

    An index is a sample's number. A row is its place among the samples as they lie on storage.
    """

    # The mean size of a sample as it is stored, where that is known.
    stored_bytes: float = 0
    # Whether neighbouring samples are cheaper to read together.
    contiguous: bool = False
    # If it can only stream: the first row of each stream, then the end.
    streams: Array | None = None
    holds_gil: bool = True
    local: bool = True
    mix: Mix | None = None
    block_bytes: int = Store.block_bytes
    # Blocks shrink until the ring holds at least this many, or they would not mix.
    least_blocks: int = 32
    # If blocks should keep within files: the first row of each file, then the end.
    files: Array | None = None
    # The index of the sample in each row, unless the two are the same.
    order: Array | None = None
    # Whether `decode` runs a random transform, and so must run again for each use of a sample.
    draws: bool = False

    @cached_property
    def _rows(self) -> Array | None:
        return None if self.order is None else inverse(self.order)

    def indices_at(self, rows: Array) -> Array:
        return rows if self.order is None else self.order[rows]

    def rows_of(self, indices: Array) -> Array:
        return indices if self._rows is None else self._rows[indices]


def unless_ascending(order: Array) -> Array | None:
    """For `Traits.order`."""
    return None if (np.diff(order) > 0).all() else order


class Dataset(torch.utils.data.Dataset[Sample], Closing, ABC):
    """A map-style torch Dataset whose samples are dicts, with an image as a C x H x W tensor.

    One that `open` returned also has its `format`, `path`, `reader` and `notes`.

    Attributes:
        fields: A `Field` for each name in a sample.
        classes: The name of each class.
    """

    fields: Fields
    classes: list[str]

    @property
    @abstractmethod
    def keys(self) -> Sequence[str]:
        """Each sample's path in the source."""

    @property
    def origins(self) -> Origins:
        return Origins.one(len(self))

    @property
    def headings(self) -> Headings:
        return {}

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """The same for datasets that hold the same samples in the same order."""

    def version(self) -> str:
        """Changes whenever the stored bytes do. It may take a look at every file."""
        return f"{self.fingerprint} {self.classes!a}"

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    @abstractmethod
    def labels(self) -> Array:
        """Every sample's `label`, without reading its image where that can be avoided."""

    @cached_property
    def sizes(self) -> Array:
        """N x 2: the height and the width of each sample's image, found without decoding it."""
        return self.sizes_at(np.arange(len(self)))

    def sizes_at(self, indices: Array) -> Array:
        raise UsageError(f"{self} does not know the sizes of its images.")

    @cached_property
    def columns(self) -> Mapping[str, Array]:
        """By name, a value for each sample: a list's columns, and fields of numbers or text."""
        return ColumnView(self.column_headings(), self.column)

    def column_headings(self) -> list[str]:
        return []

    def column(self, name: str) -> Array:
        raise KeyError(name)

    def ids_of_classes(self) -> CategoryIds:
        return {}

    @cached_property
    def category_ids(self) -> list[int | str | None]:
        """The id that COCO's file gives each of `classes`, as pycocotools wants it in results."""
        ids = self.ids_of_classes()
        return [ids.get(normalize("NFC", name)) for name in self.classes] if ids else []

    @cached_property
    def _key_index(self) -> KeyIndex:
        return KeyIndex(self.keys)

    def samples_with(self, key: Any) -> Array:
        """An image has several if it has a sample for each of its captions or rows."""
        return self._key_index.find(key)

    def index_of(self, keys: Any) -> Any:
        """An array of the positions of these keys, or the position of one key.

        Args:
            keys: Paths, as in `keys`.
        """
        if is_key(keys):
            return int(self.index_of([keys])[0])
        found = [*map(self.samples_with, keys)]
        for several in (each for each in found if len(each) > 1):
            raise UsageError(
                f"{len(several)} samples have the key {self.keys[several[0]]!r}. To take them all, "
                "give the keys to fmtbench.subset."
            )
        return np.array([each[0] for each in found], np.int64)

    def __getstate__(self) -> dict[str, Any]:
        """Without what a worker has no use for."""
        return {n: v for n, v in vars(self).items() if n not in ("columns", "_key_index")}

    @property
    def cached(self) -> bool:
        """Whether a read just now would be a copy from memory."""
        return False

    def in_memory(self) -> bool:
        """Whether all of it is known to be in the page cache, from where any order is as quick."""
        return False

    @property
    def forkable(self) -> bool:
        """Whether a fork made just now could read it."""
        return True

    @property
    def builtin(self) -> bool:
        """Whether reading it runs only fmtbench's code, whose changes show in `snapshot`."""
        return False

    def snapshot(self) -> object:
        """Differs once a copy that was made earlier, as for a worker, would be out of date."""
        return None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Array) -> Columns:
        """These samples as they are stored."""

    def lengths(self, indices: Array) -> Columns:
        """For fields that `read` gives as bytes: how many, where that is known without reading."""
        return {}

    def borrow(self, indices: Array) -> Columns:
        """As `read`, for `decode` with framings. Pictures may be views of mapped files."""
        return self.read(indices)

    def in_place(self, indices: Array) -> Columns:
        """As `read`, where its images are of uint8. Raw ones may be `Scattered`."""
        return self.read(indices)

    @abstractmethod
    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[Framing] | None = None
    ) -> Columns:
        """What `read` gave, as arrays. `framings` cut and resize the pictures of each sample."""

    def require_movable(self) -> None:
        """Refuses if it has coordinates that would stay behind when its images' pixels move."""

    def decode_lazily(self, indices: Array, columns: Columns) -> Columns:
        """As `decode`, for a program. An image may be a view of `columns`, or still `Encoded`."""
        return self.decode(indices, columns)

    def reading_ahead(self) -> Self:
        """The same samples, for one pass that will take most of them in no useful order."""
        return self

    def close(self) -> None:
        """Let go of open files. The dataset stays usable, and opens them again when it must."""

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """Several samples in one read. torch's DataLoader uses this for each batch."""
        chosen = wrapped_indices(indices, len(self))
        if not len(chosen):
            return []
        with forks.openmp_guard():
            decoded = self.decode(chosen, self.read(chosen), framings_of(indices))
            return samples_of(decoded, self.fields)

    def __iter__(self) -> Iterator[Sample]:
        traits = self.traits
        # A stream that is stored in another order is read through once for each step.
        slow = traits.streams is not None and traits.order is not None
        step = max(64, int(_STREAMED_BYTES / max(1, traits.stored_bytes)) * slow)
        for first in range(0, len(self), step):
            indices = np.arange(first, min(first + step, len(self)))
            stored = self.read(indices)
            for rows in (slice(row, row + 64) for row in range(0, len(indices), 64)):
                with forks.openmp_guard():
                    decoded = self.decode(indices[rows], take(stored, rows))
                yield from samples_of(decoded, self.fields)


class Composite(Dataset):
    """Made of the samples of other datasets."""

    members: list[Dataset]

    def version(self) -> str:
        return " ".join(member.version() for member in self.members)

    @property
    def headings(self) -> Headings:
        return {name: own for member in self.members for name, own in member.headings.items()}

    def ids_of_classes(self) -> CategoryIds:
        return merged_ids(member.ids_of_classes() for member in self.members)

    @property
    def cached(self) -> bool:
        return all(member.cached for member in self.members)

    def in_memory(self) -> bool:
        return all(member.in_memory() for member in self.members)

    @property
    def forkable(self) -> bool:
        return all(member.forkable for member in self.members)

    @property
    def builtin(self) -> bool:
        return is_builtin(self) and all(member.builtin for member in self.members)

    def require_movable(self) -> None:
        for member in self.members:
            member.require_movable()

    def snapshot(self) -> object:
        return [(id(member), member.snapshot()) for member in self.members]

    def reading_ahead(self) -> Self:
        ahead = copy.copy(self)
        ahead.members = [member.reading_ahead() for member in self.members]
        return ahead

    def close(self) -> None:
        for member in self.members:
            member.close()


def wrapped_indices(indices: Iterable[int], count: int) -> Array:
    """As a list takes them: negative ones count from the end, and others raise IndexError."""
    chosen = np.array([operator.index(index) for index in indices], np.int64)
    outside = chosen[(chosen < -count) | (chosen >= count)]
    if len(outside):
        raise IndexError(f"There is no sample {outside[0]} among {count}.")
    return chosen % max(1, count)


def checked_indices(indices: Any, count: int) -> Array:
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(
            "Indices must be whole numbers, and a batch sampler must give lists of them."
        )
    outside = array[(array < 0) | (array >= count)]
    if len(outside):
        raise UsageError(f"There is no sample {outside[0]} in a dataset of {count:,}.")
    return array.astype(np.int64)


def apportion(shares: Sequence[float] | Array, total: int) -> Array:
    """Whole numbers in these proportions that add up to `total`."""
    edges: Array = np.rint(np.cumsum([0, *shares]) / sum(shares) * total)
    return np.diff(edges).astype(np.int64)


def no_labels(dataset: object) -> UsageError:
    return UsageError(f"{dataset} has no labels. Use class folders, or a list with a label column.")


class SampleWithBoxes(dict[str, Any]):
    """It knows its fields, so that a transform that is called by hand moves its boxes too."""

    fields: Fields

    def __copy__(self) -> Self:
        """The usual way takes ten times as long, and each sample is copied several times."""
        other = type(self)(self)
        vars(other).update(vars(self))
        return other

    def __or__(self, changes: Any) -> Any:
        changed = copy.copy(self)
        changed.update(changes)
        return changed


def samples_of(columns: Columns, fields: Fields) -> list[Sample]:
    samples = [
        {name: _value(value, fields.get(name)) for name, value in zip(columns, row, strict=True)}
        for row in zip(*columns.values(), strict=True)
    ]
    for place, sample in enumerate(samples if name_of("boxes", fields) else ()):
        samples[place] = knowing = SampleWithBoxes(sample)
        knowing.fields = fields
    return samples


def _value(value: Any, field: Field | None) -> Any:
    if field is None or not isinstance(value, np.ndarray):
        return value
    tensor = torch.from_numpy(plain(value))
    return tensor.permute(2, 0, 1) if field.mode else tensor
