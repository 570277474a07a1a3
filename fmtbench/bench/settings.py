"""What a run was asked to measure."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from fmtbench.conversion.settings import check_protocol
from fmtbench.core.errors import UsageError, require_choice, require_whole
from fmtbench.core.schema import ENCODINGS, EVERY_MODE, FITS, MODES, Resize
from fmtbench.formats import EVERY_FORMAT, FOLDER, FORMATS, READERS

BATCH_SIZE = 128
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
    size: str | None = None
    fit: str = "stretch"
    mode: str = "rgb"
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

    def __post_init__(self) -> None:
        for what, values, choices in (
            ("format", self.formats, (FOLDER, *EVERY_FORMAT)),
            ("reader", self.readers, READERS),
            ("shuffle", self.shuffles, ("global", "block")),
            ("page cache state", self.page_caches, ("cold", "warm")),
            ("encoding", self.encodings, ENCODINGS),
            ("cache", [name.partition(":")[0] for name in self.caches], CACHES),
            ("fit", (self.fit,), FITS),
            ("mode", (self.mode,), EVERY_MODE if self.source else MODES),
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
        if self.size is not None:
            Resize.of(self.size, self.fit)
        if self.fit == "shorter":
            raise UsageError("--fit shorter leaves images of several sizes, which do not batch.")
