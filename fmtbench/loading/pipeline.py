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
from itertools import chain, islice, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from fmtbench.core.columns import Array, Columns, offsets_of, put, take
from fmtbench.loading.device import Copier
from fmtbench.loading.job import Done, Job
from fmtbench.loading.plan import Plan
from fmtbench.loading.randomness import Use
from fmtbench.loading.schedule import Schedule, Step
from fmtbench.loading.tuning import Staffing
from fmtbench.loading.workers import Workers

# A copy from memory of up to this size takes about as long as handing it to a thread.
INLINE_BYTES = 4 << 20


@dataclass
class Stats:
    """Counts and waits of the current pass, or of the last one."""

    # Samples that came from the dataset, and samples that went to the caller.
    fresh: int = 0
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


class Pipeline:
    def __init__(self, job: Job, plan: Plan, staffing: Staffing, stats: Stats) -> None:
        self._job, self._plan, self._staffing, self._stats = job, plan, staffing, stats
        self._depth = 2 * staffing.workers + 1
        small = job.dataset.traits.stored_bytes * plan.sizes.max(initial=0) <= INLINE_BYTES
        self._light_fetch = small and not (job.decodes and job.decode_early)
        self._light_finish = not job.runs_user_code and (job.decode_early or not job.decodes)

    def run(self, first: int, copier: Copier | None) -> Generator[Any, None, None]:
        """Yields None once the workers are up, and then each batch from number `first` on."""
        with ExitStack() as stack:
            staffing, schedule = self._staffing, self._plan.schedule
            self._workers = Workers(self._job, staffing.workers, staffing.executor == "process")
            stack.callback(self._workers.close)
            calls = self._loads(first) if schedule is None else self._finishes(schedule, first)
            batches = self._in_order(calls)
            if copier is not None:
                sender = Workers(copier, 1, use_processes=False)
                stack.callback(sender.close)
                batches = self._copied(batches, copier, sender)
            yield None
            yield from batches

    def _loads(self, first: int) -> Iterator[_Call]:
        plan, light = self._plan, self._light_fetch and self._light_finish
        edges = offsets_of(plan.sizes).tolist()
        for number, (start, stop) in enumerate(pairwise(edges[first:]), first):
            self._stats.fresh += stop - start
            arguments = (plan.fetch.indices[start:stop], plan.dice, number)
            inline = light and self._job.dataset.cached
            yield _Call("load", arguments, inline, plan.fetch.lane_at(start))

    def _finishes(self, schedule: Schedule, first: int) -> Iterator[_Call]:
        plan = self._plan
        steps = schedule.steps(plan.sizes, plan.dice.rng(Use.SCHEDULE))
        uses = np.zeros(schedule.count, np.int32)
        for step in islice(steps, first):
            uses[step.positions] += 1
        held = self._through_ring(schedule, steps, uses < schedule.times)
        for number, (indices, columns) in enumerate(held, first):
            yield _Call("finish", (indices, columns, plan.dice, number), self._light_finish)

    def _through_ring(
        self, schedule: Schedule, steps: Iterator[Step], wanted: Array
    ) -> Iterator[tuple[Array, Columns]]:
        """A position's slot is its remainder by the ring's size, free once `oldest` has passed."""
        ring: Columns = {}
        slots, requests = schedule.slots, self._requests(schedule, wanted)
        under_way = deque(islice(requests, self._depth))
        for step in steps:
            needed, room = step.positions.max(), step.oldest + slots
            while under_way:
                positions, future = under_way[0]
                if positions[0] > needed and not (future.done() and positions[-1] < room):
                    break
                under_way.popleft()
                columns = self._wait(future)
                under_way.extend(islice(requests, 1))
                put(ring, slots, positions % slots, columns)
                self._stats.fresh += len(positions)
            yield self._plan.fetch.indices[step.positions], take(ring, step.positions % slots)

    def _requests(self, schedule: Schedule, wanted: Array) -> Iterator[tuple[Array, Future[Done]]]:
        # No request crosses a window's edge, so one that a step needs always has room.
        fetch = self._plan.fetch
        for start, stop in pairwise(np.union1d(fetch.cuts, schedule.edges).tolist()):
            positions = start + np.flatnonzero(wanted[start:stop])
            if len(positions):
                arguments = (fetch.indices[positions], self._plan.dice, start)
                inline = self._light_fetch and self._job.dataset.cached
                yield (
                    positions,
                    self._start(_Call("fetch", arguments, inline, fetch.lane_at(start))),
                )

    def _in_order(self, calls: Iterator[_Call]) -> Iterator[Any]:
        under_way: deque[Future[Done]] = deque()
        for call in chain(calls, [None]):
            if call is None or call.inline:
                while under_way:
                    yield self._wait(under_way.popleft())
                if call is not None:
                    yield self._run_here(call)
            else:
                under_way.append(self._start(call))
                if len(under_way) >= self._depth:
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
        future.set_result(Done(self._run_here(call), 0.0, 0.0))
        return future

    def _run_here(self, call: _Call) -> Any:
        done: Done = getattr(self._job, call.method)(*call.arguments)
        self._stats.storage_wait += done.storage_seconds
        self._stats.decode_wait += done.decode_seconds
        return done.value

    def _wait(self, future: Future[Done]) -> Any:
        """The wait is shared between storage and decoding as the worker's time was."""
        start = perf_counter()
        value, storage, decode = future.result()
        if storage + decode:
            share = (perf_counter() - start) / (storage + decode)
            self._stats.storage_wait += share * storage
            self._stats.decode_wait += share * decode
        return value
