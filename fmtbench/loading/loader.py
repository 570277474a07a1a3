"""`fmtbench.Loader`."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch.utils.data import SequentialSampler

from fmtbench.core import forks
from fmtbench.core.columns import Array
from fmtbench.core.errors import UsageError, require_whole
from fmtbench.core.resources import Closing
from fmtbench.core.schema import Fields, Resize, Size
from fmtbench.dataset.base import Dataset
from fmtbench.dataset.wrapped import as_dataset
from fmtbench.loading.bucketed import with_buckets
from fmtbench.loading.device import copier_for, resolve
from fmtbench.loading.engine import Engine
from fmtbench.loading.in_memory import Decoding, InMemory
from fmtbench.loading.job import Job
from fmtbench.loading.maker import Collate, SampleMaker
from fmtbench.loading.metrics import padded_batch, usual_uneven
from fmtbench.loading.order.epochs import Epochs, EpochSampler, Run
from fmtbench.loading.order.mixing import well_mixed
from fmtbench.loading.order.pairs import Pairs, as_pairs
from fmtbench.loading.order.plan import Pairing
from fmtbench.loading.order.planner import BatchSize, Planner, ring_settings
from fmtbench.loading.order.ranks import ALONE, Ranks, in_process_group
from fmtbench.loading.order.seeds import Use
from fmtbench.loading.pipeline import Stats
from fmtbench.loading.placement import Placement
from fmtbench.loading.preload import Preloaded, copy_to
from fmtbench.loading.reuse.cache import Cache, CachedReads
from fmtbench.loading.reuse.footprint import held_bytes
from fmtbench.loading.reuse.held import holdable, require_fixed
from fmtbench.loading.reuse.settings import Reuse
from fmtbench.loading.workers.config import WorkerConfig, configure
from fmtbench.loading.workers.keeper import WorkerKeeper
from fmtbench.transforms.apply import Apply
from fmtbench.transforms.base import Transform, is_own
from fmtbench.transforms.compose import Compose
from fmtbench.transforms.normalize import ToFloat
from fmtbench.transforms.targets import Watched


@dataclass(frozen=True)
class BatchInfo:
    """What a batch transform is told.

    Attributes:
        epoch: The number of the epoch.
        batch: The number of the batch within it.
        rng: A generator that is the same for this batch on every run.
    """

    epoch: int
    batch: int
    rng: np.random.Generator


class Loader(Closing):
    """Batches of a dataset, as dicts of tensors on the device.

    An epoch depends on `seed`, the epoch number, the rank and the settings, and never on the
    workers. Each pass takes a new epoch. For torch's arguments and batches, see `DataLoader`.

    Args:
        dataset: What `fmtbench.open` returns, or any map-style torch Dataset.
        batch_size: A number, or a function `(epoch, batch) -> int`.
        drop_last: Whether to leave out a last batch that is not full.
        seed: Decides the order and the random transforms. It must be the same on every rank. The
            default is torch's seed, which in a process group is that of rank 0.
        shuffle: "global" for any order, False for the dataset's own, or "block", which reads runs
            of neighbouring samples and mixes them in memory, for slow storage.
        sampler: A torch sampler, in place of `shuffle`.
        batch_sampler: A sampler of whole batches, in place of `shuffle` and `batch_size`.
        pairs: `Pairs(...)` gives each sample a partner.
        size: Resize while decoding, to a number or to `(height, width)`.
        transform: A step of `fmtbench.transforms`, torchvision or timm, or a function
            `(sample, rng) -> sample`, or a list of those.
        collate: A function from a list of samples, each with its `index`, to a batch.
        batch_transform: A function `(batch, info) -> batch`, or a list. It runs on the device.
        reuse: `Reuse(...)` delivers each sample several times for one read.
        cache: `Cache(...)` keeps stored samples from one epoch to the next.
        preload: Whether to decode the whole dataset once, and keep it where it is worked on.
        rank: This process's number. A shuffled loader takes that of `torch.distributed`, even if
            the process group is made later. An unshuffled one does so only if given `uneven`.
        world_size: The number of ranks that share each epoch. Give it together with `rank`.
        uneven: Where the ranks do not divide the samples evenly, "pad" repeats some, "drop" leaves
            some out, and "exact" gives each once. The default is "exact" if unshuffled, else "pad".
        workers: How many. None chooses by the cores and the memory, and 0 works in the caller.
        executor: Whether a worker is a "thread" or a "process". "auto" chooses.
        device: Where batches go. "auto" is the current GPU or that of `LOCAL_RANK`, or else MPS,
            or else the CPU.
        process_on: Where the transform's fused steps run. "device" decodes and transforms on an
            NVIDIA GPU, "cpu" does all in the workers, and "auto" moves the conversion to floats.
        memory_format: Of images. `torch.channels_last` is how they are stored, and costs no copy.
        read_ahead: Whether a shuffled pass over files that fit in memory reads them in large
            blocks, so that a cold epoch is limited by bandwidth and not by requests.
        persistent_workers: True keeps workers from pass to pass, and False ends them after each.
            None keeps them unless they run your code, which you may have changed meanwhile.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: BatchSize = 128,
        *,
        drop_last: bool = False,
        seed: int | None = None,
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
        uneven: str | None = None,
        workers: int | None = None,
        executor: str = "auto",
        device: str | int | torch.device = "auto",
        process_on: str = "auto",
        memory_format: torch.memory_format = torch.channels_last,
        read_ahead: bool = True,
        persistent_workers: bool | None = None,
    ) -> None:
        require_kinds((reuse, Reuse), (cache, Cache), (pairs, Pairs))
        if preload and cache:
            raise UsageError("preload=True holds the whole dataset, so it needs no cache=.")
        self.dataset, self.device = dataset, resolve(device)
        self._placement = placement = Placement(process_on, self.device)
        self.stats, self._read_ahead = Stats(), read_ahead
        source = as_dataset(dataset)
        order = "global" if shuffle is True else shuffle or None
        if type(sampler) is SequentialSampler and len(sampler) == len(source) and order != "block":
            order = sampler = None
        reuse = ring_settings(reuse, order, source.traits)
        if preload:
            require_fixed(source, "preload")
        elif cache or (reuse and reuse.times > 1):
            source = holdable(source, "cache" if cache else "reuse")
        steps, on_device = Compose(transform or ()).steps, Compose(batch_transform or ()).steps
        stretch = None if size is None else Resize.of(size)
        if placement.deferral and source.fields and not collate and all(map(_scales, steps)):
            steps, on_device = [], [*steps, *on_device]
        staged = placement.has_stage and not (preload or collate) and _has_only_images(source)
        maker = SampleMaker(source, stretch, steps, collate, memory_format, staged=staged)
        maker = with_buckets(maker, batch_sampler, preload=preload, pairs=pairs)
        early = reuse is not None and reuse.cache == "decoded" and not source.traits.draws
        self._job = Job(maker, None if cache is None else CachedReads(source, cache), early)
        if self.device.type == "cpu" and not (pairs or (preload and not steps)):
            # The caller's thread would otherwise do this for all the workers.
            scaling = [*takewhile(_scales, on_device)]
            on_device = on_device[len(scaling) :]
            maker = _with_scaling(maker, scaling)
        else:
            maker = _with_scaling(maker, [])
        self._job = replace(self._job, maker=maker)
        # Once it is all on the device, even what came from a stream can be had in any order.
        free_order = preload and order != "block"
        weigh = reuse is not None and reuse.counts_bytes
        given = batch_sampler if sampler is None else sampler
        in_order = order is None and given is None and reuse is None
        # Evaluation is often left to one rank, which must then see all the data.
        self._undivided = in_order and (rank, world_size, uneven) == (None, None, None)
        follows_group = rank is None and world_size is None and not self._undivided
        ranks = Ranks.of(rank, world_size, uneven or usual_uneven(in_order))
        planner = Planner(
            count=len(source),
            traits=replace(source.traits, streams=None, local=True)
            if free_order
            else source.traits,
            seed=0 if seed is None else seed,
            ranks=ALONE if self._undivided else ranks,
            shuffle=order,
            sampler=sampler,
            batch_sampler=batch_sampler,
            batch_size=batch_size,
            drop_last=drop_last,
            reuse=reuse,
            held_bytes=held_bytes(replace(self._job, cache=None)) if weigh else 0,
            pairing=None if pairs is None else Pairing(source.labels, pairs.positive),
        )
        self._batch_transform = [_on_batches(step, source.fields) for step in on_device]
        planner = well_mixed(planner, source)
        self._epochs = Epochs(planner, self._job.identity, follows_group, given, seed is None)
        self.sampler = EpochSampler(self._epochs)
        largest = int(self._epochs.plan.sizes.max(initial=0)) * (2 if pairs or preload else 1)
        maker.check(largest)
        choose = partial(configure, batch_size=largest, workers=workers, executor=executor)
        self._preloaded: Preloaded | None = None
        job, self._in_memory = self._job, preload and bool(maker.steps or collate)
        if self._in_memory:
            with self._stored(Job(Decoding(source, stretch), None, False), choose) as pieces:
                held = InMemory(source, pieces)
            job = Job(
                replace(maker, dataset=held, resize=None, resident=self._copy(held)), None, False
            )
        elif preload:
            with self._stored(job, choose) as batches:
                self._preloaded = Preloaded(batches, source.traits, len(source), self.device)
        self._keeper = WorkerKeeper(job, partial(choose, job), persistent_workers)
        self._engine = Engine(self._keeper, partial(copier_for, self.device), None, placement)

    def _copy(self, held: InMemory) -> Array | None:
        """Its images, once the device has them too."""
        if not (self._placement.has_stage and len(held.images)):
            return None
        self._placement.resident = copy_to(held.images, self.device)
        return held.images

    @contextmanager
    def _stored(self, job: Job, choose: Callable[[Job], WorkerConfig]) -> Iterator[Iterator[Any]]:
        """The whole dataset in the order of its storage, on the CPU."""
        source, keeper = job.dataset, WorkerKeeper(job, partial(choose, job), False)
        stored = source.traits.indices_at(np.arange(len(source)))
        by_row = Planner(len(source), replace(source.traits, mix=None, order=None)).plan(0)
        plan = replace(by_row, fetch=replace(by_row.fetch, indices=stored))
        with keeper.workers() as workers, forks.openmp_guard():
            yield Engine(keeper, lambda: None).run_plan(workers, plan, 0, self.stats, False)

    @property
    def workers(self) -> int:
        """How many there are."""
        return self._keeper.config.workers

    @property
    def executor(self) -> str:
        """Whether a worker is a "thread" or a "process"."""
        return self._keeper.config.executor

    @property
    def epoch(self) -> int:
        """The number of the epoch under way, or after a whole pass, of the next."""
        return self._epochs.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch, reuse included."""
        return len(self._epochs.plan.sizes)

    def __iter__(self) -> Iterator[Any]:
        self.stats = Stats()
        if self._preloaded is not None:
            run = partial(self._preloaded.run, stats=self.stats)
            return self._engine.closing(self._pass(run, self.stats))
        stats, scattered = self.stats, self._read_ahead and self._epochs.planner.scattered
        run = partial(
            self._engine.run_plan, stats=stats, scattered=scattered, ring=not self._in_memory
        )
        return self._engine.open(lambda workers: self._pass(partial(run, workers), stats))

    def _pass(self, run: Run, stats: Stats) -> Generator[Any, None, None]:
        with closing(self._epochs.batches(run)) as batches:
            for plan, number, batch in batches:
                if plan.pairing is not None:
                    batch = as_pairs(batch)
                if self._batch_transform:
                    info = BatchInfo(plan.seeds.epoch, number, plan.seeds.rng(Use.DEVICE, number))
                    for step in self._batch_transform:
                        batch = step(batch, info)
                stats.delivered += int(plan.sizes[number])
                # If every rank has this very batch, then only the first rank's counts.
                alike = self._undivided and in_process_group()
                with padded_batch(int(plan.sizes[number]) if alike else plan.padded.get(number)):
                    yield batch

    def truncate(self, samples: int | None) -> None:
        """Shorten each epoch, for a quick trial.

        Args:
            samples: How many to fetch. None undoes it.
        """
        if samples is not None:
            require_whole("samples", samples, 1)
        self._epochs.planner = replace(self._epochs.planner, limit=samples)
        len(self)  # Settings that the shorter epoch cannot meet are refused now.

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this, each pass takes the following one.

        Args:
            epoch: Its number, from 0.
        """
        self._epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, and what must match to resume."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch, on any number of ranks.

        Args:
            state: What `state_dict` returned, on any one rank.
        """
        self._epochs.load_state_dict(state)

    def close(self) -> None:
        """End any open pass and the workers, and free their memory. A later pass starts anew."""
        self._engine.close()


def require_kinds(*arguments: tuple[object, type]) -> None:
    for value, kind in arguments:
        if value is not None and not isinstance(value, kind):
            name = kind.__name__
            raise UsageError(f"{name.lower()}= takes fmtbench.{name}(...), not {value!r}.")


def _scales(step: Transform) -> bool:
    return isinstance(step, ToFloat) and is_own(step)


def _has_only_images(source: Dataset) -> bool:
    """Whether some are to be decoded, and a program could do all that `size` does."""
    drawn_on = any(field.kind in ("mask", "boxes") for field in source.fields.values())
    images = [field for field in source.fields.values() if field.kind == "image"]
    return not drawn_on and any(field.dtype == "uint8" and not field.dense for field in images)


def _with_scaling(maker: SampleMaker, scaling: list[Any]) -> SampleMaker:
    """Scaling joins a program, which then writes floats once. Alone, it takes the whole batch."""
    if maker.collate is not None or not maker.dataset.fields:
        return replace(maker, scaling=scaling)
    steps: list[Any] = [*maker.steps, *scaling]
    if all(map(_scales, steps)):
        return replace(maker, steps=[], scaling=steps)
    return replace(maker, steps=steps) if maker.builtin else replace(maker, scaling=scaling)


def _on_batches(step: Transform, fields: Fields) -> Transform:
    """Steps of ours pick images and masks by the kinds of the dataset's fields."""
    if type(step) is Apply:
        return step.compile(fields).on_batch
    return partial(step, fields=fields) if _scales(step) else Watched(step, fields)
