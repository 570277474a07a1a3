"""`results.json`: every raw trial, with the settings and the machine that gave it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from fmtbench.core.errors import Error, parse_failure

RESULTS = "results.json"
VERSION = 1
OK, NOT_RUN = "ok", "not run"
_HEADER = {"written_by": "fmtbench", "version": VERSION}
# What a report needs of the two parts that are open to new keys.
_MACHINE_KEYS = {"system", "processor", "cores", "memory_bytes", "device"}
_SETTINGS_KEYS = {"source", "source_options", "fit", "mode", "repeats", "seconds"}


@dataclass(frozen=True)
class Trial:
    seconds: float
    epochs: int
    # Samples that came from storage, and samples that came out of the loader.
    fresh: int
    delivered: int
    # From opening the dataset, with the start of the workers.
    first_batch_seconds: float
    cpu_seconds: float
    storage_bytes: int
    # On an emulated disk alone: requests served, and lateness as a share of the intended waits.
    storage_requests: int | None
    lateness: float | None
    # Before a cold trial, and after a warm one.
    cached_share: float | None
    workers: int
    executor: str
    device: str
    # The 50th, 95th and 99th percentile of the time from one batch to the next.
    batch_seconds: list[float] = field(default_factory=list)
    # The most by which the private memory of the loader and its workers was seen to have grown.
    memory_bytes: int | None = None
    # See trial/quality.py.
    diversity: float | None = None
    neighbours: float | None = None
    reuse_distance: float | None = None
    # Of a simulated accelerator.
    utilisation: float | None = None
    # With several clients, each one's fresh samples a second. Counts are then of them all.
    client_rates: list[float] = field(default_factory=list)

    @property
    def fresh_rate(self) -> float:
        return self.fresh / self.seconds


@dataclass
class _OfCopy:
    format: str
    encoding: str
    # For a control, the step on the way from the source to a dataset that it stands for.
    control: str | None

    @property
    def copy_key(self) -> tuple[str, str, str | None]:
        return self.format, self.encoding, self.control


@dataclass
class CaseResult(_OfCopy):
    reader: str
    storage: str
    page_cache: str
    shuffle: str
    reuse: int
    cache: str
    status: str = NOT_RUN
    # Samples a second from decoding alone.
    decode_rate: float | None = None
    # The samples in a trial's epoch, its settings, and all that the search tried, with their rates.
    samples: int = 0
    setup: dict[str, Any] = field(default_factory=dict)
    search: list[dict[str, Any]] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    clients: int = 1

    @property
    def outcome(self) -> str:
        """The status without its reason, such as "crashed"."""
        return self.status.partition(":")[0]

    @property
    def options(self) -> dict[str, Any]:
        """The reader's own."""
        return dict(self.setup.get("options", {}))


@dataclass(frozen=True)
class Utilisation:
    """How busy a case kept the simulated accelerator."""

    storage: str
    format: str
    encoding: str
    reader: str
    reuse: int
    utilisation: float


@dataclass(frozen=True)
class StorageInfo:
    name: str
    emulated: bool
    description: str
    # Its limits, from its profile or a probe.
    bandwidth: float | None = None
    iops: float | None = None
    over_http: bool = False


@dataclass
class CopyInfo(_OfCopy):
    bytes_on_disk: int
    # The mean size of a sample's values.
    sample_bytes: float
    conversion_seconds: float | None
    # Of a dataset that the run did not make.
    path: str | None = None


@dataclass(frozen=True)
class DataInfo:
    name: str
    count: int
    source_count: int
    classes: int
    shape: list[int] | None
    decoded_bytes: int
    batch_size: int
    ring_samples: int
    # The size that images were brought to, if they were.
    size: str | None
    split: str
    notes: list[str]

    @property
    def sampled(self) -> bool:
        return self.count < self.source_count


@dataclass
class Results:
    created: str
    settings: dict[str, Any]
    machine: dict[str, Any]
    versions: dict[str, str]
    data: DataInfo
    storages: list[StorageInfo]
    copies: list[CopyInfo]
    cases: list[CaseResult]
    # Loose files part of the way from the source to a dataset.
    controls: list[CaseResult]
    # Another encoding and another shuffle, in one format, for the advice to weigh.
    extras: list[CaseResult] = field(default_factory=list)
    # Under the name that version 1 gave it.
    feeding: list[Utilisation] = field(default_factory=list)
    # Samples a second onto the device.
    copy_rate: float | None = None

    @property
    def all_cases(self) -> list[CaseResult]:
        return self.cases + self.controls + self.extras

    def write(self, path: Path) -> None:
        unfinished = path.with_name(f".fmtbench-{path.name}")
        unfinished.write_text(json.dumps(_HEADER | asdict(self), indent=1))
        unfinished.replace(path)

    @classmethod
    def read(cls, path: Path) -> "Results":
        path = path / RESULTS if path.is_dir() else path
        try:
            data = json.loads(path.read_bytes())
            _, version = map(data.pop, _HEADER)
            if version > VERSION:
                raise Error(
                    f"{path} has version {version}, and this fmtbench reads up to version "
                    f"{VERSION}. Upgrade fmtbench."
                )
            results = msgspec.convert(data, cls)
            results._check()
            return results
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise Error(
                f"Cannot read {path}: {parse_failure(error)}. "
                f"Give a {RESULTS} that `fmtbench run` wrote."
            ) from error

    def _check(self) -> None:
        """That the parts agree, so that a file which was edited fails here and not in a report."""
        copies, storages = {c.copy_key for c in self.copies}, {s.name for s in self.storages}
        for case in self.all_cases:
            measured = all(trial.seconds > 0 < trial.fresh for trial in case.trials)
            known = case.copy_key in copies and case.storage in storages
            if not (known and measured and (case.trials or case.status != OK)):
                raise ValueError(f"its case of {case.format} on {case.storage} is incomplete")
        lacking = (_MACHINE_KEYS - self.machine.keys()) | (_SETTINGS_KEYS - self.settings.keys())
        if lacking or not self.cases:
            raise KeyError(min(lacking, default="cases"))
