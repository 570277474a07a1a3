"""Keeping a loader's workers from one pass to the next, and renewing them when they are stale."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller
from typing import Any

from fmtbench.core import processes
from fmtbench.dataset.base import close_listeners
from fmtbench.loading.job import Job
from fmtbench.loading.workers.config import WorkerConfig
from fmtbench.loading.workers.pool import Workers


class WorkerKeeper:
    """A process works on a copy of the job, which misses what the program changes afterwards.

    Changes to fmtbench's own objects show in `Job.snapshot`. The user's code may depend on
    anything, so unless `persistent` is true its copy is renewed for each pass: by a new fork, or
    by sending it again to processes that were slow to start.
    """

    def __init__(
        self,
        job: Job,
        configure: Callable[[], WorkerConfig],
        persistent: bool | None,
    ) -> None:
        # What the next new processes are told their seed is.
        self.seed = 0
        self.job, self._configure, self._persistent = job, configure, persistent
        self.config = configure()
        self._idle: Workers | None = None
        self._snapshot: object = None
        # Those that were started last.
        self.processes: list[Any] = []
        close_listeners.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerKeeper, (self.job, self._configure, self._persistent)

    @contextmanager
    def workers(self) -> Iterator[Workers]:
        """For one pass. A second pass that is open at the same time gets workers of its own."""
        workers, snapshot = self._current()
        try:
            yield workers
        except GeneratorExit:
            workers.cancel()
            self._keep(workers, snapshot, finished=False)
            raise
        except BaseException:
            workers.close()
            raise
        self._keep(workers, snapshot, finished=True)

    @property
    def _may_change_unseen(self) -> bool:
        return self.job.runs_user_code and not self._persistent

    def _current(self) -> tuple[Workers, object]:
        idle, self._idle, snapshot = self._idle, None, self.job.snapshot()
        if idle is not None and idle.usable:
            fresh = snapshot == self._snapshot and not self._may_change_unseen
            try:
                if fresh or idle.start_method is None or self._sent_again(idle):
                    return idle, snapshot
            except BaseException:
                idle.close()
                raise
            idle.close()
        # Afresh, since a dataset in a bucket cannot fork once this process has read from one.
        self.config = self._configure()
        return self._started(self.config), snapshot

    def _started(self, config: WorkerConfig) -> Workers:
        if config.executor != "process":
            return Workers(self.job, config.workers)
        method = processes.start_method(self.job.dataset.forkable, config.start_method)
        workers = Workers(self.job, config.workers, method, self.job.runs_user_code)
        workers.cancels, self.processes = not config.in_turn, workers.processes
        try:
            workers.update(partial(methodcaller, "in_worker", count=len(workers), seed=self.seed))
        except BaseException:
            workers.close()
            raise
        return workers

    def _sent_again(self, workers: Workers) -> bool:
        if workers.start_method == "fork":
            return False
        try:
            copies = [bytes(ForkingPickler.dumps(self.job)) for _ in range(len(workers))]
        except Exception:  # Locks and shared values travel only to a process that is starting.
            return False
        count, seed = len(workers), self.seed
        workers.update(lambda number: partial(_unpickled, copies[number], number, count, seed))
        return True

    def _keep(self, workers: Workers, snapshot: object, finished: bool) -> None:
        slow_to_start = workers.start_method not in (None, "fork")
        worth_it = not self._may_change_unseen or (slow_to_start and finished)
        if worth_it and self._persistent is not False and self._idle is None:
            self._idle, self._snapshot = workers, snapshot
        else:
            workers.close()

    def dataset_closed(self) -> None:
        """Idle processes would keep its files open."""
        if self._idle is not None and self.job.snapshot() != self._snapshot:
            self.close()

    def close(self) -> None:
        idle, self._idle = self._idle, None
        if idle is not None:
            idle.close()


def _unpickled(data: bytes, number: int, count: int, seed: int, stale: Job) -> Any:
    return pickle.loads(data).in_worker(number, count, seed)
