"""A dataset on storage as the source of another."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, Columns
from fmtbench.dataset.base import Dataset
from fmtbench.dataset.stored import ContainerDataset
from fmtbench.dataset.subset import Subset
from fmtbench.loading.cache import Cache, CachedReads
from fmtbench.sources.objects import ObjectSource

_READ_AT_ONCE = 64


class _Unpacked(Subset):
    """Conversion takes samples in a random order, so a stream is first put in a nameless file."""

    def __init__(self, whole: Dataset, beside: Path) -> None:
        super().__init__(whole, np.arange(len(whole)))
        home = next(folder for folder in (beside, *beside.absolute().parents) if folder.is_dir())
        with tempfile.TemporaryDirectory(
            "", ".fmtbench-", home, ignore_cleanup_errors=True
        ) as folder:
            self._reads = CachedReads(whole, Cache(folder=folder))
        for indices in np.split(self.indices, range(_READ_AT_ONCE, len(whole), _READ_AT_ONCE)):
            self.read(indices)

    def read(self, indices: Array) -> Columns:
        return self._reads.read(indices)[0]


class ConvertedSource(ObjectSource):
    """Its encoded pictures are files already, so the encoding `original` keeps their bytes."""

    thread_safe = True

    def __init__(self, dataset: ContainerDataset, room: Path) -> None:
        """`room` is where a copy may go, for a dataset that is slow to read out of order."""
        self.portable = dataset.manifest.ranged and dataset.traits.streams is None
        super().__init__(dataset if self.portable else _Unpacked(dataset, room))
        self.name = str(dataset.path)

    def in_files(self, name: str) -> bool:
        field = self._dataset.fields[name]
        # One that is resized on reading is stored at another size than it is seen at.
        return bool(field.encoding != "raw" and field.resize is None)

    def sample(self, index: int) -> dict[str, Any]:
        if not any(map(self.in_files, self.kinds)):
            return self.arrays(index)
        stored = self._dataset.read(np.array([self._indices[index]]))
        return {name: column[0] for name, column in stored.items()}
