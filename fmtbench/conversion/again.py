"""A converted dataset as the source of another."""

from typing import Any

import numpy as np

from fmtbench.dataset.stored import ConvertedDataset
from fmtbench.sources.objects import ObjectSource


class ConvertedSource(ObjectSource):
    """Its encoded pictures are files already, so the encoding `original` keeps their bytes."""

    thread_safe = True

    def __init__(self, dataset: ConvertedDataset) -> None:
        super().__init__(dataset)
        self.name, self._converted = str(dataset.path), dataset

    def in_files(self, name: str) -> bool:
        field = self._converted.fields[name]
        # One that is resized on reading is stored at another size than it is seen at.
        return field.encoding != "raw" and field.resize is None

    def sample(self, index: int) -> dict[str, Any]:
        if not any(map(self.in_files, self.kinds)):
            return self.arrays(index)
        stored = self._converted.read(np.array([self._indices[index]]))
        return {name: column[0] for name, column in stored.items()}
