"""How far other programs kept a trial from the cores. Only Linux tells."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import psutil

_BUSY = ("user", "nice", "system", "irq", "softirq")
_THIS_THREAD = "/proc/thread-self"


def machine_seconds() -> tuple[float, float]:
    """Of the cores that this process may use: their time at work, and that lost to a hypervisor."""
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        cores = [each for core, each in enumerate(cores) if core in os.sched_getaffinity(0)]
    busy = sum(getattr(core, kind, 0.0) for core in cores for kind in _BUSY)
    return busy, sum(getattr(core, "steal", 0.0) for core in cores)


def queued_seconds(processes: Iterable[int]) -> float:
    """How long their threads have been ready to run, and had no core."""
    return sum(_queued(task) for pid in processes for task in _tasks(pid))


def own_clock() -> float:
    """A clock that stands still while this thread waits for a core."""
    while True:
        queued, now = _queued(_THIS_THREAD), perf_counter()
        if queued == _queued(_THIS_THREAD):
            return now - queued


def _tasks(pid: int) -> list[str]:
    with suppress(OSError):
        return [entry.path for entry in os.scandir(f"/proc/{pid}/task")]
    return []


def _queued(task: str) -> float:
    with suppress(OSError, IndexError):
        return int(Path(task, "schedstat").read_bytes().split()[1]) / 1e9
    return 0.0
