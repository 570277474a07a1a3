"""What a trial is to measure, and with which settings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fmtbench.bench.data.copies import Copy
from fmtbench.bench.job.job import Job
from fmtbench.bench.settings import BASELINE, NO_CACHE, YOURS
from fmtbench.bench.storage.spec import Storage
from fmtbench.core.urls import Place
from fmtbench.formats import FOLDER


@dataclass(frozen=True)
class Setup:
    """A case's workers and reader options. None and "auto" leave it to the Loader."""

    workers: int | None = None
    executor: str = "auto"
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    copy: Copy
    storage: Storage
    reader: str
    page_cache: str
    shuffle: str
    reuse: int
    cache: str = NO_CACHE
    # Whether the run tries it of its own accord, for the sake of the advice.
    extra: bool = False
    clients: int = 1

    @property
    def uses_dataloader(self) -> bool:
        """Loose files under torch's DataLoader are where everyone starts: the baseline."""
        return self.copy.format == FOLDER and (self.reader, self.reuse, self.cache) == BASELINE

    @property
    def opened_by(self) -> str:
        """The user's loader reads the files for itself."""
        return "library" if self.reader == YOURS else self.reader

    @property
    def warm(self) -> bool:
        return self.page_cache == "warm"

    def describe(self) -> dict[str, Any]:
        return {
            "format": self.copy.format,
            "encoding": self.copy.encoding,
            "size": self.copy.size,
            "quality": self.copy.quality,
            "control": self.copy.control,
            "reader": self.reader,
            "storage": self.storage.name,
            "page_cache": self.page_cache,
            "shuffle": self.shuffle,
            "reuse": self.reuse,
            "cache": self.cache,
            "clients": self.clients,
        }


@dataclass(frozen=True)
class Sizing:
    """The same for every case, so that they compete with equal batches and equal memory."""

    batch_size: int
    ring_samples: int


@dataclass(frozen=True)
class TrialSpec:
    """Everything that a trial's process is told."""

    case: Case
    setup: Setup
    sizing: Sizing
    data: Place
    loader_size: str | None
    device: str
    # How many samples an epoch fetches, and for how long a warm trial repeats it.
    samples: int
    seconds: float
    seed: int
    # Where a cache on disk goes.
    local: Path
    job: Job = field(default_factory=Job)
    # With this, each batch goes through the job's step, or else a wait of this long.
    step_time: float | None = None
    process_on: str = "auto"
    rank: int = 0
    # Whether the other clients use this machine's cores. Under torchrun, the environment tells.
    shares_machine: bool = False

    @property
    def home(self) -> Path:
        """The data, where it is known to be on a disk."""
        return Path(self.data)
