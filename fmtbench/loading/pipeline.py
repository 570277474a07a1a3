"""One pass over a plan: fetch, ring, finish, copy.

There is no thread in charge. Each stage is a generator in the caller's thread that keeps a few
calls under way in the workers and takes their results in order, so an error surfaces in the
caller, and closing the generator stops everything.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from fmtbench.core.columns import Array, Columns
from fmtbench.loading.collate import unshared
from fmtbench.loading.device import Copier
from fmtbench.loading.job import Done, Job
from fmtbench.loading.plan import Plan
from fmtbench.loading.ring import Ring
from fmtbench.loading.schedule import Schedule
from fmtbench.loading.tuning import Staffing
from fmtbench.loading.workers import Workers

# A copy from memory of up to this size takes about as long as handing it to a thread.
INLINE_BYTES = 4 << 20


@dataclass
class Stats:
    """Counts and waits of the current pass, or of the last one."""

    # Samples that came from storage, that came from `cache` or `preload`, and that were delivered.
    fresh: int = 0
    cached: int = 0
    delivered: int = 0
    # Seconds for which the caller was kept waiting, by cause.
    storage_wait: float = 0.0
    decode_wait: float = 0.0
    copy_wait: float = 0.0


class _Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    inline: bool
    lane: int | None = None


def _requests(cuts: Array, uses: Array) -> Iterator[Array]:
    for start, stop in pairwise(cuts.tolist()):
        positions = start + np.flatnonzero(uses[start:stop])
        if len(positions):
            yield positions


class Pipeline:
    def __init__(
        self, job: Job, plan: Plan, staffing: Staffing, stats: Stats, ring: Ring | None = None
    ) -> None:
        self._ring = ring or Ring()
        self._job, self._plan, self._staffing, self._stats = job, plan, staffing, stats
        self._depth = 2 * staffing.workers + 1
        small = job.dataset.traits.stored_bytes * plan.sizes.max(initial=0) <= INLINE_BYTES
        self._light_fetch = small and not job.fetch_computes and job.cache is None

    def run(self, first: int, copier: Copier | None) -> Generator[Any, None, None]:
        """Yields None once the workers are up, and then each batch from number `first` on."""
        with ExitStack() as stack:
            staffing, schedule = self._staffing, self._plan.schedule
            self._workers = Workers(
                self._job,
                staffing.workers,
                staffing.executor == "process",
                self._job.dataset.forkable,
            )
            stack.callback(self._workers.close)
            stack.callback(self._ring.end)
            calls = self._loads(first) if schedule is None else self._finishes(schedule, first)
            batches = self._in_order(calls)
            if copier is not None:
                sender = Workers(copier, 1, use_processes=False)
                stack.callback(sender.close)
                batches = self._copied(batches, copier, sender)
            yield None
            yield from batches

    def _loads(self, first: int) -> Iterator[_Call]:
        plan, light = self._plan, self._light_fetch and not self._job.finish_computes
        for number, step in enumerate(plan.steps(first), first):
            arguments = (plan.fetch.indices[step.positions], plan.dice, number)
            inline = light and self._job.dataset.cached
            yield _Call("load", arguments, inline, plan.fetch.lane_at(step.positions[0]))

    def _finishes(self, schedule: Schedule, first: int) -> Iterator[_Call]:
        for number, (indices, columns) in enumerate(self._through_ring(schedule, first), first):
            # The ring's objects will be used again, and a transform might change them in place.
            if self._job.runs_user_code:
                columns = {name: unshared(column) for name, column in columns.items()}
            arguments = (indices, columns, self._plan.dice, number)
            yield _Call("finish", arguments, inline=not self._job.finish_computes)

    def _through_ring(self, schedule: Schedule, first: int) -> Iterator[tuple[Array, Columns]]:
        fetch, uses, slots = self._plan.fetch, self._plan.uses(first), schedule.slots
        # A request that a step needs must have room. Only long ones have to be cut for that.
        cuts = np.append(fetch.cuts, schedule.count)
        overhang = int(np.diff(cuts).max())
        if slots + overhang > schedule.capacity:
            cuts, overhang = np.union1d(cuts, schedule.edges), 0
        ring, requests = self._ring, _requests(cuts, uses)
        ring.begin(slots + overhang, self._job.varying)
        upcoming = next(requests, None)
        under_way: deque[tuple[Array, Future[Done]]] = deque()
        for step in self._plan.steps(first):
            needed = step.positions.max()
            # The next window goes in as it arrives, so that a slow caller finds it there. More
            # would let quick storage fill the whole ring while the first batch waits.
            welcome = min(step.oldest + slots, step.end + schedule.window)
            while True:
                while upcoming is not None and len(under_way) < self._depth:
                    # There is room where samples have left, by their age or by their last use.
                    taken = ring.most_held + sum(len(positions) for positions, _ in under_way)
                    if min(upcoming[-1] - step.oldest, taken + len(upcoming)) >= schedule.capacity:
                        break
                    under_way.append((upcoming, self._fetch(upcoming)))
                    upcoming = next(requests, None)
                if not under_way:
                    break
                positions, future = under_way[0]
                early = len(self._workers) and future.done() and positions[-1] < welcome
                if positions[0] > needed and not early:
                    break
                under_way.popleft()
                ring.add(positions, self._wait(future), uses[positions])
            yield fetch.indices[step.positions], ring.take(step.positions)

    def _fetch(self, positions: Array) -> Future[Done]:
        fetch, start = self._plan.fetch, int(positions[0])
        inline = self._light_fetch and self._job.dataset.cached
        arguments = (fetch.indices[positions], self._plan.dice, start)
        return self._start(_Call("fetch", arguments, inline, fetch.lane_at(start)))

    def _in_order(self, calls: Iterator[_Call]) -> Iterator[Any]:
        under_way: deque[Future[Done]] = deque()
        for call in calls:
            if call.inline:
                while under_way:
                    yield self._wait(under_way.popleft())
                yield self._run_here(call)
            else:
                under_way.append(self._start(call))
                if len(under_way) >= self._depth:
                    yield self._wait(under_way.popleft())
        while under_way:
            yield self._wait(under_way.popleft())

    def _copied(self, batches: Iterator[Any], copier: Copier, sender: Workers) -> Iterator[Any]:
        sending = (sender.submit("send", batch) for batch in batches)
        under_way = deque(islice(sending, 1))
        while under_way:
            under_way.extend(islice(sending, 1))
            start = perf_counter()
            batch = copier.receive(under_way.popleft().result())
            self._stats.copy_wait += perf_counter() - start
            yield batch

    def _start(self, call: _Call) -> Future[Done]:
        if len(self._workers) and not call.inline:
            return self._workers.submit(call.method, *call.arguments, lane=call.lane)
        future: Future[Done] = Future()
        future.set_result(Done(self._run_here(call)))
        return future

    def _run_here(self, call: _Call) -> Any:
        return self._account(getattr(self._job, call.method)(*call.arguments), 1.0)

    def _wait(self, future: Future[Done]) -> Any:
        """The wait is shared between storage and decoding as the worker's time was."""
        start = perf_counter()
        done = future.result()
        worked = done.storage_seconds + done.decode_seconds
        return self._account(done, (perf_counter() - start) / worked if worked else 0.0)

    def _account(self, done: Done, waited_share: float) -> Any:
        stats = self._stats
        stats.fresh += done.fresh
        stats.cached += done.cached
        stats.storage_wait += waited_share * done.storage_seconds
        stats.decode_wait += waited_share * done.decode_seconds
        return done.value
