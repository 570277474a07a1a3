"""Which source each sample came from, and its name there.

Merging sources puts each one's folder before its keys. A sample's name is its key without that
prefix, so it is the same however the sample reached a dataset.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unicodedata import normalize

import numpy as np

from fmtbench.core.columns import Array


@dataclass(frozen=True)
class Origin:
    # A digest of the source's path, since a shared dataset should not tell where its owner keeps
    # files. It is "" where there is no path.
    place: str = ""
    prefix: str = ""


@dataclass(frozen=True)
class Origins:
    sources: list[Origin]
    # The source of each sample.
    numbers: Array

    @classmethod
    def one(cls, count: int, path: str | None = None) -> "Origins":
        place = hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()[:16] if path else ""
        return cls([Origin(place)], np.zeros(count, np.uint8))

    @classmethod
    def joined(cls, parts: Sequence["Origins"]) -> "Origins":
        sources, numbers = list[Origin](), []
        for part in parts:
            numbers.append(part.numbers.astype(np.int64) + len(sources))
            sources += part.sources
        return cls(sources, np.concatenate(numbers).astype(np.min_scalar_type(len(sources))))

    def under(self, prefix: str) -> "Origins":
        return Origins([replace(source, prefix=prefix) for source in self.sources], self.numbers)

    def take(self, indices: Array) -> "Origins":
        return Origins(self.sources, self.numbers[indices])

    def names(self, keys: Iterable[str]) -> Iterator[str]:
        if any(prefixes := [source.prefix for source in self.sources]):
            keys = map(str.removeprefix, keys, map(prefixes.__getitem__, self.numbers.data))
        # macOS spells an accented name in other code points than Linux does.
        return map(partial(normalize, "NFC"), keys)


def origins_of(dataset: Any) -> Origins:
    """Another library's dataset is one source."""
    origins = getattr(dataset, "origins", None)
    return origins if isinstance(origins, Origins) else Origins.one(len(dataset))
