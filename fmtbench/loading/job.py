"""The work on samples, which runs the same in the caller's thread, in threads and in processes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from fmtbench.core import processes
from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Resize
from fmtbench.dataset.base import Dataset, Sample, samples_of
from fmtbench.images.geometry import fitted
from fmtbench.loading.collate import batch_of_columns, batch_of_samples
from fmtbench.loading.randomness import Dice, Use, seed_globals

Transform = Callable[[Sample, np.random.Generator], Sample]
Collate = Callable[[list[Sample]], Any]


class Done(NamedTuple):
    value: Any
    storage_seconds: float
    decode_seconds: float


@dataclass(frozen=True)
class Job:
    dataset: Dataset
    resize: Resize | None
    transform: Transform | None
    collate: Collate | None
    memory_format: torch.memory_format
    # Whether decoding belongs to `fetch`, and so comes before the ring, or to `finish`.
    decode_early: bool

    @property
    def decodes(self) -> bool:
        return self.resize is not None or not all(f.dense for f in self.dataset.fields.values())

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None or self.collate is not None or not self.dataset.fields

    def fetch(self, indices: Array, dice: Dice, position: int) -> Done:
        self._seed_globals(dice, Use.READ, position)
        start = perf_counter()
        columns = self.dataset.read(indices)
        read = perf_counter()
        if self.decode_early:
            columns = self.decode(indices, columns)
        return Done(columns, read - start, perf_counter() - read)

    def finish(self, indices: Array, columns: Columns, dice: Dice, number: int) -> Done:
        self._seed_globals(dice, Use.BATCH, number)
        start = perf_counter()
        if not self.decode_early:
            columns = self.decode(indices, columns)
        if self.runs_user_code:
            batch = self._through_samples(columns, dice.rng(Use.SAMPLES, number))
        else:
            batch = batch_of_columns(columns, self.dataset.fields, self.memory_format)
        if isinstance(batch, dict):
            batch.setdefault("index", torch.from_numpy(indices.copy()))
        return Done(batch, 0.0, perf_counter() - start)

    def load(self, indices: Array, dice: Dice, number: int) -> Done:
        """Both halves in one call, for when no ring lies between them."""
        fetched = self.fetch(indices, dice, number)
        batch, _, seconds = self.finish(indices, fetched.value, dice, number)
        return Done(batch, fetched.storage_seconds, fetched.decode_seconds + seconds)

    def decode(self, indices: Array, columns: Columns) -> Columns:
        framings = [partial(fitted, self.resize)] * len(indices) if self.resize else None
        return self.dataset.decode(indices, columns, framings)

    def _through_samples(self, columns: Columns, rng: np.random.Generator) -> Any:
        samples = samples_of(columns, self.dataset.fields)
        if self.transform is not None:
            samples = [self.transform(sample, rng) for sample in samples]
            if not isinstance(samples[0], dict):
                found = type(samples[0]).__name__
                raise UsageError(f"transform(sample, rng) must return a dict, not {found}.")
        if self.collate is not None:
            return self.collate(samples)
        return batch_of_samples(samples, self.dataset.fields, self.memory_format)

    def _seed_globals(self, dice: Dice, use: Use, number: int) -> None:
        # Forked workers would otherwise all draw the same numbers.
        if processes.is_worker and self.runs_user_code:
            seed_globals(dice.rng(use, number))
