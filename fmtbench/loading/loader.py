"""`fmtbench.Loader`."""

import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from fmtbench.core import forks
from fmtbench.core.errors import UsageError, require_whole
from fmtbench.core.samples import is_builtin
from fmtbench.core.schema import Size
from fmtbench.dataset.wrapped import as_dataset
from fmtbench.loading.device import copied, copier_for, resolve
from fmtbench.loading.job import Collate, Job
from fmtbench.loading.order.pairs import Pairs, as_pairs
from fmtbench.loading.order.plan import Pairing, Plan
from fmtbench.loading.order.planner import BatchSize, Planner, ring_settings
from fmtbench.loading.order.ranks import Ranks
from fmtbench.loading.order.seeds import Use
from fmtbench.loading.pipeline import Pipeline, Stats
from fmtbench.loading.preload import Preloaded
from fmtbench.loading.reuse.cache import Cache, CachedReads
from fmtbench.loading.reuse.footprint import held_bytes
from fmtbench.loading.reuse.ring import Ring
from fmtbench.loading.reuse.settings import Reuse
from fmtbench.loading.workers.config import configure
from fmtbench.loading.workers.keeper import WorkerKeeper
from fmtbench.transforms.compose import Compose, Transform, checked
from fmtbench.transforms.geometric import Resize
from fmtbench.transforms.normalize import ToFloat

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
        pairs: Pairs | None = None,
        size: Size | None = None,
        transform: Transform | Sequence[Transform] | None = None,
        collate: Collate | None = None,
        batch_transform: Transform | Sequence[Transform] | None = None,
        reuse: Reuse | None = None,
        cache: Cache | None = None,
        preload: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: str = "pad",
        workers: int | None = None,
        executor: str = "auto",
        device: str | int | torch.device = "auto",
        memory_format: torch.memory_format = torch.channels_last,
        read_ahead: bool = True,
        persistent_workers: bool | None = None,
    ) -> None:
        for value, kind in ((reuse, Reuse), (cache, Cache), (pairs, Pairs)):
            if not isinstance(value, kind | None):
                name = kind.__name__
                raise UsageError(f"{name.lower()}= takes fmtbench.{name}(...), not {value!r}.")
        if preload and (transform or collate or cache):
            raise UsageError(
                "preload=True gathers batches on the device, where transform, collate and cache "
                "do not run. Use batch_transform."
            )
        self.dataset, self.device = dataset, resolve(device)
        self.epoch, self.stats, self._read_ahead = 0, Stats(), read_ahead
        source = as_dataset(dataset)
        order = "global" if shuffle is True else shuffle or None
        reuse = ring_settings(reuse, order, source.traits)
        steps = [*map(checked, Compose(transform or ()).steps)]
        on_device, in_workers = Compose(batch_transform or ()).steps, list[Any]()
        if collate is None and source.fields:
            steps, in_workers = _split_off_scaling(steps)
        self._job = Job(
            source,
            None if cache is None else CachedReads(source, cache),
            None if size is None else Resize(size),
            steps,
            collate,
            in_workers,
            memory_format,
            decode_early=reuse is not None and reuse.cache == "decoded",
        )
        if self.device.type == "cpu" and self._job.works_on_samples and not (pairs or preload):
            # The caller's thread would otherwise do this for all the workers.
            scaling: list[Any] = [*takewhile(_scales, on_device)]
            self._job = replace(self._job, batch_steps=in_workers + scaling)
            on_device = on_device[len(scaling) :]
        # Once it is all on the device, even what came from a stream can be had in any order.
        free_order = preload and order != "block"
        weigh = reuse is not None and reuse.counts_bytes
        self._planner = Planner(
            count=len(source),
            traits=replace(source.traits, streams=None) if free_order else source.traits,
            seed=seed,
            ranks=Ranks.of(rank, world_size, uneven),
            shuffle=order,
            sampler=sampler,
            batch_sampler=batch_sampler,
            batch_size=batch_size,
            drop_last=drop_last,
            reuse=reuse,
            held_bytes=held_bytes(replace(self._job, cache=None)) if weigh else 0,
            pairing=None if pairs is None else Pairing(source.labels, pairs.positive),
        )
        self._batch_transform = Compose(on_device) if on_device else None
        self._planned = self._planner.plan(self.epoch)
        largest = int(self._planned.sizes.max(initial=0)) * (2 if pairs or preload else 1)
        self._job.check(largest)
        choose = partial(configure, self._job, largest, workers, executor)
        self._keeper = WorkerKeeper(self._job, choose, False if preload else persistent_workers)
        self._preloaded = self._preload() if preload else None
        # Batches of this epoch handed out so far, and whether the next pass goes on from there.
        self._handed, self._resuming = 0, False
        self._idle_ring: Ring | None = None
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def _preload(self) -> Preloaded:
        source = self._job.dataset
        plan = Planner(len(source), replace(source.traits, mix=None)).plan(0)
        with self._keeper.workers() as workers, forks.openmp_guard():
            batches = Pipeline(plan, workers, self.stats, Ring()).batches(0)
            return Preloaded(batches, len(source), self.device)

    @property
    def workers(self) -> int:
        return self._keeper.config.workers

    @property
    def executor(self) -> str:
        return self._keeper.config.executor

    @property
    def _plan(self) -> Plan:
        if self._planned.seeds.epoch != self.epoch:
            self._planned = self._planner.plan(self.epoch)
        return self._planned

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch, reuse included."""
        return len(self._plan.sizes)

    def __iter__(self) -> Iterator[Any]:
        # A caller who takes exactly len(loader) batches never lets the pass see its own end.
        if not self._resuming and 0 < self._handed == len(self):
            self.set_epoch(self.epoch + 1)
        self._handed, self._resuming = self._handed if self._resuming else 0, False
        self.stats = Stats()
        batches = self._pass(self._plan, self._handed, self.stats)
        self._passes.add(batches)
        next(batches)
        return batches

    def _pass(self, plan: Plan, first: int, stats: Stats) -> Generator[Any, None, None]:
        if self._preloaded is not None:
            run = self._preloaded.run(plan, first, stats)
        else:
            run = self._piped(plan, first, stats)
        epoch, sizes = plan.seeds.epoch, plan.sizes.tolist()
        with closing(run) as batches:
            yield next(batches)
            for number, batch in enumerate(batches, first):
                if plan.pairing is not None:
                    batch = as_pairs(batch)
                if self._batch_transform is not None:
                    info = BatchInfo(epoch, number, plan.seeds.rng(Use.DEVICE, number))
                    batch = self._batch_transform(batch, info)
                stats.delivered += sizes[number]
                # An earlier pass that is still open no longer moves the position.
                if self.stats is stats and self.epoch == epoch:
                    self._handed = number + 1
                yield batch
        if self.stats is stats and self.epoch == epoch:
            self.set_epoch(epoch + 1)

    def _piped(self, plan: Plan, first: int, stats: Stats) -> Generator[Any, None, None]:
        """Yields None once the workers are up, and then each batch from number `first` on."""
        ring, self._idle_ring = self._idle_ring or Ring(), None
        with self._keeper.workers(self._reads_ahead(plan, first)) as workers:
            yield None
            batches = Pipeline(plan, workers, stats, ring).batches(first)
            copier = copier_for(self.device)
            yield from batches if copier is None else copied(batches, copier, stats)
        # Not after a pass that was left early, whose last reads may still write to it.
        self._idle_ring = ring

    def _reads_ahead(self, plan: Plan, first: int) -> bool:
        left = 1 - first / max(1, len(plan.sizes))
        most = left * len(plan.fetch.indices) > len(self._job.dataset) / 2
        scattered = self._planner.shuffle == "global" or self._planner.sampler is not None
        return self._read_ahead and most and scattered

    def truncate(self, samples: int | None) -> None:
        """Fetch only this many samples an epoch, for a quick trial. None undoes it."""
        if samples is not None:
            require_whole("samples", samples, 1)
        self._planner = replace(self._planner, limit=samples)
        self._planned = self._planner.plan(self.epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this it advances after each full pass."""
        require_whole("epoch", epoch, 0)
        if epoch != self.epoch or not self._resuming:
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
            "size": self._job.resize and str(self._job.resize.target),
            "drop_last": bool(planner.drop_last),
            "uneven": planner.ranks.uneven,
            "keep_length": bool(planner.reuse and planner.reuse.keep_length),
            "order (sampler, weights, pairs, batch sizes or capacity)": plan.digest,
        }

    def close(self) -> None:
        """End any open pass and the workers, and free their memory. A later pass starts anew."""
        for batches in list(self._passes):
            batches.close()
        self._keeper.close()
        self._idle_ring = None

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _scales(step: Transform) -> bool:
    return isinstance(step, ToFloat) and is_builtin(step)


def _split_off_scaling(steps: list[Transform]) -> tuple[list[Transform], list[Any]]:
    """Scaling that follows only steps of ours gives the same on the whole batch, and sooner."""
    scaling = [*takewhile(_scales, reversed(steps))][::-1]
    before = steps[: len(steps) - len(scaling)]
    return (before, scaling) if all(map(is_builtin, before)) else (steps, [])
