"""What runs a pass for any loader: its workers, its ring, and the copy to the device."""

import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial
from operator import methodcaller
from typing import Any

from fmtbench.loading.device import Copier, copied
from fmtbench.loading.notice import Notice
from fmtbench.loading.order.plan import Plan
from fmtbench.loading.pipeline import Pipeline, Stats
from fmtbench.loading.placement import Finisher, Placement
from fmtbench.loading.reuse.ring import Ring
from fmtbench.loading.workers.keeper import WorkerKeeper
from fmtbench.loading.workers.pool import Workers


class Engine:
    def __init__(
        self,
        keeper: WorkerKeeper,
        copier: Callable[[], Copier | None],
        notice: Notice | None = None,
        placement: Placement | None = None,
    ) -> None:
        self._notice, self._placement = notice or Notice(), placement
        self.keeper, self._copier = keeper, copier
        self._idle_ring: Ring | None = None
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def open(self, batches: Callable[[Workers], Iterator[Any]]) -> Generator[Any, None, None]:
        """A pass, whose workers start now. `batches` is called when the first one is asked for."""

        def with_workers() -> Generator[Any, None, None]:
            with self.keeper.workers() as workers:
                yield None
                yield from batches(workers)

        opened = with_workers()
        next(opened)
        return self.closing(opened)

    def closing(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """A pass that `close` will end."""
        self._passes.add(batches)
        return batches

    def run(
        self,
        workers: Workers,
        feed: Callable[[Pipeline], Iterator[Any]],
        stats: Stats,
        read_ahead: bool,
    ) -> Generator[Any, None, None]:
        """The batches that `feed` asks of a pipeline, on the device."""
        ring, self._idle_ring = self._idle_ring or Ring(), None
        workers.cancel()
        workers.job = job = self.keeper.job.for_pass(read_ahead)
        change = methodcaller("for_pass", read_ahead) if workers.start_method else lambda _: job
        workers.update(lambda number: change)
        placement, copier = self._placement, self._copier()
        if copier and placement and placement.deferral is not None:
            copier = Finisher(copier, placement)
        deferral = partial(getattr, placement, "deferral", None)
        pipeline = Pipeline(workers, self.keeper.config, stats, ring, self._notice, deferral)
        batches = feed(pipeline)
        yield from batches if copier is None else copied(batches, copier, stats, pipeline.is_ready)
        # Not after a pass that was left early, whose last reads may still write to it.
        self._idle_ring = ring

    def run_plan(
        self,
        workers: Workers,
        plan: Plan,
        first: int,
        stats: Stats,
        scattered: bool,
        ring: bool = True,
    ) -> Generator[Any, None, None]:
        """From batch `first` on. A `scattered` pass reads ahead, if it takes most samples."""
        left = 1 - first / max(1, len(plan.sizes))
        most = left * len(plan.fetch.indices) > len(self.keeper.job.dataset) / 2
        feed = methodcaller("planned" if ring else "direct", plan, first)
        return self.run(workers, feed, stats, scattered and most)

    def close(self) -> None:
        for batches in list(self._passes):
            batches.close()
        self.keeper.close()
        self._idle_ring = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for a rank that is spawned, has no pass and no workers yet."""
        return Engine, (self.keeper, self._copier, None, self._placement)
