"""Probing a storage that `--storage` names, and the emulated disk that would imitate it."""

from pathlib import Path

from fmtbench.bench.storage.scratch import scratch_folder
from fmtbench.bench.storage.spec import Storage
from fmtbench.core.errors import UsageError
from fmtbench.core.urls import Url
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.profiles import Profile
from fmtbench.storage.probe import SMALL_READ, Probe, probe, write_probe_files


def probe_storage(storage: Storage, local: Path, seconds: float) -> Probe:
    if isinstance(storage.path, Url) or storage.over_http:
        raise UsageError("A probe is of a disk or a mount. Measure a bucket with `fmtbench run`.")
    with scratch_folder(storage.path or local) as folder:
        write_probe_files(folder)
        if storage.profile is None:
            return probe(folder, seconds)
        with EmulatedDisk(folder, storage.profile) as disk:
            return probe(disk.path, seconds)


def imitation(found: Probe) -> Profile:
    *_, deep, deepest = found.iops
    # A cap shows as a queue that stops paying, well short of what the link could carry.
    capped = deepest < 1.5 * deep and deepest < 0.8 * found.bandwidth / SMALL_READ
    iops = _rounded(deepest) if capped and not found.cpu_bound else None
    latency = max(0.0, found.latency - SMALL_READ / found.bandwidth)
    kind = "file" if found.open_seconds > found.latency / 2 else "block"
    return Profile(_rounded(latency), _rounded(found.bandwidth), iops, kind)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
