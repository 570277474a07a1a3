"""`fmtbench.Loader`."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fmtbench.core.errors import UsageError, require_whole
from fmtbench.core.schema import Resize, Size
from fmtbench.dataset.wrapped import as_dataset
from fmtbench.loading.collate import unequal_shapes
from fmtbench.loading.device import copier_for, resolve
from fmtbench.loading.footprint import held_bytes
from fmtbench.loading.job import Collate, Job, Transform
from fmtbench.loading.order import Ranks
from fmtbench.loading.pipeline import Pipeline, Stats
from fmtbench.loading.plan import BatchSize, Plan, Planner, ring_settings
from fmtbench.loading.randomness import Use
from fmtbench.loading.reuse import Reuse
from fmtbench.loading.tuning import staff

STATE_VERSION = 1


@dataclass(frozen=True)
class BatchInfo:
    """Where a batch stands in training, and a generator that is the same there on every run."""

    epoch: int
    batch: int
    rng: np.random.Generator


class Loader:
    """Batches of a dataset, as dicts of tensors on the device.

    An epoch depends on `seed`, the epoch number, the rank and the settings, and never on
    `workers` or `executor`. Workers live for one pass. docs/loading.md describes each argument.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: BatchSize = 128,
        drop_last: bool = False,
        seed: int = 0,
        shuffle: str | bool | None = "global",
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        size: Size | None = None,
        transform: Transform | None = None,
        collate: Collate | None = None,
        batch_transform: Callable[[Any, BatchInfo], Any] | None = None,
        reuse: Reuse | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: str = "pad",
        workers: int | None = None,
        executor: str = "auto",
        device: str | int | torch.device = "auto",
        memory_format: torch.memory_format = torch.channels_last,
    ) -> None:
        if not isinstance(reuse, Reuse | None):
            raise UsageError(f"reuse takes fmtbench.Reuse(times={reuse!r}), not {reuse!r}.")
        self.dataset = dataset
        self.device = resolve(device)
        self.epoch = 0
        self.stats = Stats()
        source = as_dataset(dataset)
        order = "global" if shuffle is True else shuffle or None
        reuse = ring_settings(reuse, order, source.traits)
        resize = None if size is None else Resize.of(size)
        decode_early = reuse is not None and reuse.cache == "decoded"
        self._job = Job(source, resize, transform, collate, memory_format, decode_early)
        self._planner = Planner(
            count=len(source),
            traits=source.traits,
            seed=seed,
            ranks=Ranks.of(rank, world_size, uneven),
            shuffle=order,
            sampler=sampler,
            batch_sampler=batch_sampler,
            batch_size=batch_size,
            drop_last=drop_last,
            reuse=reuse,
            held_bytes=held_bytes(self._job) if reuse else 0,
        )
        self._staffing = staff(
            self._job, workers, executor, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        )
        self._batch_transform = batch_transform
        self._planned = self._planner.plan(self.epoch)
        # Batches of this epoch handed out so far, and whether the next pass goes on from there.
        self._handed, self._resuming = 0, False
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._check_shapes()

    def _check_shapes(self) -> None:
        if self._job.runs_user_code or self._planned.sizes.max(initial=0) <= 1:
            return
        for name, field in self._job.dataset.fields.items():
            if field.shape is None and not (field.picture and self._job.resize):
                raise unequal_shapes(name)

    @property
    def workers(self) -> int:
        return self._staffing.workers

    @property
    def executor(self) -> str:
        return self._staffing.executor

    @property
    def _plan(self) -> Plan:
        if self._planned.dice.epoch != self.epoch:
            self._planned = self._planner.plan(self.epoch)
        return self._planned

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch, reuse included."""
        return len(self._plan.sizes)

    def __iter__(self) -> Iterator[Any]:
        self._handed, self._resuming = self._handed if self._resuming else 0, False
        self.stats = Stats()
        batches = self._pass(self._plan, self._handed, self.stats)
        self._passes.add(batches)
        next(batches)
        return batches

    def _pass(self, plan: Plan, first: int, stats: Stats) -> Generator[Any, None, None]:
        pipeline = Pipeline(self._job, plan, self._staffing, stats)
        epoch, sizes = plan.dice.epoch, plan.sizes.tolist()
        with closing(pipeline.run(first, copier_for(self.device))) as batches:
            yield next(batches)
            for number, batch in enumerate(batches, first):
                if self._batch_transform is not None:
                    info = BatchInfo(epoch, number, plan.dice.rng(Use.DEVICE, number))
                    batch = self._batch_transform(batch, info)
                stats.delivered += sizes[number]
                # An earlier pass that is still open no longer moves the position.
                if self.stats is stats and self.epoch == epoch:
                    self._handed = number + 1
                yield batch
        if self.stats is stats and self.epoch == epoch:
            self.set_epoch(epoch + 1)

    def truncate(self, samples: int | None) -> None:
        """Fetch only this many samples an epoch, for a quick trial. None undoes it."""
        if samples is not None:
            require_whole("samples", samples, 1)
        self._planner = replace(self._planner, limit=samples)
        self._planned = self._planner.plan(self.epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this it advances after each full pass."""
        require_whole("epoch", epoch, 0)
        if epoch != self.epoch:
            self.epoch, self._handed, self._resuming = int(epoch), 0, False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, and what must match to resume."""
        return {"epoch": self.epoch, "batch": self._handed} | self._identity(self._plan)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch."""
        if not isinstance(state, dict) or not {"epoch", "batch"} <= state.keys():
            raise UsageError("This is not the result of Loader.state_dict().")
        require_whole("The saved epoch", state["epoch"], 0)
        require_whole("The saved batch", state["batch"], 0)
        plan = self._planner.plan(state["epoch"])
        for name, ours in self._identity(plan).items():
            if state.get(name) != ours:
                raise UsageError(
                    f"The saved state is for another {name}: {state.get(name)!r}, where this "
                    f"loader has {ours!r}. Build the loader as it was, or begin an epoch afresh "
                    "with set_epoch()."
                )
        self._planned, self.epoch = plan, state["epoch"]
        self._handed, self._resuming = state["batch"], True

    def _identity(self, plan: Plan) -> dict[str, Any]:
        planner = self._planner
        return {
            "version": STATE_VERSION,
            "dataset": self._job.dataset.fingerprint,
            "seed": int(planner.seed),
            "world_size": planner.ranks.world_size,
            "shuffle": planner.shuffle,
            "batch_size": "varying" if callable(planner.batch_size) else int(planner.batch_size),
            "reuse": int(planner.reuse.times) if planner.reuse else 1,
            "size": self._job.resize and str(self._job.resize),
            "rank, sampler or capacity": plan.digest(),
        }

    def close(self) -> None:
        """End any pass that is still open. Leaving a loop does this by itself."""
        for batches in list(self._passes):
            batches.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
