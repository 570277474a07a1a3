"""How one source is divided into shards, how much room they take, and which are finished."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from fmtbench import formats
from fmtbench.conversion.prepare import BadSampleError, prepare
from fmtbench.conversion.settings import Settings
from fmtbench.conversion.staging import Staging, remove
from fmtbench.core.columns import Array, spread
from fmtbench.core.errors import UsageError
from fmtbench.core.manifest import write_atomically
from fmtbench.core.schema import Fields
from fmtbench.core.urls import Place
from fmtbench.formats.base import STREAMS
from fmtbench.sources.samples.base import Source
from fmtbench.sources.samples.fields import fields_of, require_pictures
from fmtbench.sources.splits import is_held_out

SHARD_BYTES = 256 << 20
# Bounds a worker's bookkeeping, and the work that an interruption loses.
SHARD_SAMPLES = 32_768
# Readers that stream need several shards to shuffle and to use their workers.
SMALLEST_SHARD = 256
_WEIGHED = 24
ATTEMPT = "attempt-"


@dataclass
class ShardStats:
    """What became of a shard's samples."""

    payload: int = 0
    # For each field, up to two of the shapes seen: enough to tell whether they vary.
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    recoloured: Counter[str] = field(default_factory=Counter)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    # All the work, and the part of it that only each format needed.
    seconds: float = 0.0
    own_seconds: dict[str, float] = field(default_factory=dict)
    # For each format.
    parts: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    files: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    # The formats whose values have no ranges.
    unranged: list[str] = field(default_factory=list)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.own_seconds[name] = self.own_seconds.get(name, 0.0) + perf_counter() - start


@dataclass(frozen=True)
class Receipt:
    """Written last and in one step, so a shard that has one is finished."""

    path: Path

    def stats(self) -> ShardStats:
        return ShardStats(**json.loads(self.array("tally").tobytes()))

    def array(self, name: str) -> Array:
        with np.load(self.path) as archive:
            array: Array = archive[name]
        return array


@dataclass(frozen=True)
class Plan:
    source: Source
    settings: Settings
    split: str
    # Where the shards are built, and where the formats' folders end up.
    staged: Path
    out: Place
    uploads: bool
    found: Fields
    # The number in the name of the first shard.
    first: int = 0

    @classmethod
    def of(cls, source: Source, settings: Settings, split: str, staging: Staging) -> "Plan":
        if settings.shards is not None and settings.shards > len(source):
            raise UsageError(
                f"{source.name} has {len(source):,} samples: too few for that many shards."
            )
        found = fields_of(source, settings.mode, settings.resize)
        if settings.encoding in ("jpeg", "png"):
            require_pictures(source, found, f"stored as {settings.encoding}")
        staged = staging.folder / f"split-{split}"
        return cls(source, settings, split, staged, staging.out / split, staging.uploads, found)

    @property
    def targets(self) -> list[Place]:
        return [self.out / name for name in self.settings.formats]

    def with_varying(self, name: str) -> "Plan":
        return replace(self, found=self.found | {name: replace(self.found[name], shape=None)})

    @cached_property
    def stored(self) -> Fields:
        stored = {name: self.settings.stored(field) for name, field in self.found.items()}
        for name in self.settings.formats:
            formats.load(name).writer.check(stored)
        return stored

    @cached_property
    def value_bytes(self) -> list[float]:
        """The size of each field's value as stored, from a few samples where it varies."""
        sizes = {name: [field.nbytes] for name, field in self.stored.items() if field.dense}
        loose = {n: replace(f, shape=None) for n, f in self.stored.items()}
        if len(sizes) < len(loose):
            for index in spread(len(self.source), _WEIGHED):
                with suppress(BadSampleError):
                    quality = self.settings.quality
                    values = prepare(self.source, int(index), self.found, loose, quality).values
                    for name in (n for n, each in self.stored.items() if not each.dense):
                        sizes.setdefault(name, []).append(len(values[name]))
        return [float(np.mean(each)) for each in sizes.values()]

    @cached_property
    def shards(self) -> list[Array]:
        """The source's indices in each shard."""
        count, settings = len(self.source), self.settings
        number = settings.shards or max(
            math.ceil(count * sum(self.value_bytes) / SHARD_BYTES),
            math.ceil(count / SHARD_SAMPLES),
            min(STREAMS, count // SMALLEST_SHARD),
        )
        # Blocks of a source sorted by class would otherwise make batches of one class.
        rng = np.random.default_rng(settings.seed)
        # Validation and test sets are read from start to end, so they are stored that way.
        held_out = is_held_out(self.split or Path(self.source.name).name)
        order = np.arange(count) if settings.keep_order or held_out else rng.permutation(count)
        return np.array_split(order, min(number, count))

    def receipt(self, number: int) -> Receipt:
        return Receipt(self.staged / f"{self.stem(number)}.npz")

    def unfinished(self) -> list[int]:
        return [n for n in range(len(self.shards)) if not self.receipt(n).path.exists()]

    def remove_unfinished(self) -> None:
        """Clear away what shards that were cut short had written."""
        for attempt in self.staged.glob(f"{ATTEMPT}*"):
            remove(attempt)
        stems = {self.stem(number) for number in self.unfinished()}
        for name in self.settings.formats if stems else ():
            for path in (self.staged / name).iterdir():
                if "-".join(path.name.partition(".")[0].split("-")[:2]) in stems:
                    remove(path)

    def bytes_to_write(self) -> float:
        footprints = [formats.load(name).writer.footprint for name in self.settings.formats]
        sample = sum(footprint(size) for footprint in footprints for size in self.value_bytes)
        return sample * sum(len(self.shards[number]) for number in self.unfinished())

    def accept(self, number: int, receipt: bytes, folder: str | None) -> None:
        """Only here does a shard come to count, however many workers have had a try at it."""
        if folder is not None:
            attempt = self.staged / folder
            for name in self.settings.formats:
                for path in (attempt / name).iterdir():
                    path.rename(self.staged / name / path.name)
            remove(attempt)
        write_atomically(self.receipt(number).path, receipt)

    def stem(self, number: int) -> str:
        return f"shard-{self.first + number:05d}"
