"""What `iter(loader)` gives: one of torch's iterators in all that a program can see."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils.pin_memory import pin_memory as pinned
from torch.utils.data.dataloader import _BaseDataLoaderIter

from fmtbench.compat import order
from fmtbench.compat.delegating import Surroundings, settings_of, torchs_iterator
from fmtbench.compat.maker import Failure
from fmtbench.compat.planning import Arrangement, Extras
from fmtbench.compat.script.watch import watched
from fmtbench.core.randomness import seeded_globals
from fmtbench.loading.device import Copier, copied, copier_for
from fmtbench.loading.engine import Engine
from fmtbench.loading.metrics import padded_batch
from fmtbench.loading.notice import Notice
from fmtbench.loading.order.epochs import Epochs
from fmtbench.loading.order.seeds import Seeds, Use
from fmtbench.loading.pipeline import Stats
from fmtbench.loading.workers.config import WorkerConfig
from fmtbench.loading.workers.keeper import WorkerKeeper
from fmtbench.loading.workers.pool import Workers

Batches = Generator[Any, None, None]
_UNMARKED = nullcontext()


class _Iterator(_BaseDataLoaderIter):
    """Unlike a generator, it has a length, and goes on after a batch has raised an error."""

    _batches: Batches

    def __init__(self, loader: Any) -> None:
        # torch's own start would ask the sampler, and draw from the user's generator.
        idle = {"dataset": (), "_index_sampler": (), "generator": torch.Generator()}
        super().__init__(settings_of(loader, **idle))
        self._dataset, self._index_sampler = loader.dataset, loader._index_sampler

    @watched
    def __next__(self) -> Any:
        # torch marks each batch for the profiler, which is a third of a small batch's time.
        marks = torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
        with torch.profiler.record_function(self._profile_name) if marks else _UNMARKED:
            batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        batch = next(self._batches)
        if isinstance(batch, Failure):
            batch.reraise()
        return batch


class OnOurWorkers(_Iterator):
    def __init__(
        self,
        loader: Any,
        extras: Extras,
        arrange: Callable[[Any], Arrangement],
        notice: Notice,
        around: Surroundings | None,
    ) -> None:
        """`arrange` gives the arrangement of a loader as it is at that time."""
        super().__init__(loader)
        self._extras, self._arrange, self._notice, self._around = extras, arrange, notice, around
        self._arrangement: Arrangement | None = None
        self._reset(loader, first_iter=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Begins a pass. torch calls it for each one of a loader that keeps its workers."""
        if not first_iter:
            self._batches.close()
        arrangement, settings = self._arrange(loader), settings_of(loader)
        if self._arrangement is None or not arrangement.shares_job(self._arrangement):
            self._engine = self._new_engine(settings, arrangement)
        self._arrangement = arrangement
        self._batches = self._pass(settings, arrangement, first_iter)
        self._index_sampler, self._num_yielded = settings._index_sampler, 0

    def _new_engine(self, loader: Any, arrangement: Arrangement) -> Engine:
        context, device = loader.multiprocessing_context, self._extras.device
        config = partial(
            WorkerConfig,
            loader.num_workers,
            "process",
            start_method=context and context.get_start_method(),
            prefetch=loader.prefetch_factor or 2,
            timeout=loader.timeout or None,
            in_turn=True,
        )
        job = arrangement.job(loader, isinstance(arrangement.epochs, Epochs), self._around)
        copier: Callable[[], Copier | None] = partial(copier_for, device)
        self._pin_memory = self._pin_memory and device.type == "cpu"
        if self._pin_memory and loader.num_workers and torch.cuda.is_available():
            copier = partial(_Pinner, torch.device("cuda", torch.cuda.current_device()))
            self._pin_memory = False
        keeper = WorkerKeeper(job, config, loader.persistent_workers)
        return Engine(keeper, copier, self._notice, self._extras.placement)

    def _pass(self, loader: Any, arrangement: Arrangement, new: bool) -> Batches:
        engine, epochs = self._engine, arrangement.epochs
        if isinstance(epochs, Epochs):
            seed, done = order.worker_seed(loader.generator) if new else 0, epochs.resumes_after
        else:
            sampled = order.SampledPass(loader, epochs.saved, new)
            seed, done = sampled.worker_seed, sampled.position.batch
        redraw = None
        if done:
            # A restarted program has the seeds that the first part of this epoch has used up.
            rng = Seeds(seed or torch.initial_seed(), done, self._extras.rank or 0).rng(Use.BATCH)
            seed, redraw = int(rng.integers(2**62)), None if loader.num_workers else rng
        if new:
            self._base_seed = seed
        engine.keeper.seed = int(self._base_seed)
        if isinstance(epochs, Epochs):
            return engine.open(partial(_planned_pass, epochs, engine, redraw))
        return engine.open(partial(_sampled_pass, loader, arrangement, sampled, engine, redraw))

    def _next_data(self) -> Any:
        batch = super()._next_data()
        return pinned(batch) if self._pin_memory else batch  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        epochs = self._arrangement and self._arrangement.epochs
        return len(epochs.plan.sizes) if isinstance(epochs, Epochs) else super().__len__()

    @property
    def _workers(self) -> list[Any]:
        """Their processes. It is private in torch too, but scripts look at it."""
        return self._engine.keeper.processes

    def _shutdown_workers(self) -> None:
        self._engine.close()


def _sampled_pass(
    loader: Any,
    arrangement: Arrangement,
    sampled: order.SampledPass,
    engine: Engine,
    redraw: np.random.Generator | None,
    workers: Workers,
) -> Batches:
    epochs, sampler = arrangement.epochs, loader.sampler
    assert isinstance(epochs, order.SampledEpochs)
    # Lightning makes the iterator before it sets the epoch.
    if arrangement.follows_epoch and not epochs.is_current(sampled):
        sampled = order.SampledPass(loader, epochs.saved, new=False)
    epochs.begin(sampled)
    keys, position = sampled.keys(), sampled.position
    unshuffles = isinstance(sampler, data.SequentialSampler) and (
        arrangement.source.traits.order is not None
    )
    scattered = (unshuffles or isinstance(sampler, data.RandomSampler)) and not position.batch
    feed = methodcaller("sampled", keys, Seeds(0, 0, 0))
    with closing(engine.run(workers, feed, Stats(), scattered)) as batches:
        for batch in _drawing_from(redraw, batches):
            position.batch += 1
            yield batch
    if epochs.position is position:
        epochs.position = None


def _planned_pass(
    epochs: Epochs, engine: Engine, redraw: np.random.Generator | None, workers: Workers
) -> Batches:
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


class _Pinner(Copier):
    def send(self, batch: Any) -> Any:
        # Or this thread would open a context on GPU 0.
        with torch.cuda.device(self.device):
            return pinned(batch)  # type: ignore[no-untyped-call]

    def receive(self, sent: Any) -> Any:
        return sent


class _ToDevice(_Iterator):
    """The batches of torch's iterator, on a device."""

    def __init__(self, loader: Any, device: torch.device, inner: Any) -> None:
        super().__init__(settings_of(loader, pin_memory=False, _IterableDataset_len_called=None))
        self._device, self._inner = device, inner
        self._reset(loader, first_iter=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._batches.close()
            self._inner._reset(loader)
        copier = copier_for(self._device)
        assert copier is not None
        self._batches = copied(_with_failures(self._inner), copier, Stats())

    def _shutdown_workers(self) -> None:
        self._batches.close()
        getattr(self._inner, "_shutdown_workers", lambda: None)()


def _with_failures(batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        try:
            yield from batches
            return
        except Exception as error:
            yield Failure(error)


def on_torchs_workers(loader: Any, extras: Extras, around: Surroundings | None) -> Any:
    if extras.device.type == "cpu":
        return torchs_iterator(loader, bool(extras.fuse), around or Surroundings())
    unpinned = settings_of(loader, pin_memory=False)
    inner = on_torchs_workers(unpinned, replace(extras, device=torch.device("cpu")), around)
    return _ToDevice(loader, extras.device, inner)
