"""The Loader's batches: dicts of tensors, through its program and its collate function."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from string import digits
from typing import Any, Self

import numpy as np
import torch

from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import UsageError
from fmtbench.core.ragged import Scattered
from fmtbench.core.randomness import seeded_globals
from fmtbench.core.samples import is_builtin
from fmtbench.core.schema import Resize
from fmtbench.dataset.base import Dataset, Sample, samples_of
from fmtbench.images.encoded import one_by_one
from fmtbench.images.geometry import TooLargeError
from fmtbench.loading.collate import batch_of_columns, batch_of_samples, in_layout, unequal_shapes
from fmtbench.loading.job import Maker, Request
from fmtbench.loading.order.seeds import Seeds, Use
from fmtbench.loading.padding import Pad
from fmtbench.loading.workers.info import describe_worker, note_seed
from fmtbench.loading.workers.thread import in_worker_thread
from fmtbench.transforms import actions
from fmtbench.transforms.apply import Apply
from fmtbench.transforms.base import ImageStep, Step, Transform, compiled, every_step, is_own
from fmtbench.transforms.batching import Batching
from fmtbench.transforms.dice import OwnDice
from fmtbench.transforms.normalize import ToFloat
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.picture import TENSOR, Picture
from fmtbench.transforms.sample import SampleState

Collate = Callable[[list[Sample]], Any]

# Taken for a picture of unknown size, when memory is estimated.
_TYPICAL_SIZE = (224, 224)


@dataclass
class SampleMaker(Maker):
    dataset: Dataset
    resize: Resize | None
    steps: Sequence[Transform]
    collate: Collate | None
    memory_format: torch.memory_format
    # These run on the whole batch, where there are no other steps.
    scaling: Sequence[ToFloat] = ()
    # Whether images go through the program even if it has no steps, so that a GPU decodes them.
    staged: bool = False
    resident: Array | None = None

    def __post_init__(self) -> None:
        self._own_steps = all(is_own(s) and type(s) is not Apply for s in every_step(self.steps))
        self.builtin = self._own_steps and (self.collate is None or is_builtin(self.collate))
        self.by_sample = bool(self.steps or self.collate or self.staged or not self.dataset.fields)
        self.computes = bool(self.steps or self.collate or self.scaling)
        self.borrows = bool(self.steps or self.resize)
        fields = self.dataset.fields.values()
        images = [(f.name, f.dtype) for f in fields if f.kind == "image" or "image" in f.name]
        plain = not (self.by_sample or self.resize) and self.memory_format == torch.channels_last
        scales = [(step.dtype, *step.fields) for step in self.scaling] == [(torch.float32,)]
        self.only_scales = plain and scales and images == [("image", "uint8")]
        # The fields that no step touches, which stay in their columns.
        self._untouched = list[str]()
        if self._own_steps and self.collate is None:
            scaled = {n for s in every_step(self.steps) if isinstance(s, ToFloat) for n in s.fields}
            still = (n for n, f in self.dataset.fields.items() if f.kind in ("array", "text"))
            self._untouched = [n for n in still if n not in scaled and n.rstrip(digits) != "image"]
        for step in self.scaling:
            step.prepare()
        self.program  # noqa: B018  A wrong step is refused now, and kernels load before any fork.

    @cached_property
    def program(self) -> Operation:
        return compiled(self.steps, self.dataset.fields)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "program"}

    def for_pass(self) -> Self:
        return replace(self)

    def snapshot(self) -> object:
        return repr([*filter(is_own, every_step([*self.steps, *self.scaling]))]), repr(self.collate)

    def start_worker(self, number: int, count: int, seed: int) -> None:
        describe_worker(number, count, seed, getattr(self.dataset, "inner", self.dataset))

    @property
    def _size(self) -> tuple[int, int] | None:
        """Of the images that its steps give, where they tell."""
        size = (self.resize.height, self.resize.width) if self.resize else None
        for step in (step for step in self.steps if isinstance(step, Step)):
            size = step.size or (None if step.changes_size else size)
        return size

    def sample_bytes(self) -> int:
        floats = any(isinstance(step, ToFloat) for step in (*self.steps, *self.scaling))
        total = 0
        for field in self.dataset.fields.values():
            shape = field.shape or ((*_TYPICAL_SIZE, *field.channels) if field.picture else ())
            shape = (*self._size, *field.channels) if self._size and field.picture else shape
            width = 4 if floats and field.kind == "image" else np.dtype(field.dtype).itemsize
            total += math.prod(shape) * width
        return total

    def check(self, largest_batch: int) -> None:
        """Refuse now what would fail on some batch."""
        fields, changes = self.dataset.fields, any(isinstance(s, ImageStep) for s in self.steps)
        if (changes or self.resize) and fields and not any(f.picture for f in fields.values()):
            raise UsageError(f"{self.dataset} holds arrays and no images, so it cannot be resized.")
        known = all(is_own(s) and isinstance(s, ImageStep | ToFloat) for s in self.steps)
        for name, field in (
            fields.items() if known and not self.collate and largest_batch > 1 else ()
        ):
            if not (field.shape is not None or field.listed or (field.picture and self._size)):
                raise unequal_shapes(name)

    @contextmanager
    def seeded(self, seeds: Seeds, use: Use, number: int) -> Iterator[None]:
        if in_worker_thread():  # Threads share the global generators, and cannot seed them.
            yield
            return
        with seeded_globals(seeds.rng(use, number)):
            note_seed(torch.initial_seed())
            yield

    def batch(self, request: Request, batching: Batching) -> Any:
        (indices, columns, decoded, seeds, number), dataset = request, self.dataset
        if isinstance(image := columns.get("image"), Scattered):
            return self._of_scattered(request, image)
        draws = not self.builtin or dataset.traits.draws
        with self.seeded(seeds, Use.BATCH, number) if draws else nullcontext():
            lazily = not decoded and (self.staged or (bool(self.steps) and not self.resize))
            if lazily:
                columns = dataset.decode_lazily(indices, columns)
            elif not decoded:
                columns = dataset.decode(indices, columns, self.framings(len(indices)))
            if self.by_sample:
                batch = self._through_samples(
                    request._replace(columns=columns, decoded=not lazily), batching
                )
            else:
                batch = batch_of_columns(columns, dataset.fields, self.memory_format)
        if self.collate is None or type(self.collate) is Pad:
            batch.setdefault("index", torch.from_numpy(indices.copy()))
        for step in self.scaling:
            batch = step(batch, fields=dataset.fields)
        return batch

    def _of_scattered(self, request: Request, images: Scattered) -> Any:
        """Gathering and scaling in one pass is quicker, since both wait for memory."""
        rest = {name: column for name, column in request.columns.items() if name != "image"}
        rest = self.dataset.decode(request.indices, rest)
        batch = batch_of_columns(rest, self.dataset.fields, self.memory_format)
        batch["image"] = self.scaling[0].of_scattered(images)
        index = torch.from_numpy(request.indices.copy())
        return {name: batch[name] for name in request.columns} | {
            "index": batch.get("index", index)
        }

    def _through_samples(self, request: Request, batching: Batching) -> Any:
        fields, columns, layout = self.dataset.fields, request.columns, self.memory_format
        whole = {name: columns[name] for name in self._untouched}
        samples = self._samples(
            {n: columns[n] for n in columns if n not in whole}, request, batching
        )
        if self.collate is None:
            batch = batch_of_samples(samples, fields, layout) | batch_of_columns(
                whole, fields, layout
            )
            return {name: batch[name] for name in columns} | batch if whole else batch
        if type(self.collate) is Pad:
            return in_layout(self.collate(samples, fields), fields, layout)
        indices = torch.from_numpy(request.indices.copy())
        # Copies, since it may take values out of the samples.
        samples = [
            {**sample} | ({} if "index" in sample else {"index": at})
            for sample, at in zip(samples, indices, strict=True)
        ]
        return in_layout(self.collate(samples), fields, layout)

    def _samples(self, columns: Columns, request: Request, batching: Batching) -> list[Sample]:
        fields, count = self.dataset.fields, len(request.indices)
        if not (self.steps or self.staged):
            return samples_of(columns, fields)
        kinds = {name: field.kind for name, field in fields.items() if field.picture}
        images = [name for name, kind in kinds.items() if kind == "image"]
        others = samples_of({n: columns[n] for n in columns if n not in images}, fields)
        dice, program = OwnDice(request.seeds.rng(Use.SAMPLES, request.number)), self.program
        batching.reserve(count if self.collate is None else 0)
        pixels, checked = {name: one_by_one(columns[name]) for name in images}, False

        def drawn(row: int) -> SampleState:
            nonlocal checked
            values = {name: Picture(next(pixels[name]), TENSOR) for name in images}
            first = next(iter(values.values()), None)
            if (stretch := self.resize) and not request.decoded:
                for picture in values.values():
                    picture.resize(actions.Resize((stretch.height, stretch.width), "bilinear"))
            if others:
                # In the order of the fields, and still knowing which of them are boxes.
                own, values = others[row] | values, copy.copy(others[row])
                values.clear()
                values.update({name: own[name] for name in columns})
            state = SampleState(values, fields, dice, kinds or None)
            try:
                program.draw(state, dice)
            except TooLargeError as error:
                key = self.dataset.keys[request.indices[row]]
                raise TooLargeError(f"Cannot resize {key!r}: {error}. Leave it out.") from error
            if not checked and first is not None and (checked := first.moves):
                self.dataset.require_movable()
            return state

        # Python is quicker with no kernel in between, which would push it out of the cache.
        at_once = self._own_steps and all(leaf.only_draws for leaf in program.leaves())
        ahead = deque(map(drawn, range(count if at_once else 0)))
        last = self.memory_format == torch.channels_last
        return [
            (ahead.popleft() if at_once else drawn(row)).sample(True, last)
            for row in batching.samples(range(count))
        ]
