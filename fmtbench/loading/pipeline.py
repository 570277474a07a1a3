"""One pass over a plan: fetch, ring, finish.

There is no thread in charge. Each stage is a generator in the caller's thread that keeps a few
calls under way in the workers and takes their results in order, so an error surfaces in the
caller, and closing the generator stops everything.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import islice, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.loading.job import Done, Job
from fmtbench.loading.notice import Notice
from fmtbench.loading.order.plan import Plan
from fmtbench.loading.order.seeds import Seeds
from fmtbench.loading.reuse.ring import Ring
from fmtbench.loading.reuse.schedule import Schedule, Step
from fmtbench.loading.workers.config import WorkerConfig, batches_in_a_call
from fmtbench.loading.workers.pool import Workers
from fmtbench.transforms.batching import Deferral

# A copy from memory of up to this size takes about as long as handing it to a thread.
INLINE_BYTES = 4 << 20
# A batch is light if it takes less than this. After a run of those, only a few are still timed.
_LIGHT_SECONDS, _LIGHT_RUN, _CHECKED_EVERY = 0.002, 4, 64
_TOGETHER = "together"


@dataclass
class Stats:
    """Counts and waits of the current pass, or of the last one.

    Attributes:
        fresh: Samples that came from storage.
        cached: Samples that came from `cache` or `preload`.
        delivered: Samples that were handed to the caller.
        storage_wait: Seconds for which reading kept the caller waiting.
        decode_wait: The same for decoding, transforming and collating.
        copy_wait: The same for the copy to the device.
    """

    fresh: int = 0
    cached: int = 0
    delivered: int = 0
    storage_wait: float = 0.0
    decode_wait: float = 0.0
    copy_wait: float = 0.0


class _Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    inline: bool
    lane: int | None = None

    def cut_into(self, steps: list[Step]) -> "_Call":
        """One that gives a list of these batches, where this would give them as one."""
        if len(steps) == 1:
            return self
        sizes = [len(step.positions) for step in steps]
        return _Call(_TOGETHER, (sizes, self.method, *self.arguments), self.inline, self.lane)


def _requests(cuts: Array, uses: Array) -> Iterator[Array]:
    for start, stop in pairwise(cuts.tolist()):
        positions = start + np.flatnonzero(uses[start:stop])
        if len(positions):
            yield positions


def _positions(steps: list[Step]) -> Array:
    return np.concatenate([step.positions for step in steps])


def _each(value: Any, several: bool) -> list[Any]:
    return value if several else [value]


class Pipeline:
    def __init__(
        self,
        workers: Workers,
        config: WorkerConfig,
        stats: Stats,
        ring: Ring,
        notice: Notice,
        deferral: Callable[[], Deferral | None],
    ) -> None:
        self._notice, self._deferral = notice, deferral
        self._under_way: deque[tuple[Future[Done], bool]] = deque()
        self._workers, self._config, self._stats, self._ring = workers, config, stats, ring
        self._job: Job = workers.job
        self._depth = config.prefetch * len(workers) + 1

    def planned(self, plan: Plan, first: int) -> Iterator[Any]:
        """The plan's batches, from number `first` on."""
        # With one use of each sample, the ring only saves requests, and memory needs none.
        once = plan.schedule and plan.schedule.times == 1 and plan.pairing is None
        if plan.schedule is None or (once and self._job.dataset.in_memory()):
            return self.direct(plan, first)
        return self._through_ring(plan, plan.schedule, first)

    def direct(self, plan: Plan, first: int) -> Iterator[Any]:
        """The same with no ring, so that a sample is read for each use."""
        return self._in_order(self._loads(plan, first))

    def is_ready(self) -> bool:
        """False while a worker is still making the next batch, or has failed to."""
        upcoming = self._under_way[0][0] if self._under_way else None
        return upcoming is None or (upcoming.done() and upcoming.exception() is None)

    def sampled(self, batches: Iterable[Any], seeds: Seeds) -> Iterator[Any]:
        """A batch for each set of keys, which are asked for only as they are needed."""
        alone = not len(self._workers)
        if alone and self._job.maker.reads_for_itself:
            return self._in_caller(batches, seeds)
        return self._in_order(
            _Call("load", (keys, seeds, number, self._deferral()), alone, self._turn(number))
            for number, keys in enumerate(batches)
        )

    def _in_caller(self, batches: Iterable[Any], seeds: Seeds) -> Iterator[Any]:
        """Tensors in memory take less time than is spent around a batch, so that is left out."""
        bare_batch, light = self._job.maker.bare_batch, 0
        for number, keys in enumerate(batches):
            if light >= _LIGHT_RUN and number % _CHECKED_EVERY:
                yield bare_batch(keys)
                continue
            done = self._workers.call("load", keys, seeds, number, self._deferral())
            light = 0 if done.transformed or done.decode_seconds > _LIGHT_SECONDS else light + 1
            yield self._account(done, 1.0)

    def _turn(self, number: int) -> int | None:
        return number if self._config.in_turn else None

    def _batch_bytes(self, plan: Plan) -> float:
        return self._job.dataset.traits.stored_bytes * int(plan.sizes.max(initial=0))

    def _fetches_lightly(self, plan: Plan) -> bool:
        small = self._batch_bytes(plan) <= INLINE_BYTES
        return small and not self._job.fetch_computes and self._job.cache is None

    def _grouped(
        self, plan: Plan, steps: Iterator[Step], first: int, most: Callable[[], int]
    ) -> Iterator[tuple[int, list[Step]]]:
        """The steps that share a call, with the number of the first."""
        number = first
        for step in steps:
            # Short calls at both ends bring the first batch soon, and let the workers end together.
            nearer_end = min(number - first + self._depth, len(plan.sizes) - number)
            count = min(most(), nearer_end // self._depth)
            group = [step, *islice(steps, max(1, count) - 1)]
            yield number, group
            number += len(group)

    def _loads(self, plan: Plan, first: int) -> Iterator[_Call]:
        job = self._job
        light = self._fetches_lightly(plan) and not (job.finish_computes or job.works_on_samples)
        # Remote reads must overlap, which the workers do only with a call each.
        most = self._most_together(plan) if job.dataset.traits.local else 1

        def count() -> int:
            return most if not light or job.dataset.cached else 1

        for number, steps in self._grouped(plan, plan.steps(first), first, count):
            indices = plan.fetch.indices[_positions(steps)]
            arguments = (indices, plan.seeds, number, self._deferral())
            lane = plan.fetch.lane_at(steps[0].positions[0], self._turn(number))
            yield _Call("load", arguments, light and job.dataset.cached, lane).cut_into(steps)

    def _most_together(self, plan: Plan) -> int:
        return batches_in_a_call(self._job, int(plan.sizes.max(initial=0)))

    def _through_ring(self, plan: Plan, schedule: Schedule, first: int) -> Iterator[Any]:
        ring = self._ring
        # Workers may still be reading these, so their slots are not free yet.
        finishing: deque[Step] = deque()
        # The batches under way must lie within the windows that the ring has to spare for them.
        spare = schedule.spread * (self._depth - 1) // self._depth
        most = min(self._most_together(plan), spare) if self._job.finish_computes else 1

        def filled() -> Iterator[Step]:
            for step in self._filled(plan, schedule, first, finishing):
                finishing.append(step)
                yield step

        def finishes() -> Iterator[_Call]:
            for number, steps in self._grouped(plan, filled(), first, lambda: most):
                positions, inline = _positions(steps), not self._job.finish_computes
                indices, rows = plan.fetch.indices[positions], ring.rows(positions)
                arguments = (indices, rows, plan.seeds, number, self._deferral())
                yield _Call("finish", arguments, inline, self._turn(number)).cut_into(steps)

        for batch in self._in_order(finishes()):
            ring.release(finishing.popleft().positions)
            yield batch
        ring.end()

    def _filled(
        self, plan: Plan, schedule: Schedule, first: int, finishing: deque[Step]
    ) -> Iterator[Step]:
        """Each step, once its samples are in the ring."""
        ring, slots, light = self._ring, schedule.slots, self._fetches_lightly(plan)
        uses = plan.uses(first)
        # A request that a step needs must have room. Only long ones have to be cut for that.
        cuts = np.append(plan.fetch.cuts, schedule.count)
        if slots + np.diff(cuts).max() > schedule.capacity:
            cuts = np.union1d(cuts, schedule.edges)
        # There are also reads under way, and the windows that unfinished batches still read.
        size = min(schedule.capacity, slots + self._depth * int(np.diff(cuts).max()))
        size = min(schedule.count, size + (self._depth - 1) * schedule.window)
        shared = self._workers.start_method is not None
        ring.begin(schedule.count, size, self._job.fetched_layouts(), shared)
        ring.lay_out(self._job.fetched_lengths(plan.fetch.indices), size, shared)
        requests = _requests(cuts, uses)
        upcoming = next(requests, None)
        under_way: deque[tuple[Array, Future[Done]]] = deque()
        for step in plan.steps(first):
            ring.expire((finishing[0] if finishing else step).oldest)
            needed = step.positions.max()
            # The next window goes in as it arrives, so that a slow caller finds it there. More
            # would let quick storage fill the whole ring while the first batch waits.
            welcome = min(step.oldest + slots, step.end + schedule.window)
            while True:
                while upcoming is not None and len(under_way) < self._depth:
                    # There is room where samples have left, by their age or by their last use.
                    taken = ring.held + len(upcoming)
                    if min(upcoming[-1] - step.oldest, taken) >= schedule.capacity or taken > size:
                        break
                    if upcoming[0] > needed and not ring.has_room(upcoming):
                        break
                    under_way.append((upcoming, self._fill(plan, upcoming, uses, light)))
                    upcoming = next(requests, None)
                if not under_way:
                    break
                positions, future = under_way[0]
                early = len(self._workers) and future.done() and positions[-1] < welcome
                if positions[0] > needed and not early:
                    break
                under_way.popleft()
                ring.add(positions, self._wait(future))
            assert upcoming is None or upcoming[0] > needed
            yield step
        # No batch takes these, but nothing may write to a ring that the next pass will use.
        for _, future in under_way:
            future.exception()

    def _fill(self, plan: Plan, positions: Array, uses: Array, light: bool) -> Future[Done]:
        fetch, start = plan.fetch, int(positions[0])
        rows = self._ring.reserve(positions, uses[positions])
        arguments = (fetch.indices[positions], rows, plan.seeds, start)
        inline = light and self._job.dataset.cached
        return self._start(_Call("fill", arguments, inline, fetch.lane_at(start)))

    def _in_order(self, calls: Iterator[_Call]) -> Iterator[Any]:
        under_way = self._under_way

        def until(left: int) -> Iterator[Any]:
            while len(under_way) > left:
                several = under_way[0][1]
                yield from _each(self._wait(under_way.popleft()[0]), several)

        for call in calls:
            if call.inline:
                yield from until(0) if under_way else ()
                yield from _each(self._run_here(call), call.method == _TOGETHER)
            else:
                under_way.append((self._start(call), call.method == _TOGETHER))
                yield from until(self._depth - 1)
        yield from until(0)

    def _start(self, call: _Call) -> Future[Done]:
        if len(self._workers) and not call.inline:
            return self._workers.submit(call.method, *call.arguments, lane=call.lane)
        future: Future[Done] = Future()
        future.set_result(Done(self._run_here(call)))
        return future

    def _run_here(self, call: _Call) -> Any:
        return self._account(self._workers.call(call.method, *call.arguments), 1.0)

    def _wait(self, future: Future[Done]) -> Any:
        """The wait is shared between storage and decoding as the worker's time was."""
        start = perf_counter()
        timeout = self._config.timeout
        if timeout and not wait([future], timeout).done:
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
        done = future.result()
        worked = done.storage_seconds + done.decode_seconds
        return self._account(done, (perf_counter() - start) / worked if worked else 0.0)

    def _account(self, done: Done, waited_share: float) -> Any:
        stats = self._stats
        self._notice.add(done)
        stats.fresh += done.fresh
        stats.cached += done.cached
        stats.storage_wait += waited_share * done.storage_seconds
        stats.decode_wait += waited_share * done.decode_seconds
        return done.value
