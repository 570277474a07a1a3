"""Timing one epoch of a loader."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import psutil

from fmtbench.bench.baseline import BaselineLoader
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
    workers = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
    ours, held, every = psutil.Process(), 0, max(1, last // _MEMORY_CHECKS)
    # What this function keeps is not the loader's memory. DataLoader's batches are shared memory.
    held_privately = not (workers and isinstance(loader, BaselineLoader))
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
            epoch.memory_bytes = max(epoch.memory_bytes, private_bytes(ours) + grown - held)
        if number in (keep, last):
            epoch.kept.append(batch)
            held += (
                sum(tensor.nbytes for tensor in batch.values() if tensor.is_cpu) * held_privately
            )
            keep = 4 * keep + 3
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


def _usage() -> list[resource.struct_rusage]:
    """Of this process and its finished workers."""
    return [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]


def _cpu_seconds() -> float:
    return sum(usage.ru_utime + usage.ru_stime for usage in _usage())


def bytes_read() -> int:
    return 512 * sum(usage.ru_inblock for usage in _usage())
