"""The work on samples, which runs the same in the caller's thread, in threads and in processes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import UsageError
from fmtbench.dataset.base import Dataset, Sample, samples_of
from fmtbench.dataset.framing import framed_columns
from fmtbench.loading.cache import CachedReads
from fmtbench.loading.collate import batch_of_columns, batch_of_samples, in_layout, unequal_shapes
from fmtbench.loading.randomness import Dice, Use, seeded_globals
from fmtbench.loading.transforms import Geometric, Resize, Transform, framings
from fmtbench.loading.workers import in_worker_thread

Collate = Callable[[list[Sample]], Any]


class Done(NamedTuple):
    value: Any
    storage_seconds: float = 0.0
    decode_seconds: float = 0.0
    # Samples that came from storage, and from a cache across epochs.
    fresh: int = 0
    cached: int = 0


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    cache: CachedReads | None
    resize: Resize | None
    steps: Sequence[Transform]
    collate: Collate | None
    memory_format: torch.memory_format
    # Whether decoding belongs to `fetch`, and so comes before the ring, or to `finish`.
    decode_early: bool

    @cached_property
    def _geometry(self) -> list[Geometric]:
        """The leading steps, which work on whole columns and can be fused with decoding."""
        return cast(list[Geometric], [*takewhile(lambda s: isinstance(s, Geometric), self.steps)])

    @cached_property
    def runs_user_code(self) -> bool:
        theirs = len(self.steps) > len(self._geometry) or self.collate is not None
        return theirs or not self.dataset.fields

    @property
    def decodes(self) -> bool:
        return self.resize is not None or not all(f.dense for f in self.dataset.fields.values())

    @property
    def fetch_computes(self) -> bool:
        return (self.decodes and self.decode_early) or not self.dataset.fields

    @property
    def finish_computes(self) -> bool:
        return bool(self.steps or self.collate) or (self.decodes and not self.decode_early)

    @property
    def varying(self) -> list[str]:
        """The fields whose shape differs between samples, even once they have been given `size`."""
        fields = self.dataset.fields.values()
        return [f.name for f in fields if f.shape is None and not (f.picture and self.resize)]

    def check(self, largest_batch: int) -> None:
        """Refuse now what would fail on some batch."""
        fields, geometry = self.dataset.fields, [*filter(None, [self.resize, *self._geometry])]
        if geometry and fields and not any(field.picture for field in fields.values()):
            raise UsageError(f"{self.dataset} holds arrays and no images, so it cannot be resized.")
        sized = any(step.sets_size for step in geometry)
        for name in self.varying:
            if not ((fields[name].picture and sized) or self.runs_user_code or largest_batch <= 1):
                raise unequal_shapes(name)

    def fetch(self, indices: Array, dice: Dice, position: int) -> Done:
        start = perf_counter()
        with self._seeded(not self.dataset.fields, dice, Use.READ, position):
            columns, cached = (
                self.cache.read(indices) if self.cache else (self.dataset.read(indices), 0)
            )
        read = perf_counter()
        if self.decode_early:
            columns = self._decode(indices, columns, [], dice, position)
        return Done(columns, read - start, perf_counter() - read, len(indices) - cached, cached)

    def finish(self, indices: Array, columns: Columns, dice: Dice, number: int) -> Done:
        start, fields = perf_counter(), self.dataset.fields
        if not self.decode_early:
            columns = self._decode(indices, columns, self._geometry, dice, number)
        elif self._geometry:
            chosen = framings(self._geometry, len(indices), dice.rng(Use.GEOMETRY, number))
            columns = framed_columns(columns, fields, chosen)
        if self.runs_user_code:
            with self._seeded(self.finish_computes, dice, Use.BATCH, number):
                batch = self._through_samples(columns, dice.rng(Use.SAMPLES, number))
        else:
            batch = batch_of_columns(columns, fields, self.memory_format)
        if isinstance(batch, dict):
            batch["index"] = torch.from_numpy(indices.copy())
        return Done(batch, decode_seconds=perf_counter() - start)

    def load(self, indices: Array, dice: Dice, number: int) -> Done:
        """Both halves in one call, for when no ring lies between them."""
        fetched = self.fetch(indices, dice, number)
        finished = self.finish(indices, fetched.value, dice, number)
        seconds = fetched.decode_seconds + finished.decode_seconds
        return fetched._replace(value=finished.value, decode_seconds=seconds)

    def _decode(
        self, indices: Array, columns: Columns, geometry: list[Geometric], dice: Dice, number: int
    ) -> Columns:
        steps = [self.resize, *geometry] if self.resize else geometry
        chosen = framings(steps, len(indices), dice.rng(Use.GEOMETRY, number)) if steps else None
        return self.dataset.decode(indices, columns, chosen)

    def _through_samples(self, columns: Columns, rng: np.random.Generator) -> Any:
        fields = self.dataset.fields
        samples = samples_of(columns, fields)
        for step in self.steps[len(self._geometry) :]:
            apply = partial(step, fields=fields) if isinstance(step, Geometric) else step
            samples = [apply(sample, rng) for sample in samples]
            if not isinstance(samples[0], dict):
                found = type(samples[0]).__name__
                raise UsageError(f"transform(sample, rng) must return a dict, not {found}.")
        if self.collate is not None:
            return in_layout(self.collate(samples), fields, self.memory_format)
        return batch_of_samples(samples, fields, self.memory_format)

    @staticmethod
    def _seeded(needed: bool, dice: Dice, use: Use, number: int) -> AbstractContextManager[None]:
        """For code that draws from the global generators, which threads share and cannot seed."""
        if needed and not in_worker_thread():
            return seeded_globals(dice.rng(use, number))
        return nullcontext()
