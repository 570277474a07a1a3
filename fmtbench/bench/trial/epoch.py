"""Timing one epoch of a loader."""

import multiprocessing
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, Protocol

import psutil
import torch

from fmtbench.bench.job.job import tensors_in
from fmtbench.bench.results.crowding import machine_seconds, queued_seconds
from fmtbench.core.columns import Array
from fmtbench.loading.device import synchronize

_MEMORY_CHECKS = 6
Step = Callable[[dict[str, Any]], object]


class TimedLoader(Protocol):
    """All that a trial needs of a loader. A batch is a dict of tensors, with the key "index"."""

    device: torch.device

    @property
    def workers(self) -> int: ...

    @property
    def executor(self) -> str: ...

    def __len__(self) -> int: ...

    def epoch_batches(self, ready: Callable[[], None]) -> Iterator[dict[str, Any]]:
        """One epoch. It calls `ready` when its workers are up, and before it reads anything."""


@dataclass
class Epoch:
    # How long it waited for the other clients, and when the clock then started.
    waited: float = 0.0
    start: float = 0.0
    # When each batch came, and when the step on the last one ended.
    arrivals: list[float] = field(default_factory=list)
    end: float = 0.0
    steps: list[float] = field(default_factory=list)
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0
    others_seconds: float = 0.0
    memory_bytes: int = 0
    indices: list[Array] = field(default_factory=list)
    # A few whole batches. More would change how memory is allocated, and with it the speed.
    kept: list[Any] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def utilisation(self) -> float:
        """The steps' share of the time. A first step is often slow, so it counts as a usual one."""
        steps = sum(self.steps[1:]) + median(self.steps)
        return steps / (steps + self.end - self.arrivals[0] - sum(self.steps))


def time_epoch(loader: TimedLoader, step: Step | None, wait: Callable[[], None]) -> Epoch:
    """`step` is given each batch. `wait` precedes any read."""
    epoch, indices, last, keep = Epoch(), [], len(loader) - 1, 0
    # What this function holds is not the loader's memory. From processes it is shared memory.
    workers, ours, held = list[psutil.Process](), psutil.Process(), 0
    every = max(1, last // _MEMORY_CHECKS)

    def queued() -> float:
        return queued_seconds([os.getpid(), *(worker.pid for worker in workers)])

    def start_clock() -> None:
        workers.extend(_workers())
        arrived = perf_counter()
        wait()
        epoch.queued_seconds -= queued()
        epoch.start = perf_counter()
        epoch.waited = epoch.start - arrived

    synchronize(loader.device)
    cpu, forked_at, machine = _usage()[0], private_bytes(ours), machine_seconds()
    for number, batch in enumerate(loader.epoch_batches(start_clock)):
        if number >= last:
            synchronize(loader.device)
        epoch.arrivals.append(perf_counter())
        if step:
            step(batch)
            synchronize(loader.device)
            epoch.steps.append(perf_counter() - epoch.arrivals[-1])
        epoch.end = perf_counter()
        indices.append(batch["index"])
        if number % every == 0:
            grown = sum(max(0, private_bytes(worker) - forked_at) for worker in workers)
            private = private_bytes(ours) + grown - (0 if workers else held)
            epoch.memory_bytes = max(epoch.memory_bytes, private)
        if number in (keep, last):
            epoch.kept.append(batch)
            held += sum(tensor.nbytes for tensor in tensors_in(batch) if tensor.is_cpu)
            keep = 4 * keep + 3
        if number == last:  # Slow to ask, so only once the clock has stopped.
            epoch.queued_seconds += queued()
        if number == last and workers:
            epoch.memory_bytes += max(0, sum(map(_shared_bytes, [ours, *workers])) - held)
    epoch.cpu_seconds = _usage()[0] - cpu
    busy, stolen = (now - then for now, then in zip(machine_seconds(), machine, strict=True))
    epoch.queued_seconds = max(0.0, epoch.queued_seconds) + stolen
    epoch.others_seconds = max(0.0, busy - epoch.cpu_seconds) + stolen
    epoch.indices = [index.cpu().numpy() for index in indices]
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
    found = []
    for child in multiprocessing.active_children():
        with suppress(psutil.NoSuchProcess):  # Another thread has just waited for its end.
            found.append(psutil.Process(child.pid))
    return found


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


def bytes_read() -> int:
    return _usage()[1]
