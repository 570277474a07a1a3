"""`fmtbench.DataLoader`."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import Any, Self

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory as pinned

from fmtbench.compat import order
from fmtbench.compat.maker import Failure, ItemMaker, Unread, source_of
from fmtbench.core.errors import UnsupportedError, UsageError, require_choice
from fmtbench.core.randomness import seeded_globals
from fmtbench.loading.device import Copier, copier_for, resolve
from fmtbench.loading.engine import Engine
from fmtbench.loading.job import Job
from fmtbench.loading.loader import require_kinds
from fmtbench.loading.metrics import padded_batch, usual_uneven
from fmtbench.loading.notice import Notice
from fmtbench.loading.order.epochs import Epochs
from fmtbench.loading.order.mixing import well_mixed
from fmtbench.loading.order.planner import Planner, ring_settings, unshuffling_capacity
from fmtbench.loading.order.ranks import ALONE, Ranks
from fmtbench.loading.order.seeds import Seeds, Use
from fmtbench.loading.order.user_sampler import as_distributed
from fmtbench.loading.pipeline import Stats
from fmtbench.loading.reuse.cache import Cache, CachedReads
from fmtbench.loading.reuse.footprint import held_bytes
from fmtbench.loading.reuse.held import Items, holdable
from fmtbench.loading.reuse.settings import Reuse
from fmtbench.loading.workers.config import WorkerConfig
from fmtbench.loading.workers.keeper import WorkerKeeper
from fmtbench.loading.workers.pool import Workers


class DataLoader(data.DataLoader[Any]):
    """torch's DataLoader on fmtbench's workers: the same arguments, order and random draws.

    Args:
        dataset: Any map-style Dataset. `fmtbench.ImageFolder` is the fast one.
        batch_size: How many items make a batch. None gives them one by one.
        shuffle: Whether each pass takes a new random order. "block" reads runs of neighbouring
            samples and mixes them in memory, for slow storage. It also goes with a
            `DistributedSampler`, which then gives the rank, the seed and the epoch.
        sampler: Gives the keys of the items, in place of `shuffle`.
        batch_sampler: Gives the keys of each batch.
        num_workers: How many processes load. With 0 the caller does.
        collate_fn: Makes a batch of a list of items.
        pin_memory: Whether batches come in page-locked memory. `device` is quicker.
        drop_last: Whether to leave out a last batch that is not full.
        timeout: If above 0, the seconds to wait for a worker's batch.
        worker_init_fn: Called in each new worker, with its number.
        multiprocessing_context: The start method of the workers, or a context.
        generator: Draws the order and the workers' seeds, in place of torch's global one.
        prefetch_factor: How many batches each worker loads ahead. The default is 2.
        persistent_workers: Whether workers are kept from pass to pass.
        pin_memory_device: Ignored, as torch now ignores it.
        in_order: False allows batches in any order. They come in order all the same.
        reuse: `Reuse(...)` delivers each sample several times for one read. An ImageFolder's
            transform runs for each use. Any other dataset is refused if its items are random.
        cache: `Cache(...)` keeps samples from one epoch to the next, on the same terms.
        device: Where batches go, such as "cuda" or "auto".
        rank: With `world_size`, takes this rank's share of each epoch, with no sampler.
        world_size: The number of ranks.
        fuse: Whether the steps of torchvision and timm that the dataset holds run on fmtbench's
            kernels. With False, batches are torch's to the bit.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | str | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        reuse: Reuse | None = None,
        cache: Cache | None = None,
        device: str | int | torch.device = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        fuse: bool = True,
    ) -> None:
        if isinstance(dataset, data.IterableDataset):
            raise UnsupportedError(
                f"{type(dataset).__name__} is an IterableDataset, and fmtbench.DataLoader takes "
                "map-style datasets alone. Use torch's DataLoader for it."
            )
        require_kinds((reuse, Reuse), (cache, Cache))
        if isinstance(shuffle, str):
            require_choice("shuffle", shuffle, ("global", "block"))
        if shuffle == "block" and as_distributed(sampler) is not None:
            self._by_block, shuffle = True, None
        else:
            # Lightning builds the loader again, with a DistributedSampler around our sampler.
            wrapped = getattr(getattr(sampler, "dataset", None), "_sampler", None)
            self._by_block = shuffle == "block" or isinstance(wrapped, order.BlockShuffle)
        if sampler is None and batch_sampler is None:
            sampler, shuffle = _own_sampler(dataset, shuffle, generator), None
        super().__init__(
            *(dataset, batch_size, bool(shuffle), sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order, self.reuse, self.cache, self.device = in_order, reuse, cache, resolve(device)
        self.rank, self.world_size, self.fuse = rank, world_size, fuse
        held = bool(cache or (reuse and reuse.times > 1))
        source = source_of(dataset, held) if self.batch_sampler is not None else Unread(dataset)
        if held:
            source = holdable(source, "cache" if cache else "reuse")
        self._source = source
        self._reuse = ring_settings(reuse, "block" if self._by_block else None, source.traits)
        self._cache = None if cache is None else CachedReads(source, cache)
        self._engine: Engine | None = None
        self._notice = Notice()
        self._epochs = self._planned_epochs() or order.SampledEpochs(
            self._index_sampler, {"batch_size": batch_size, "samples": order.length_of(dataset)}
        )

    def _planned_epochs(self) -> Epochs | None:
        """For an order that is laid out in advance, as the Loader's is."""
        sampler, source = self.sampler, self._source
        asked = {
            "shuffle='block'": self._by_block,
            "reuse": self.reuse,
            "rank": self.rank is not None or self.world_size is not None,
            "A dataset that can only stream": source.traits.streams is not None,
            "A weighted mix": source.traits.mix is not None,
        }
        needs = next((name for name, value in asked.items() if value), None)
        if self.batch_sampler is None and (needs or self.cache):
            raise UsageError(f"{needs or 'cache'} needs batches, and batch_size is None.")
        # torch's own DistributedSampler can then resume on another number of ranks.
        distributed = as_distributed(sampler) is not None and self.batch_size is not None
        in_order = isinstance(sampler, order.SequentialSampler) and self.batch_size is not None
        unshuffles = in_order and unshuffling_capacity(source.traits, len(source))
        if not (needs or distributed or unshuffles):
            return None
        uneven = usual_uneven(in_order and self._reuse is None)
        ranks = Ranks.of(self.rank, self.world_size, uneven) if asked["rank"] else ALONE
        seed = self.generator.initial_seed() if self.generator else None
        order_of: dict[str, Any] = {"sampler": sampler}
        if self.batch_size is None:
            order_of = {"batch_sampler": self.batch_sampler}
        elif isinstance(sampler, data.DistributedSampler):
            seed = sampler.seed
            if self._by_block:
                uneven = "drop" if sampler.drop_last else "pad"
                ranks = Ranks(sampler.rank, sampler.num_replicas, uneven)
                order_of = {"shuffle": "block"}
            else:
                order_of["sampler_epoch"] = sampler.epoch
        elif isinstance(sampler, order.HasEpoch):
            shuffled = "global" if isinstance(sampler, order.RandomSampler) else None
            order_of = {"shuffle": "block" if self._by_block else shuffled}
        planner = Planner(
            *(len(source), source.traits, seed or 0, ranks),
            batch_size=self.batch_size or 1,
            drop_last=self.drop_last,
            reuse=self._reuse,
            **order_of,
        )
        job = replace(self._job(planned=True), cache=None)
        if self._reuse is not None and self._reuse.counts_bytes:
            planner = replace(planner, held_bytes=held_bytes(job))
        identity = partial(dict[str, Any], samples=len(source))
        watched = order_of.get("batch_sampler", sampler)
        return Epochs(well_mixed(planner, source), identity, False, watched, seed is None)

    def _job(self, planned: bool) -> Job:
        decoded = self._reuse is not None and self._reuse.cache == "decoded"
        batched, source = self.batch_sampler is not None, self._source
        maker = ItemMaker(
            source, self.dataset, self.collate_fn, batched, self.worker_init_fn, planned, self.fuse
        )
        return Job(maker, self._cache, decode_early=decoded and not isinstance(source, Items))

    def _new_engine(self) -> Engine:
        """From the attributes as they are now, since programs and frameworks set them."""
        context = self.multiprocessing_context
        config = partial(
            WorkerConfig,
            self.num_workers,
            "process",
            start_method=context and context.get_start_method(),
            prefetch=self.prefetch_factor or 2,
            timeout=self.timeout or None,
            in_turn=True,
        )
        job = self._job(planned=isinstance(self._epochs, Epochs))
        copier: Callable[[], Copier | None] = partial(copier_for, self.device)
        if self.pin_memory and self.device.type == "cpu" and torch.cuda.is_available():
            copier = partial(_Pinner, torch.device("cuda", torch.cuda.current_device()))
        return Engine(WorkerKeeper(job, config, self.persistent_workers), copier, self._notice)

    def __len__(self) -> int:
        """The number of batches in a pass."""
        epochs = self._epochs
        return len(epochs.plan.sizes) if isinstance(epochs, Epochs) else super().__len__()

    def __iter__(self) -> "_Batches":  # type: ignore[override]
        new = self._engine is None or not self.persistent_workers
        engine = self._engine = self._new_engine() if new or not self._engine else self._engine
        epochs = self._epochs
        if isinstance(epochs, Epochs):
            seed, done = order.worker_seed(self.generator) if new else 0, epochs.resumes_after
        else:
            sampled = order.SampledPass(self, epochs.saved, new)
            seed, done = sampled.worker_seed, sampled.position.batch
        redraw = None
        if done:
            # A restarted program has the seeds that the first part of this epoch has used up.
            rng = Seeds(seed or torch.initial_seed(), done, self.rank or 0).rng(Use.BATCH)
            seed, redraw = int(rng.integers(2**62)), None if self.num_workers else rng
        if new:
            engine.keeper.seed = seed
        if isinstance(epochs, Epochs):
            return _Batches(engine.open(partial(_planned_pass, epochs, engine, redraw)), self)
        batches = partial(self._sampled_pass, epochs, sampled, engine, redraw)
        return _Batches(engine.open(batches), self)

    def _sampled_pass(
        self,
        epochs: order.SampledEpochs,
        sampled: order.SampledPass,
        engine: Engine,
        redraw: np.random.Generator | None,
        workers: Workers,
    ) -> Generator[Any, None, None]:
        # Lightning makes the iterator before it sets the epoch.
        if not epochs.is_current(sampled):
            sampled = order.SampledPass(self, epochs.saved, new=False)
        epochs.begin(sampled)
        keys, position = sampled.keys(), sampled.position
        unshuffles = isinstance(self.sampler, data.SequentialSampler) and (
            self._source.traits.order is not None
        )
        scattered = (
            unshuffles or isinstance(self.sampler, data.RandomSampler)
        ) and not position.batch
        feed = methodcaller("sampled", keys, Seeds(0, 0, 0))
        with closing(engine.run(workers, feed, Stats(), scattered)) as batches:
            for batch in _drawing_from(redraw, batches):
                position.batch += 1
                yield batch
        if epochs.position is position:
            epochs.position = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as plain JSON."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass the rest of the saved one.

        Args:
            state: What `state_dict` returned.
        """
        epochs = self._epochs
        if isinstance(epochs, Epochs) and isinstance(state, dict) and state.get("seed"):
            # It may be a generator's, which is another in each process unless the program sets it.
            epochs.planner = replace(epochs.planner, seed=state["seed"])
        epochs.load_state_dict(state)

    def close(self) -> None:
        """End the last pass and its workers. A later pass starts anew."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()


def _planned_pass(
    epochs: Epochs, engine: Engine, redraw: np.random.Generator | None, workers: Workers
) -> Generator[Any, None, None]:
    run = partial(engine.run_plan, workers, stats=Stats(), scattered=epochs.planner.scattered)
    with closing(epochs.batches(run)) as batches:
        for plan, number, batch in _drawing_from(redraw, batches):
            with padded_batch(plan.padded.get(number)):
                yield batch


def _drawing_from(rng: np.random.Generator | None, batches: Iterator[Any]) -> Iterator[Any]:
    """With `rng`, it seeds the caller's generators for as long as each batch is being made."""
    if rng is None:
        yield from batches
    while rng is not None:
        with seeded_globals(rng):
            batch = [*islice(batches, 1)]
        if not batch:
            return
        yield batch.pop()


def _own_sampler(dataset: Any, shuffle: object, generator: torch.Generator | None) -> Any:
    if shuffle == "block":
        return order.BlockShuffle(dataset, generator)
    if shuffle:
        return order.RandomSampler(dataset, generator=generator)
    return order.SequentialSampler(dataset)


class _Pinner(Copier):
    def send(self, batch: Any) -> Any:
        # Or this thread would open a context on GPU 0.
        with torch.cuda.device(self.device):
            return pinned(batch)  # type: ignore[no-untyped-call]

    def receive(self, sent: Any) -> Any:
        return sent


class _Batches:
    """Unlike a generator, it has a length, and goes on after a batch has raised an error."""

    def __init__(self, batches: Generator[Any, None, None], loader: DataLoader) -> None:
        self._batches, self._loader = batches, loader

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        batch = next(self._batches)
        if isinstance(batch, Failure):
            batch.reraise()
        return batch
