"""A dataset on storage as the source of another."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.core.coco import CategoryIds
from fmtbench.core.columns import Array, Columns
from fmtbench.core.schema import ASKED, LOSSLESS
from fmtbench.core.strings import Strings
from fmtbench.core.tables import as_column
from fmtbench.dataset.base import Dataset
from fmtbench.dataset.converted import ContainerDataset, ForeignDataset
from fmtbench.dataset.opening import Reading
from fmtbench.dataset.stored import StoredDataset
from fmtbench.dataset.subset import Subset
from fmtbench.dataset.wrapped import Facade
from fmtbench.images.orientation import UPRIGHT
from fmtbench.loading.reuse.cache import Cache, CachedReads
from fmtbench.sources.options import PathLike
from fmtbench.sources.python.objects import ObjectSource
from fmtbench.sources.samples.base import Source
from fmtbench.sources.samples.table import Table
from fmtbench.storage.stores import store_at

_READ_AT_ONCE = 64
# The mean bytes of a cell, past which its column holds sentences and not names.
_WORDY = 40


class _Unpacked(Subset):
    """Conversion takes samples in a random order, so a stream is first put in a nameless file."""

    def __init__(self, whole: Dataset) -> None:
        super().__init__(whole, np.arange(len(whole)))
        self._reads: CachedReads | None = None

    def unpack(self, home: Path) -> None:
        if self._reads is not None:
            return
        store_at(home).require_space(
            len(self) * self.traits.stored_bytes, "unpacking the source", ""
        )
        with tempfile.TemporaryDirectory(
            "", ".fmtbench-", home, ignore_cleanup_errors=True
        ) as folder:
            self._reads = CachedReads(self.whole, Cache(folder=folder))
        stored = self.traits.indices_at(self.indices)
        for indices in np.split(stored, range(_READ_AT_ONCE, len(self), _READ_AT_ONCE)):
            self.read(indices)

    def read(self, indices: Array) -> Columns:
        return self._reads.read(indices)[0] if self._reads else self.whole.read(indices)


def paths_in(source: Any) -> list[PathLike]:
    """None, if it is a Python dataset."""
    paths = source if isinstance(source, list | tuple) and source else [source]
    return [*paths] if all(isinstance(path, str | os.PathLike) for path in paths) else []


def source_of(reading: Reading, split: str, room: Path) -> Source:
    own = reading.splits[split]
    return own if isinstance(own, Source) else ConvertedSource(reading.dataset(split), room)


def stored_whole(dataset: object) -> StoredDataset | None:
    """The dataset on storage that this is, or is a subset of."""
    while type(dataset) is Subset:
        dataset = dataset.whole
    return dataset if isinstance(dataset, StoredDataset) else None


def table_of(source: Source) -> Columns:
    """The columns of the list file that it came from."""
    columns = source.columns if isinstance(source, Table | OpenSource) else {}
    # Captions would swell the index, and their own field holds them.
    texts = (name for name, kind in source.kinds.items() if kind in ("text", "texts"))
    captions = {each for name in texts for each in source.headings.get(name, ())}
    wordy = (
        n
        for n, own in columns.items()
        if isinstance(own, Strings) and len(own.text) > _WORDY * len(own)
    )
    left_out = captions.intersection(wordy)
    return {name: as_column(own) for name, own in columns.items() if name not in left_out}


def category_ids_of(source: Source) -> CategoryIds:
    if isinstance(source, OpenSource) and source.ours is not None:
        return source.ours.ids_of_classes()
    return source.boxes.category_ids if isinstance(source, Table) and source.boxes else {}


class OpenSource(ObjectSource):
    """A Python dataset. One of ours brings what it knows of its samples beside their fields."""

    @property
    def ours(self) -> Dataset | None:
        ours = self._dataset.source if isinstance(self._dataset, Facade) else self._dataset
        return ours if isinstance(ours, Dataset) else None

    @property
    def columns(self) -> Columns:
        if (known := self.ours) is None:
            return {}
        # A caption's own field holds it already.
        names = (name for name in known.columns if self.kinds.get(name) != "text")
        return {name: known.columns[name][self._indices] for name in names}


class ConvertedSource(OpenSource):
    """Its encoded pictures are files already, so the encoding `original` keeps their bytes."""

    thread_safe = True
    # Reading it has laid them on their images.
    drawn_on = UPRIGHT

    def __init__(self, dataset: Dataset, room: Path) -> None:
        """`room` is where a copy may go, for a dataset that is slow to read out of order."""
        whole = stored_whole(dataset)
        assert whole is not None
        ranged = not isinstance(whole, ContainerDataset) or whole.manifest.ranged
        self.portable = ranged and dataset.traits.streams is None
        super().__init__(dataset if self.portable else _Unpacked(dataset))
        self.name, self._room = str(whole.path), room
        # Its files may be deeper than the mode that was asked of it.
        self.modes = {
            name: (field.mode, LOSSLESS if field.rule == LOSSLESS else ASKED)
            for name, field in whole.fields.items()
            if field.mode
        }
        if isinstance(whole, ForeignDataset):
            self.plain = frozenset(whole.manifest.settings["asked"])

    def make_ready(self) -> None:
        if not self.portable:
            self._dataset.unpack(self._room)

    def in_files(self, name: str) -> bool:
        field = self._dataset.fields[name]
        # One that is resized on reading is stored at another size than it is seen at.
        return bool(field.encoding != "raw" and field.resize is None)

    def sample(self, index: int) -> dict[str, Any]:
        if not any(map(self.in_files, self.kinds)):
            return self.arrays(index)
        stored = self._dataset.read(np.array([self._indices[index]]))
        sample = self._renumbered({name: column[0] for name, column in stored.items()})
        if resized := [name for name, field in self._dataset.fields.items() if field.resize]:
            arrays = self.arrays(index)
            sample |= {name: arrays[name] for name in resized}
        return sample
