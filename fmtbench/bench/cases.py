"""The cases of a run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from fmtbench.bench.settings import BATCH_SIZE, NO_CACHE, RunSettings
from fmtbench.bench.storages import Storage
from fmtbench.bench.subjects import Data, Subject
from fmtbench.formats import FOLDER
from fmtbench.loading.reuse import DEFAULT_CAPACITY_BYTES


@dataclass(frozen=True)
class Setup:
    """How a case is staffed. None and "auto" leave it to the Loader."""

    workers: int | None = None
    executor: str = "auto"
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    subject: Subject
    storage: Storage
    reader: str
    page_cache: str
    shuffle: str
    reuse: int
    cache: str = NO_CACHE

    @property
    def uses_dataloader(self) -> bool:
        """Loose files under torch's DataLoader are where everyone starts: the baseline."""
        way = (self.subject.format, self.reader, self.reuse, self.cache)
        return way == (FOLDER, "library", 1, NO_CACHE)

    def describe(self) -> dict[str, Any]:
        return {
            "format": self.subject.format,
            "encoding": self.subject.encoding,
            "control": self.subject.control,
            "reader": self.reader,
            "storage": self.storage.name,
            "page_cache": self.page_cache,
            "shuffle": self.shuffle,
            "reuse": self.reuse,
            "cache": self.cache,
        }


def plan_cases(settings: RunSettings, storages: list[Storage], data: Data) -> Iterator[Case]:
    for storage, page_cache, shuffle, subject in product(
        storages, settings.page_caches, settings.shuffles, data.subjects
    ):
        asked = subject.control is None and subject.format in (settings.formats or [subject.format])
        ways = (
            [*product(settings.readers, sorted(settings.reuse), settings.caches)] if asked else []
        )
        # Every comparison needs its baseline, whatever else was asked for.
        if subject.format == FOLDER and ("library", 1, NO_CACHE) not in ways:
            ways.insert(0, ("library", 1, NO_CACHE))
        for reader, reuse, cache in ways:
            yield Case(subject, storage, reader, page_cache, shuffle, reuse, cache)


@dataclass(frozen=True)
class Sizing:
    """The same for every case, so that they compete with equal batches and equal memory."""

    batch_size: int
    ring_samples: int

    @classmethod
    def of(cls, settings: RunSettings, data: Data) -> "Sizing":
        # Room for the schedule of the greatest reuse, however the epoch divides into windows.
        batches = 2 * (max(settings.reuse) + 1)
        fitting = 2 ** max(0, (data.count // (2 * batches)).bit_length() - 1)
        batch = min(settings.batch_size or min(BATCH_SIZE, fitting), data.count)
        # A ring that held most of the data would measure memory.
        ring = min(DEFAULT_CAPACITY_BYTES // max(1, data.decoded_bytes), data.count // 4)
        return cls(batch, min(data.count, max(ring, batches * batch)))
