"""Where a sample's time goes, measured in the process that makes it."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from time import perf_counter
from typing import Any

from torch.utils.data import get_worker_info

from fmtbench.compat.delegating import Unfused
from fmtbench.compat.profile import Profiler
from fmtbench.compat.script import ledger

# The profiler may cost this many seconds in a process, and beyond that this share of its work.
_ALLOWANCE, _SHARE = 0.01, 0.004


class Meter:
    def __init__(self, name: str) -> None:
        self._name, self._calls, self._due = name, 0, 1.0
        self._samples, self._seconds, self._unfused = 0, 0.0, Counter[tuple[str, str]]()
        self._worked, self._spent = 0.0, 0.0
        self._profiler: Profiler | None = None

    @contextmanager
    def measuring(
        self, count: int, skip: int | None, steps: Callable[[], list[str]]
    ) -> Iterator[Unfused]:
        """The first `skip` calls pay for imports, and are not profiled. With None, no call is."""
        spare = _ALLOWANCE + _SHARE * self._worked - self._spent
        wanted = skip is not None and self._calls >= skip and spare > _ALLOWANCE / 2
        # Not at the cost of the script's own profiler.
        if profiled := wanted and sys.getprofile() is None:
            self._profiler = self._profiler or Profiler()
        profiler, unfused, start = self._profiler if profiled else None, Unfused(), perf_counter()
        before = profiler.overhead if profiler else 0.0
        with profiler.limited(spare) if profiler else nullcontext():
            yield unfused
        overhead = profiler.overhead - before if profiler else 0.0
        seconds = max(0.0, perf_counter() - start - overhead)
        self._worked, self._spent = self._worked + seconds, self._spent + overhead
        self._calls += 1
        if self._calls > (skip or 0):
            self._samples, self._seconds = self._samples + count, self._seconds + seconds
            self._unfused.update(unfused)
        # A worker is ended without notice. Ever more rarely, so that the ledger stays short.
        if self._calls >= self._due:
            self._due = self._calls * 1.3
            self._flush(steps())

    def _flush(self, steps: list[str]) -> None:
        entry: dict[str, Any] = {"name": self._name, "steps": steps}
        entry |= {"samples": self._samples, "seconds": self._seconds}
        entry["unfused"] = [(*step, seconds) for step, seconds in self._unfused.items()]
        if self._profiler is not None:
            entry |= {"split": self._profiler.split(), "libraries": [*self._profiler.libraries]}
        ledger.add(entry)
        self._samples, self._seconds, self._unfused, self._profiler = 0, 0.0, Counter(), None


@cache
def _meter(name: str, process: int) -> Meter:
    return Meter(name)


def meter_for(name: str) -> Meter | None:
    """A loader's first worker speaks for them all."""
    info = get_worker_info()
    return None if info and info.id else _meter(name, os.getpid())
