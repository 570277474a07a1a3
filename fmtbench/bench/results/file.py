"""`results.json`: every raw trial, with the settings and the machine that gave it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fmtbench.bench.settings import BASELINE, DROP_IN, MIN_PSNR, ORIGINAL, TORCH, YOURS
from fmtbench.core.errors import Error, parse_failure
from fmtbench.formats import FOLDER

RESULTS = "results.json"
VERSION = 2
# The PSNR of pixels that do not differ, since JSON has no infinity.
IDENTICAL = 99.0
OK, NOT_RUN = "ok", "not run"
# The outcomes of a case that could have been measured, and was not.
FAULTS = ("crashed", "hung", "failed", "failed check")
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
    # Of the step behind the loader, if there was one.
    utilisation: float | None = None
    step_seconds: float | None = None
    # With several clients, each one's fresh samples a second. Counts are then of them all.
    client_rates: list[float] = field(default_factory=list)
    # How many devices the clients of one machine delivered to.
    devices: int = 1
    # The time that the loader's threads waited for a core, and the CPU time of other programs.
    queued_seconds: float = 0.0
    others_seconds: float = 0.0

    @property
    def fresh_rate(self) -> float:
        return self.fresh / self.seconds


class Variant(NamedTuple):
    """What is stored, whatever the format. None is the run's own size, and the default quality."""

    encoding: str
    size: str | None = None
    quality: int | None = None

    @property
    def name(self) -> str:
        """As in "jpeg 256 q90"."""
        return " ".join(
            filter(None, (self.encoding, self.size, f"q{self.quality}" if self.quality else None))
        )


@dataclass
class _OfCopy:
    format: str
    encoding: str
    # For a control, the step on the way from the source to a dataset that it stands for.
    control: str | None
    size: str | None = field(default=None, kw_only=True)
    quality: int | None = field(default=None, kw_only=True)

    @property
    def variant(self) -> Variant:
        return Variant(self.encoding, self.size, self.quality)

    @property
    def copy_key(self) -> tuple[str, Variant, str | None]:
        return self.format, self.variant, self.control

    @property
    def is_source(self) -> bool:
        """Whether it is the user's files as they are."""
        return (self.format, self.encoding, self.control) == (FOLDER, ORIGINAL, None)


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
    def is_baseline(self) -> bool:
        return (self.is_source and self.under_torch) or self.reader == YOURS

    @property
    def has_placement(self) -> bool:
        """Whether its loader takes `process_on`."""
        return self.reader in ("direct", "library", DROP_IN) and not self.under_torch

    @property
    def under_torch(self) -> bool:
        """Whether it is loose files under torch's DataLoader."""
        usual = self.format == FOLDER and (self.reader, self.reuse, self.cache) == BASELINE
        return usual or self.reader == TORCH

    @property
    def options(self) -> dict[str, Any]:
        """The reader's own."""
        return dict(self.setup.get("options", {}))


@dataclass(frozen=True)
class Utilisation:
    """How busy a case kept the user's step, or the simulated one."""

    storage: str
    format: str
    encoding: str
    reader: str
    reuse: int
    utilisation: float
    size: str | None = None
    quality: int | None = None
    # Samples a second through the step.
    rate: float | None = None
    process_on: str = "auto"


@dataclass(frozen=True)
class Fidelity:
    """Of the transform's crops against the same crops of the originals, in dB."""

    psnr: float
    worst_psnr: float
    # The worst crops under their originals, as a PNG in base64.
    strip: str


@dataclass(frozen=True)
class StepTime:
    """One step of the transform, for one sample on one core."""

    name: str
    seconds: float
    fused: bool


@dataclass(frozen=True)
class VariantInfo:
    variant: Variant
    fidelity: Fidelity | None
    steps: list[StepTime]
    # Of the user's own Dataset: a sample's seconds in reading, decoding, augmenting and the rest.
    split: dict[str, float] = field(default_factory=dict)


@dataclass
class JobInfo:
    """See job/job.py."""

    transform: str | None = None
    baseline: str | None = None
    step: str | None = None
    # The Python that defines each. It is shown, and never run from here.
    lines: dict[str, str] = field(default_factory=dict)
    takes_images: bool = False
    pairs: bool = False
    # Whether the transform is a list whose last step scales to floats.
    scales_last: bool = False
    dataset: str | None = None
    stacks: bool = True
    # Why the step could not be measured.
    failure: str | None = None
    # Why the transform could not be left to the GPU.
    placement_failure: str | None = None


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
    # Where the format cuts its arrays into chunks, the shape of those of the largest array.
    chunks: str | None = field(default=None, kw_only=True)
    # Where it has the source's layout: what stands in it for the source, its masks and its root.
    places: dict[str, str] = field(default_factory=dict, kw_only=True)
    # As `path`, for the split to validate on.
    validation_path: str | None = field(default=None, kw_only=True)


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
    validation_split: str = ""
    # From the source to each split by itself, where that is not by its name.
    split_paths: dict[str, str] = field(default_factory=dict)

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
    # Version 2 added these two, and a size and a quality to each case. The defaults are right for
    # version 1, which had no transform and one size.
    job: JobInfo = field(default_factory=JobInfo)
    variants: list[VariantInfo] = field(default_factory=list)
    # Why trials failed that passed on a second try.
    mishaps: list[str] = field(default_factory=list)

    @property
    def all_cases(self) -> list[CaseResult]:
        return self.cases + self.controls + self.extras

    @property
    def accepts_loss(self) -> bool:
        """Earlier releases did not record it, and put the default in place of no --min-psnr."""
        settings = self.settings
        given = settings.get("size") or settings.get("qualities")
        usual = settings.get("min_psnr") in (None, 0, MIN_PSNR)
        return bool(settings.get("accepts_loss", given or not usual))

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
