"""What a worker does with a task, and a worker that is a thread."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from fmtbench.core import buffers, forks
from fmtbench.core.columns import Array


class Task(NamedTuple):
    """A call of one of the job's methods, or with no `generation`, of one of the runner's."""

    method: str
    arguments: tuple[Any, ...]
    generation: int | None = None


class Runner:
    """Each worker has one. It skips the tasks of a generation that has been cancelled."""

    def __init__(self, job: Any) -> None:
        self._job = job
        self._generation = np.zeros(1, np.int64)

    def run(self, task: Task) -> Any:
        if task.generation is None:
            return getattr(self, task.method)(*task.arguments)
        if task.generation < self._generation[0]:
            raise CancelledError
        return getattr(self._job, task.method)(*task.arguments)

    def follow(self, generation: Array) -> None:
        """`generation` is memory that the pool writes to."""
        self._generation = generation

    def update(self, change: Callable[[Any], Any]) -> None:
        self._job = change(self._job)


class ThreadWorker(threading.Thread):
    def __init__(self, runner: Runner, memory: buffers.Pool) -> None:
        super().__init__(name="fmtbench-worker", daemon=True)
        self._runner, self._memory = runner, memory
        self._queue: SimpleQueue[tuple[Future[Any], Task] | None] = SimpleQueue()
        self._submitted = self._finished = 0
        self._ending = False

    @property
    def backlog(self) -> int:
        return self._submitted - self._finished

    def submit(self, task: Task) -> Future[Any]:
        future: Future[Any] = Future()
        self._submitted += 1
        self._queue.put((future, task))
        return future

    def run(self) -> None:
        # Or each worker would start a whole team of OpenMP threads.
        with forks.single_threaded(), buffers.lent_by(self._memory):
            while (item := self._queue.get()) and not self._ending:
                self._perform(*item)
                del item

    def _perform(self, future: Future[Any], task: Task) -> None:
        try:
            result = self._runner.run(task)
        except BaseException as error:
            self._finished += 1
            future.set_exception(error)
        else:
            self._finished += 1
            future.set_result(result)

    def stop(self) -> None:
        self._ending = True
        self._queue.put(None)

    def join(self, timeout: float | None = None) -> None:
        if self.is_alive() and self is not threading.current_thread():
            super().join(timeout)


def in_worker_thread() -> bool:
    return isinstance(threading.current_thread(), ThreadWorker)
