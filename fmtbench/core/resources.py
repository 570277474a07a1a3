"""The cores, the memory and the cache folder that this process may use, and letting go."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The names in cgroup version 2, and then in version 1.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_UNRECLAIMABLE = ("anon", "shmem", "total_rss", "total_shmem")


class Closing:
    """Has its `close` called at the end of a `with` block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self: Any, *_: object) -> None:
        self.close()


def usable_cores() -> int:
    """Those of the affinity mask, or fewer under a container's quota."""
    # dask's count looks at one cgroup alone, and a limit may be set on any above it.
    has_mask = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        words = _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits)


def spare_memory() -> int:
    """A container or a Slurm job sees the whole machine's, and may use only up to its limit."""
    spare = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        if limits := [int(word) for word in _words(group, *_MEMORY_LIMITS) if word.isdigit()]:
            words = _words(group, "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            kinds = _UNRECLAIMABLE[2:] if "total_rss" in usage else _UNRECLAIMABLE[:2]
            spare.append(min(limits) - sum(int(usage.get(kind, 0)) for kind in kinds))
    return max(0, min(spare))


def cache_home() -> Path:
    """Where fmtbench keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fmtbench")


def _cgroups(controller: str) -> Iterator[Path]:
    """The folder of this process's group and of each above it, since any may set a limit."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / each for each in (own, *own.parents))


def _words(group: Path, *files: str) -> list[str]:
    words = []
    for file in files:
        with suppress(OSError):
            words += (group / file).read_text().split()
    return words
