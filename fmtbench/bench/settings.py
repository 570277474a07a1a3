"""What a run was asked to measure."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from fmtbench.conversion.settings import check_protocol, check_quality
from fmtbench.core.errors import UsageError, require_choice, require_whole
from fmtbench.core.schema import ENCODINGS, EVERY_MODE, FITS, MODES, Resize
from fmtbench.core.text import names_in
from fmtbench.formats import EVERY_FORMAT, FOLDER, FORMATS, READERS

BATCH_SIZE = 128
# A trial is whole rounds of batches, and under a transform larger ones would take too long.
TRANSFORM_BATCH_SIZE = 32
# In dB. docs/choosing.md relates it to a classifier's answers.
MIN_PSNR = 30.0
ORIGINAL = "original"
# The reader of the case that times the user's own loader.
YOURS = "yours"
# The readers of the user's own Dataset, in the order of preference.
DATASET_READERS = TORCH, DROP_IN, EXEC = "torch", "fmtbench", "exec"
# MLPerf Storage's pass mark for an accelerator's utilisation.
BUSY_ENOUGH = 0.9
MOST_CLIENTS = 4096
NO_CACHE = "none"
# The reader, reuse and cache with which loose files are the baseline.
BASELINE = ("library", 1, NO_CACHE)
CACHES = (NO_CACHE, "ram", "disk", "preload")
SECONDS = 1.0
# So that the run on generated images ends within five minutes on two cores.
SAMPLE_SECONDS = 0.5


def cache_share(name: str) -> float:
    """How much of the data a cache such as "ram:65%" has room for."""
    match = re.fullmatch(r"\w+|(?:ram|disk):([1-9]\d?|100)%", name)
    if not match:
        raise UsageError(f"Cannot read the cache {name!r}. Give its room as in ram:65%.")
    return int(match[1] or 100) / 100


def require_seconds(seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise UsageError(f"--seconds must be above 0, not {seconds}.")


@dataclass(frozen=True)
class RunSettings:
    # None is the generated sample.
    source: str | None = None
    # How to read it: the arguments that `convert` has for that.
    source_options: dict[str, Any] = field(default_factory=dict)
    storages: tuple[str, ...] = ("ssd", "network")
    formats: tuple[str, ...] = ()
    readers: tuple[str, ...] = ("library", "direct")
    reuse: tuple[int, ...] = (1, 4)
    # Where shuffles or encodings are left empty, the run also tries another in one format.
    shuffles: tuple[str, ...] = ()
    page_caches: tuple[str, ...] = ("cold",)
    caches: tuple[str, ...] = (NO_CACHE,)
    # One size, or several with commas between them.
    size: str | None = None
    # None keeps an image's shape under a transform, and otherwise stretches it.
    fit: str | None = None
    # None keeps the depth of the source's images.
    mode: str | None = None
    encodings: tuple[str, ...] = ()
    batch_size: int | None = None
    repeats: int = 3
    seconds: float = SECONDS
    limit: int | None = None
    device: str = "auto"
    # In seconds.
    step_time: float | None = None
    budget: float | None = None
    # How many read at the same time, each its own share.
    clients: tuple[int, ...] = (1,)
    pickle_protocol: int | None = None
    # As the flags give them.
    transform: str | None = None
    dataset: str | None = None
    baseline: str | None = None
    step: str | None = None
    qualities: tuple[int, ...] = ()
    min_psnr: float | None = None
    # Whether the user gave one of those two or a size, so that changed pixels may be the advice.
    accepts_loss: bool = False
    # Whether trials go where the decision is open, and not `repeats` of them to every case.
    adaptive: bool = False

    def __post_init__(self) -> None:
        for what, values, choices in (
            ("format", self.formats, (FOLDER, *EVERY_FORMAT)),
            ("reader", self.readers, READERS),
            ("shuffle", self.shuffles, ("global", "block")),
            ("page cache state", self.page_caches, ("cold", "warm")),
            ("encoding", self.encodings, ENCODINGS),
            ("cache", [name.partition(":")[0] for name in self.caches], CACHES),
            ("fit", (self.fitting,), FITS),
            ("mode", (self.mode or "rgb",), EVERY_MODE if self.source else MODES),
        ):
            for value in values:
                require_choice(what, value, choices)
        if not all((self.storages, self.readers, self.reuse, self.page_caches, self.caches)):
            raise UsageError("An empty list leaves nothing to measure. Name at least one value.")
        for name in self.caches:
            cache_share(name)
        check_protocol(self.pickle_protocol, self.formats or FORMATS)
        for count in self.clients or [0]:
            require_whole("--clients", count, 1)
        if max(self.clients) > MOST_CLIENTS:
            raise UsageError(f"A run may have up to {MOST_CLIENTS:,} clients.")
        for times in self.reuse:
            require_whole("--reuse", times, 1)
        for flag in ("repeats", "batch_size", "limit"):
            if getattr(self, flag) is not None:
                require_whole(f"--{flag.replace('_', '-')}", getattr(self, flag), 1)
        require_seconds(self.seconds)
        if 0 in (self.step_time, self.budget):
            raise UsageError("--step-time and --budget must be above 0.")
        if self.step and self.step_time:
            raise UsageError("--step-time stands in for --step. Give one of the two.")
        if self.dataset is not None:
            self._check_beside_dataset()
        for quality in self.qualities:
            check_quality(quality, self.encodings or ("jpeg",))
        if not 0 <= (self.min_psnr or 0) < math.inf:
            raise UsageError(f"--min-psnr is in dB, from 0, and not {self.min_psnr}.")
        for size in filter(None, self.sizes):
            Resize.of(size, self.fitting)

    def _check_beside_dataset(self) -> None:
        if self.source is None:
            raise UsageError("--dataset needs the SOURCE that your Dataset reads.")
        others = (self.transform, self.mode, self.caches != (NO_CACHE,))
        if any(others) or FOLDER not in (self.formats or [FOLDER]):
            raise UsageError(
                "Your Dataset reads and transforms the files itself, so leave out --transform, "
                "--mode, --cache and any --format but folder."
            )

    @property
    def transforms(self) -> bool:
        """Whether each sample goes through a transform, which then settles its size."""
        return bool(self.transform or self.dataset)

    @property
    def sizes(self) -> tuple[str | None, ...]:
        """None is the original size."""
        names = () if self.size is None else names_in(self.size) or (self.size,)
        return tuple(None if name == ORIGINAL else name for name in names)

    @property
    def fitting(self) -> str:
        one_side = all(size.isdigit() for size in filter(None, self.sizes))
        return self.fit or ("shorter" if self.transforms and one_side else "stretch")

    def settled(self, sizes_differ: bool) -> "RunSettings":
        """With `train` where images would otherwise not batch, or cases not deliver alike."""
        uneven = self.fit == "shorter" if any(self.sizes) else sizes_differ
        default = "train" if (uneven or len(self.sizes) > 1) and not self.dataset else None
        settings = replace(self, transform=default if self.transform is None else self.transform)
        # Whoever names the one size to store has accepted what it loses.
        named = len(self.sizes) == 1 and any(self.sizes) and len(self.qualities) < 2
        usual = MIN_PSNR if settings.transforms and not named else 0.0
        least = usual if self.min_psnr is None else self.min_psnr
        accepts = any(self.sizes) or bool(self.qualities) or self.min_psnr is not None
        return replace(settings, fit=settings.fitting, min_psnr=least, accepts_loss=accepts)

    @property
    def usual_batch_size(self) -> int:
        # A step time is for a batch, and has always meant one of the full size.
        small = self.transforms and not self.step_time
        return self.batch_size or (TRANSFORM_BATCH_SIZE if small else BATCH_SIZE)

    @property
    def delivered_size(self) -> str | None:
        """Without a transform, every case brings images to this one size."""
        return None if self.transforms else next(iter(self.sizes), None)
