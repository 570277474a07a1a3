"""The work on samples, which runs the same in the caller's thread, in threads and in processes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import UsageError
from fmtbench.core.randomness import seeded_globals
from fmtbench.core.samples import is_builtin
from fmtbench.core.schema import Fields
from fmtbench.dataset.base import Dataset, Sample, samples_of
from fmtbench.dataset.framing import framed_columns
from fmtbench.loading.collate import (
    batch_of_columns,
    batch_of_samples,
    divided,
    in_layout,
    unequal_shapes,
    unshared,
)
from fmtbench.loading.order.seeds import Seeds, Use
from fmtbench.loading.padding import Pad
from fmtbench.loading.positions import rows_kept
from fmtbench.loading.reuse.cache import CachedReads
from fmtbench.loading.reuse.ring import Layout, Rows
from fmtbench.loading.workers.info import describe_worker, note_seed
from fmtbench.loading.workers.thread import in_worker_thread
from fmtbench.transforms.colour import ColorJitter
from fmtbench.transforms.compose import Apply, Transform, Watched
from fmtbench.transforms.geometric import Geometric, Resize, framings
from fmtbench.transforms.normalize import Normalize, ToFloat

Collate = Callable[[list[Sample]], Any]

# Taken for a picture of unknown size, when memory is estimated.
_TYPICAL_SIZE = (224, 224)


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
    # These run on the whole batch, once it has been collated.
    batch_steps: Sequence[ToFloat]
    memory_format: torch.memory_format
    # Whether decoding belongs to `fetch`, and so comes before the ring, or to `finish`.
    decode_early: bool
    # Read in place of `dataset` in a pass that reads ahead.
    ahead: Dataset | None = None

    def for_pass(self, read_ahead: bool) -> "Job":
        return replace(self, ahead=self.dataset.reading_ahead() if read_ahead else None)

    def in_worker(self, number: int, count: int, seed: int) -> "Job":
        """Once in each new process."""
        describe_worker(number, count, seed, getattr(self.dataset, "inner", self.dataset))
        return self

    def identity(self) -> dict[str, Any]:
        """What saved state must match."""
        size = self.resize and str(self.resize.target)
        return {"dataset": self.dataset.fingerprint, "size": size}

    @property
    def _parts(self) -> list[object]:
        parts = (self.resize, *self.steps, self.collate, *self.batch_steps)
        return [part for part in parts if part is not None]

    @property
    def runs_user_code(self) -> bool:
        return not (self.dataset.builtin and all(map(is_builtin, self._parts)))

    def snapshot(self) -> object:
        """Differs once the program has changed anything of fmtbench's own that is in the job."""
        return self.dataset.snapshot(), [repr(vars(p)) for p in self._parts if is_builtin(p)]

    @cached_property
    def _geometry(self) -> list[Geometric]:
        """The leading steps, which work on whole columns and can be fused with decoding."""
        steps = self.steps if self.dataset.fields else ()
        return cast(list[Geometric], [*takewhile(lambda s: isinstance(s, Geometric), steps)])

    @cached_property
    def _later_steps(self) -> list[Transform]:
        steps = self.steps[len(self._geometry) :]
        return [knowing_fields(step, self.dataset.fields) for step in steps]

    @cached_property
    def _by_sample(self) -> bool:
        """Whether columns have to be taken apart into samples."""
        more = len(self.steps) > len(self._geometry) or self.collate is not None
        return more or not self.dataset.fields

    @property
    def _borrows(self) -> bool:
        """What is cut or resized at once need not be copied first."""
        return bool(self._geometry or self.resize)

    @property
    def decodes(self) -> bool:
        return self.resize is not None or not all(f.dense for f in self.dataset.fields.values())

    @property
    def works_on_samples(self) -> bool:
        """Whether Python runs for each sample, so that threads would wait for the GIL."""
        return bool(self.decodes or self.steps or self._by_sample)

    @property
    def fetch_computes(self) -> bool:
        return (self.decodes and self.decode_early) or not self.dataset.fields

    @property
    def finish_computes(self) -> bool:
        more = bool(self.steps or self.collate or self.batch_steps) or self.dataset.traits.draws
        return more or (self.decodes and not self.decode_early)

    def fetched_layouts(self) -> dict[str, Layout]:
        """Of the fields whose values `fetch` is expected to give all in one shape."""
        layouts = {}
        for name, field in self.dataset.fields.items():
            shape = field.shape if field.dense or self.decode_early else None
            if self.decode_early and self.resize and field.picture:
                shape = (self.resize.target.height, self.resize.target.width, *field.channels)
                shape = None if field.mode and not field.channels else shape
            if shape is not None:
                layouts[name] = (shape, field.dtype)
        return layouts

    def sample_bytes(self) -> int:
        """About what a sample takes in a batch."""
        sized = [s for s in (self.resize, *self._geometry) if s is not None and s.sets_size]
        view = sized[-1].view([0.5] * sized[-1].draws, *_TYPICAL_SIZE) if sized else None
        total = 0
        for field in self.dataset.fields.values():
            shape = field.shape or ((*_TYPICAL_SIZE, *field.channels) if field.picture else ())
            if view is not None and field.picture:
                shape = (*(view.canvas or view.size), *field.channels)
            floats = field.kind == "image" and self.batch_steps
            total += math.prod(shape) * (4 if floats else np.dtype(field.dtype).itemsize)
        return total

    def check(self, largest_batch: int) -> None:
        """Refuse now what would fail on some batch."""
        fields, geometry = self.dataset.fields, [*filter(None, [self.resize, *self._geometry])]
        if geometry and fields and not any(field.picture for field in fields.values()):
            raise UsageError(f"{self.dataset} holds arrays and no images, so it cannot be resized.")
        sized = any(step.sets_size for step in geometry)
        for name, field in fields.items():
            stacks = field.shape is not None or field.listed or (field.picture and sized)
            if not (stacks or self._by_sample or largest_batch <= 1):
                raise unequal_shapes(name)

    def load(self, indices: Array, seeds: Seeds, number: int) -> Done:
        """A batch from storage, for when no ring lies between the two."""
        fetched = self.fetch(indices, seeds, number, self._borrows)
        finished = self._batch(indices, fetched.value, seeds, number)
        seconds = fetched.decode_seconds + finished.decode_seconds
        return fetched._replace(value=finished.value, decode_seconds=seconds)

    def gather(self, batches: list[Array], seeds: Seeds) -> Done:
        """Several batches from one read, where there is nothing to do but copy."""
        done = self.load(np.concatenate(batches), seeds, 0)
        sizes = [*map(len, batches)]
        parts = zip(*(divided(tensor, sizes) for tensor in done.value.values()), strict=True)
        return done._replace(value=[dict(zip(done.value, part, strict=True)) for part in parts])

    def fill(self, indices: Array, rows: Rows, seeds: Seeds, position: int) -> Done:
        """From storage into the ring."""
        fetched, start = self.fetch(indices, seeds, position), perf_counter()
        rest = rows.write(fetched.value)
        seconds = fetched.storage_seconds + perf_counter() - start
        return fetched._replace(value=rest, storage_seconds=seconds)

    def finish(self, indices: Array, rows: Rows, seeds: Seeds, number: int) -> Done:
        """A batch from the ring."""
        start, fields = perf_counter(), self.dataset.fields
        cuts = self._geometry and all(f.picture or not f.shape for f in fields.values())
        columns = rows.read(copy=not (cuts and self.dataset.builtin))
        if self._by_sample:
            # The ring's objects will be used again, and a transform might change them in place.
            columns |= {name: unshared(columns[name]) for name in rows.loose}
        batch = self._batch(indices, {n: columns[n] for n in fields or columns}, seeds, number)
        return batch._replace(decode_seconds=perf_counter() - start)

    def fetch(self, indices: Array, seeds: Seeds, position: int, borrow: bool = False) -> Done:
        start, cached = perf_counter(), 0
        dataset = self.dataset if self.ahead is None else self.ahead
        with self._seeded(not dataset.fields, seeds, Use.READ, position):
            if self.cache:
                columns, cached = self.cache.read(indices)
            else:
                columns = (dataset.borrow if borrow and dataset.builtin else dataset.read)(indices)
        read = perf_counter()
        if self.decode_early:
            columns = self._decode(indices, columns, [], seeds, position)
        return Done(columns, read - start, perf_counter() - read, len(indices) - cached, cached)

    def _batch(self, indices: Array, columns: Columns, seeds: Seeds, number: int) -> Done:
        start, fields = perf_counter(), self.dataset.fields
        if not self.decode_early:
            columns = self._decode(indices, columns, self._geometry, seeds, number)
        elif self._geometry:
            chosen = framings(self._geometry, len(indices), seeds.rng(Use.GEOMETRY, number))
            columns = framed_columns(columns, fields, chosen)
        rows: Array | slice | None
        if self._by_sample:
            with self._seeded(bool(self.steps or self.collate), seeds, Use.BATCH, number):
                batch, rows = self._through_samples(columns, seeds.rng(Use.SAMPLES, number))
        else:
            batch, rows = batch_of_columns(columns, fields, self.memory_format), slice(None)
        if isinstance(batch, dict) and "index" not in batch and rows is not None:
            batch["index"] = torch.from_numpy(indices[rows].copy())
        for step in self.batch_steps:
            batch = step(batch, fields=fields)
        return Done(batch, decode_seconds=perf_counter() - start)

    def _decode(
        self, indices: Array, columns: Columns, geometry: list[Geometric], seeds: Seeds, number: int
    ) -> Columns:
        steps = [self.resize, *geometry] if self.resize else geometry
        chosen = framings(steps, len(indices), seeds.rng(Use.GEOMETRY, number)) if steps else None
        with self._seeded(self.dataset.traits.draws, seeds, Use.DECODE, number):
            return self.dataset.decode(indices, columns, chosen)

    def _through_samples(
        self, columns: Columns, rng: np.random.Generator
    ) -> tuple[Any, Array | slice | None]:
        """The batch, and which of the samples its rows are."""
        fields = self.dataset.fields
        samples = samples_of(columns, fields)
        for apply in self._later_steps:
            samples = [apply(sample, rng) for sample in samples]
            if not isinstance(samples[0], dict):
                found = type(samples[0]).__name__
                raise UsageError(f"transform(sample, rng) must return a dict, not {found}.")
        if self.collate is None:
            return batch_of_samples(samples, fields, self.memory_format), slice(None)
        if type(self.collate) is Pad:
            return in_layout(self.collate(samples, fields), fields, self.memory_format), slice(None)
        # Copies, since it may sort the list or take values out of the samples.
        batch = in_layout(self.collate([*map(dict, samples)]), fields, self.memory_format)
        wanted = isinstance(batch, dict) and "index" not in batch
        return batch, rows_kept(samples, batch) if wanted else None

    @contextmanager
    def _seeded(self, needed: bool, seeds: Seeds, use: Use, number: int) -> Iterator[None]:
        """For code that draws from the global generators, which threads share and cannot seed."""
        if not needed or in_worker_thread():
            yield
            return
        with seeded_globals(seeds.rng(use, number)):
            note_seed(torch.initial_seed())
            yield


def knowing_fields(step: Transform, fields: Fields) -> Transform:
    """A step of ours picks images and masks by the kinds of the dataset's fields."""
    by_kind = isinstance(step, Geometric | ColorJitter) or type(step) in (ToFloat, Normalize, Apply)
    return partial(step, fields=fields) if by_kind else Watched(step, fields)  # type: ignore[call-arg]
