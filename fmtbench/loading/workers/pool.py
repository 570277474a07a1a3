"""A pool that calls the methods of one object, the job, in threads or in processes."""

import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from fmtbench.core import buffers, forks
from fmtbench.loading.workers.process import ProcessWorker
from fmtbench.loading.workers.thread import Runner, Task, ThreadWorker

# A thread cannot be killed. One that is stuck for longer than this is left to itself.
_PATIENCE_SECONDS = 5.0

_Worker = ThreadWorker | ProcessWorker


class Workers:
    def __init__(
        self, job: Any, count: int, start_method: str | None = None, needs_main: bool = True
    ) -> None:
        """Threads, or with a `start_method` processes. `needs_main` is `start_worker`'s."""
        self.job, self.start_method = job, start_method if count else None
        # False lets every call run, so that what a worker draws does not depend on a race.
        self.cancels = True
        self._owner, self._workers = os.getpid(), list[_Worker]()
        # For the threads and the caller. Each process has a pool of its own.
        self._memory = buffers.Pool()
        self._messages = buffers.Pool(shared=self.start_method is not None)
        pools = (self._memory, self._messages)
        self.close = weakref.finalize(self, _stop, self._workers, pools, self._owner)
        try:
            for _ in range(count):
                self._workers.append(
                    ThreadWorker(Runner(job), self._memory)
                    if start_method is None
                    else ProcessWorker(Runner(job), self._messages, start_method, needs_main)
                )
            # All forks come before the first thread.
            for worker in self._workers:
                worker.start()
            self._generation = self._messages.lend(8, insist=True).view(np.int64)
            self._generation[0] = 0
            for ready in [
                each.submit(Task("follow", (self._generation,))) for each in self._workers
            ]:
                ready.result()
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def processes(self) -> list[Any]:
        return [each.process for each in self._workers if isinstance(each, ProcessWorker)]

    @property
    def usable(self) -> bool:
        """Not once it is closed, nor in a fork."""
        return self.close.alive and self._owner == os.getpid()

    def submit(self, method: str, *arguments: Any, lane: int | None = None) -> Future[Any]:
        """Calls in one lane go to one worker, in order. Others go to whichever has least to do."""
        if lane is None:
            worker = min(self._workers, key=lambda each: each.backlog)
        else:
            worker = self._workers[lane % len(self._workers)]
        return worker.submit(Task(method, arguments, int(self._generation[0])))

    def call(self, method: str, *arguments: Any) -> Any:
        """In the caller's thread."""
        with forks.openmp_guard(), buffers.lent_by(self._memory):
            return getattr(self.job, method)(*arguments)

    def update(self, changes: Callable[[int], Callable[[Any], Any]]) -> None:
        """Replace each worker's job with what `changes(its number)` makes of it."""
        for done in [w.submit(Task("update", (changes(n),))) for n, w in enumerate(self._workers)]:
            done.result()

    def cancel(self) -> None:
        """The calls that have not begun."""
        if self.usable and self.cancels:
            self._generation[0] += 1


def _stop(workers: list[_Worker], pools: tuple[buffers.Pool, ...], owner: int) -> None:
    if owner != os.getpid():  # A forked copy of another process's pool.
        return
    for worker in workers:
        worker.stop()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for worker in workers:
        worker.join(max(0.1, deadline - time.monotonic()))
    workers.clear()
    for pool in pools:
        pool.clear()
