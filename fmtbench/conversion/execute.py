"""Running the unfinished shards of some plans, on local workers or on any executor."""

import errno
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from fmtbench.conversion.plan import Plan
from fmtbench.conversion.shard import Finished
from fmtbench.core import processes
from fmtbench.core.columns import Array
from fmtbench.core.errors import Error, StorageError, UsageError, WorkerError, blame_machine, cause
from fmtbench.core.urls import Place
from fmtbench.loading.workers.pool import Workers
from fmtbench.storage.stores import store_at

# Called with the number of samples done and the number in all.
Progress = Callable[[int, int], None]
_GRACE_SECONDS = 5


class Task(Protocol):
    @property
    def plan(self) -> Plan: ...

    def write(self, progress: Callable[[int], None]) -> Finished: ...


# From a plan, the number of a shard, and how many threads it may use.
MakeTask = Callable[[Plan, int, int], Task]


def write_shard(shard: Task, progress: Callable[[int], None] = lambda count: None) -> Finished:
    """The task, wherever it runs."""
    try:
        return shard.write(progress)
    except Error:
        raise
    except Exception as error:  # Each library reports a full disk in its own way.
        if not isinstance(error, OSError):
            blame_machine(error, f"write to {shard.plan.out}")
        raise write_failed(shard.plan.out, error) from error


def write_failed(out: Place, error: Exception) -> StorageError:
    reason = cause(error)
    with suppress(OSError):
        # LMDB calls a write that was cut short an input/output error.
        if store_at(out).free_bytes() < 1 << 20:
            reason = os.strerror(errno.ENOSPC)
    return StorageError(
        f"Cannot write to {out}: {reason}. Free some space or mend the cause, "
        "then run the same command with --resume."
    )


@dataclass
class _Job:
    """Local workers are threads or forks, so they share `done` and need no plan to be pickled."""

    tasks: list[tuple[Plan, int]]
    make: MakeTask
    threads: int = 1
    done: Array = field(init=False)
    stopped: bool = False

    def __post_init__(self) -> None:
        self.done = np.frombuffer(mmap.mmap(-1, 8 * len(self.tasks)), np.int64)

    def shard(self, task: int) -> Task:
        return self.make(*self.tasks[task], self.threads)

    def write(self, task: int) -> Finished:
        def progress(count: int) -> None:
            if self.stopped:
                raise Error("The conversion was stopped.")
            self.done[task] = count

        return write_shard(self.shard(task), progress)


# Starts a task by its number, and how many may be under way.
_Runner = tuple[Callable[[int], Future[Finished]], int]


@contextmanager
def _locally(job: _Job, workers: int) -> Iterator[_Runner]:
    plans, count = [plan for plan, _ in job.tasks], min(workers, len(job.tasks))
    # Workers that have no shard of their own decode for those that have.
    shareable = all(plan.source.thread_safe for plan in plans)
    job.threads = -(-workers // count) if shareable else 1
    for plan in plans:
        plan.source.make_ready()
    forks = processes.can_fork() and plans[0].source.forkable and store_at(plans[0].out).forkable
    with closing(
        Workers(job, count if forks or shareable else 1, "fork" if forks else None)
    ) as pool:
        yield lambda task: pool.submit("write", task), len(pool)


@contextmanager
def _elsewhere(job: _Job, executor: Executor) -> Iterator[_Runner]:
    for source in (plan.source for plan, _ in job.tasks if not plan.source.portable):
        raise UsageError(
            f"{source.name} has no byte ranges to read by, so it cannot be shared out. "
            "Convert it without a scheduler or an executor."
        )
    yield lambda task: executor.submit(write_shard, job.shard(task)), len(job.tasks)


def execute(
    plans: Sequence[Plan], workers: int | Executor, make: MakeTask, progress: Progress
) -> None:
    tasks = [(plan, number) for plan in plans for number in plan.unfinished()]
    total = sum(len(plan.source) for plan in plans)
    earlier = total - sum(len(plan.shards[number]) for plan, number in tasks)
    progress(earlier, total)
    if not tasks:
        return
    job = _Job(tasks, make)
    waiting, running = list(reversed(range(len(tasks)))), dict[Future[Finished], int]()
    runner = _elsewhere(job, workers) if isinstance(workers, Executor) else _locally(job, workers)
    with runner as (start, room):
        try:
            while waiting or running:
                while waiting and len(running) < room:
                    task = waiting.pop()
                    running[start(task)] = task
                for future in wait(running, 0.1, FIRST_COMPLETED).done:
                    plan, number = tasks[task := running.pop(future)]
                    plan.accept(number, *_result(future))
                    job.done[task] = len(plan.shards[number])
                progress(earlier + int(job.done.sum()), total)
        except Error:
            # An executor cannot stop a task, which would write into what is about to be removed.
            if isinstance(workers, Executor):
                wait(running, _GRACE_SECONDS)
            raise
        finally:
            job.stopped = True
            for future in running if isinstance(workers, Executor) else ():
                future.cancel()


def _result(future: Future[Finished]) -> Finished:
    try:
        return future.result()
    except Error:
        raise
    except Exception as error:
        raise WorkerError(
            f"A shard's task failed: {type(error).__name__}: {cause(error)}. Check that the "
            "workers have this version of fmtbench, then run the same command with --resume."
        ) from error


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise UsageError(
            "--scheduler needs Dask. Install fmtbench with its extra: .[cluster]"
        ) from error
    try:
        client = Client(address, timeout=10, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise WorkerError(
            f"Cannot reach a Dask scheduler at {address}. Start one with `dask scheduler`."
        ) from error
    with client:
        yield client.get_executor(pure=False)  # type: ignore[no-untyped-call]
