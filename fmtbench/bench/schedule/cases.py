"""The cases of a run."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from fmtbench.bench.data.copies import Data, Subject
from fmtbench.bench.settings import BATCH_SIZE, NO_CACHE, RunSettings
from fmtbench.bench.storage.spec import Storage
from fmtbench.core.errors import UsageError
from fmtbench.formats import FOLDER
from fmtbench.loading.reuse.settings import DEFAULT_CAPACITY_BYTES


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
    # Whether the run tries it of its own accord, for the sake of the advice.
    extra: bool = False
    clients: int = 1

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
            "clients": self.clients,
        }


def plan_cases(
    settings: RunSettings, storages: list[Storage], subjects: list[Subject]
) -> Iterator[Case]:
    for clients in sorted(settings.clients):
        yield from (replace(case, clients=clients) for case in _cases(settings, storages, subjects))


def _cases(
    settings: RunSettings, storages: list[Storage], subjects: list[Subject]
) -> Iterator[Case]:
    shuffles, amounts = settings.shuffles or ("block",), sorted(settings.reuse)
    for storage, page_cache in product(storages, settings.page_caches):
        for shuffle, subject in product(shuffles, subjects):
            named = subject.format in (settings.formats or [subject.format])
            asked = named and not (subject.control or subject.extra)
            ways = [*product(settings.readers, amounts, settings.caches)] if asked else []
            # Every comparison needs its baseline, whatever else was asked for.
            if subject.format == FOLDER and ("library", 1, NO_CACHE) not in ways:
                ways.insert(0, ("library", 1, NO_CACHE))
            for reader, reuse, cache in ways:
                yield Case(subject, storage, reader, page_cache, shuffle, reuse, cache)
        if "direct" not in settings.readers:
            continue
        # Direct readers nearly tie, so one format stands for all in the other encoding and shuffle.
        stored = [subject for subject in subjects if subject.format != FOLDER]
        for subject in (each for each in stored if each.format == stored[0].format):
            others = [*product(shuffles, amounts)] if subject.extra else []
            for shuffle, reuse in others + [("global", 1)] * (not settings.shuffles):
                yield Case(subject, storage, "direct", page_cache, shuffle, reuse, extra=True)


@dataclass(frozen=True)
class Sizing:
    """The same for every case, so that they compete with equal batches and equal memory."""

    batch_size: int
    ring_samples: int

    @classmethod
    def of(cls, settings: RunSettings, data: Data) -> "Sizing":
        count = data.count // max(settings.clients)
        if not count:
            raise UsageError(f"{data.count:,} samples are too few for that many clients.")
        # Room for the schedule of the greatest reuse, however the epoch divides into windows.
        batches = 2 * (max(settings.reuse) + 1)
        fitting = 2 ** max(0, (count // (2 * batches)).bit_length() - 1)
        batch = min(settings.batch_size or min(BATCH_SIZE, fitting), count)
        # A ring that held most of the data would measure memory.
        ring = min(DEFAULT_CAPACITY_BYTES // max(1, data.decoded_bytes), count // 4)
        return cls(batch, min(count, max(ring, batches * batch)))
