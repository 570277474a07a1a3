"""Running the unfinished shards of some plans on local workers."""

import errno
import mmap
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fmtbench.conversion.plan import Plan
from fmtbench.conversion.prepare import ShapeVariesError
from fmtbench.core import processes
from fmtbench.core.columns import Array
from fmtbench.core.errors import Error, StorageError, cause
from fmtbench.loading.workers import Workers

# Called with the number of samples done and the number in all.
Progress = Callable[[int, int], None]


@dataclass
class _Job:
    """Workers are threads or forks, so they share `done` and need no plan to be pickled."""

    tasks: list[tuple[Plan, int]]
    skip_errors: bool
    threads: int
    done: Array = field(init=False)
    stopped: bool = False

    def __post_init__(self) -> None:
        self.done = np.frombuffer(mmap.mmap(-1, 8 * len(self.tasks)), np.int64)

    def write(self, task: int) -> None:
        def progress(count: int) -> None:
            if self.stopped:
                raise Error("The conversion was stopped.")
            self.done[task] = count

        plan, number = self.tasks[task]
        try:
            plan.shard(number, self.skip_errors, self.threads).write(progress)
        except ShapeVariesError as error:
            raise ShapeVariesError(error.args[0], plan.staged) from None
        except Error:
            raise
        except Exception as error:  # Each library reports a full disk in its own way.
            raise write_failed(plan.out, error) from error
        progress(len(plan.shards[number]))


def write_failed(out: Path, error: Exception) -> StorageError:
    reason = cause(error)
    with suppress(OSError):
        # LMDB calls a write that was cut short an input/output error.
        if shutil.disk_usage(out).free < 1 << 20:
            reason = os.strerror(errno.ENOSPC)
    return StorageError(
        f"Cannot write to {out}: {reason}. Free some space or mend the cause, "
        "then run the same command with --resume."
    )


def execute(plans: Sequence[Plan], workers: int, skip_errors: bool, progress: Progress) -> None:
    tasks = [(plan, number) for plan in plans for number in plan.unfinished()]
    total = sum(len(plan.source) for plan in plans)
    earlier = total - sum(len(plan.shards[number]) for plan, number in tasks)
    progress(earlier, total)
    if not tasks:
        return
    count = min(workers, len(tasks))
    # Workers that have no shard of their own decode for those that have.
    shareable = all(plan.source.thread_safe for plan in plans)
    job = _Job(tasks, skip_errors, -(-workers // count) if shareable else 1)
    forks = processes.can_fork()
    waiting, running = list(reversed(range(len(tasks)))), set[Future[None]]()
    with closing(Workers(job, count if forks or shareable else 1, forks)) as pool:
        try:
            while waiting or running:
                while waiting and len(running) < len(pool):
                    running.add(pool.submit("write", waiting.pop()))
                finished, running = wait(running, 0.1, FIRST_COMPLETED)
                for future in finished:
                    future.result()
                progress(earlier + int(job.done.sum()), total)
        finally:
            job.stopped = True
