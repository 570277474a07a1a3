"""Timing one epoch of a loader."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

from fmtbench.bench.trial.baseline import BaselineLoader
from fmtbench.core.columns import Array
from fmtbench.loading.device import synchronize
from fmtbench.loading.loader import Loader

_MEMORY_CHECKS = 6


@dataclass
class Epoch:
    start: float = 0.0
    # When each batch came, and when the step on the last one ended.
    arrivals: list[float] = field(default_factory=list)
    end: float = 0.0
    step_seconds: float = 0.0
    cpu_seconds: float = 0.0
    memory_bytes: int = 0
    indices: list[Array] = field(default_factory=list)
    # A few whole batches. More would change how memory is allocated, and with it the speed.
    kept: list[Any] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.end - self.start


def time_epoch(
    loader: Loader | BaselineLoader, step_time: float | None, ready: Callable[[], None]
) -> Epoch:
    """`step_time` puts a simulated accelerator behind the loader. `ready` precedes any read."""
    epoch, indices, last, keep = Epoch(), [], len(loader) - 1, 0
    synchronize(loader.device)
    cpu, forked_at = _cpu_seconds(), private_bytes(psutil.Process())
    # DataLoader begins to read as soon as its workers are up, and Loader only when it is asked.
    if isinstance(loader, BaselineLoader):
        ready()
    batches = iter(loader)
    # What this function holds is not the loader's memory. From processes it is shared memory.
    workers, ours, held, every = _workers(), psutil.Process(), 0, max(1, last // _MEMORY_CHECKS)
    if isinstance(loader, Loader):
        ready()
    epoch.start = perf_counter()
    for number, batch in enumerate(batches):
        if number >= last:
            synchronize(loader.device)
        epoch.arrivals.append(perf_counter())
        if step_time:
            time.sleep(step_time)
            epoch.step_seconds += perf_counter() - epoch.arrivals[-1]
        epoch.end = perf_counter()
        indices.append(batch["index"])
        if number % every == 0:
            grown = sum(max(0, private_bytes(worker) - forked_at) for worker in workers)
            private = private_bytes(ours) + grown - (0 if workers else held)
            epoch.memory_bytes = max(epoch.memory_bytes, private)
        if number in (keep, last):
            epoch.kept.append(batch)
            held += sum(tensor.nbytes for tensor in batch.values() if tensor.is_cpu)
            keep = 4 * keep + 3
        if number == last and workers:  # Slow to ask, so only once the clock has stopped.
            epoch.memory_bytes += max(0, sum(map(_shared_bytes, [ours, *workers])) - held)
    epoch.cpu_seconds = _cpu_seconds() - cpu
    epoch.indices = [index.cpu().numpy() for index in indices]
    if isinstance(loader, BaselineLoader):
        epoch.start = loader.began
    return epoch


def private_bytes(process: psutil.Process) -> int:
    """Resident memory, less mapped files, which belong to the page cache."""
    with suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


def _shared_bytes(process: psutil.Process) -> int:
    """Its share of the shared memory that it maps, where Linux tells."""
    with suppress(OSError, IndexError):
        summary = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * int(summary.partition("Pss_Shmem:")[2].split()[0])
    return 0


def _workers() -> list[psutil.Process]:
    return [psutil.Process(child.pid) for child in multiprocessing.active_children()]


def _usage() -> tuple[float, int]:
    """CPU seconds and bytes from storage, of this process and its workers, finished or not."""
    seconds, read = 0.0, 0
    for worker in _workers():
        with suppress(psutil.Error, AttributeError):  # macOS does not count a process's reads.
            seconds += sum(worker.cpu_times()[:2])
            read += worker.io_counters().read_bytes
    for usage in map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)):
        seconds, read = seconds + usage.ru_utime + usage.ru_stime, read + 512 * usage.ru_inblock
    return seconds, read


def _cpu_seconds() -> float:
    return _usage()[0]


def bytes_read() -> int:
    return _usage()[1]
