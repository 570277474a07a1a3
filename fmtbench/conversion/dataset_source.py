"""A dataset on storage as the source of another."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, Columns
from fmtbench.core.schema import ASKED, LOSSLESS
from fmtbench.dataset.base import Dataset
from fmtbench.dataset.converted import ContainerDataset, ForeignDataset
from fmtbench.dataset.stored import StoredDataset
from fmtbench.dataset.subset import Subset
from fmtbench.images.orientation import UPRIGHT
from fmtbench.loading.reuse.cache import Cache, CachedReads
from fmtbench.sources.python.objects import ObjectSource
from fmtbench.storage.stores import store_at

_READ_AT_ONCE = 64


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


def stored_whole(dataset: object) -> StoredDataset | None:
    """The dataset on storage that this is, or is a subset of."""
    while type(dataset) is Subset:
        dataset = dataset.whole
    return dataset if isinstance(dataset, StoredDataset) else None


class ConvertedSource(ObjectSource):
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
