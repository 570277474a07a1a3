"""One trial, inside a process of its own.

A trial times whole epochs, from an idle loader to the last batch, with the epoch cut to a length
that suits the time allowed. So all that it fetches is delivered, and nothing is read before the
clock starts: neither a ring that is filling nor a prefetch can flatter it.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import psutil

from fmtbench.bench.results.file import Trial
from fmtbench.bench.schedule.cases import Case, Setup, Sizing
from fmtbench.bench.settings import NO_CACHE, cache_share
from fmtbench.bench.storage.scratch import scratch_folder
from fmtbench.bench.trial import quality
from fmtbench.bench.trial.baseline import BaselineLoader
from fmtbench.bench.trial.checks import CheckError, check_content, check_counts
from fmtbench.bench.trial.epoch import Epoch, bytes_read, private_bytes, time_epoch
from fmtbench.bench.trial.launcher import meet
from fmtbench.bench.trial.stages import decode_rate
from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError
from fmtbench.core.urls import Place, Url
from fmtbench.dataset.base import Dataset
from fmtbench.loading.device import resolve
from fmtbench.loading.loader import Loader
from fmtbench.loading.order.ranks import Ranks
from fmtbench.loading.reuse.cache import Cache
from fmtbench.loading.reuse.settings import Reuse
from fmtbench.storage import pagecache
from fmtbench.storage.bucket import received
from fmtbench.storage.mounts import mount_of

# The share of the data that may be cached before a cold trial, and uncached after a warm one.
CACHE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Order:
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
    step_time: float | None = None
    rank: int = 0
    # Whether the other clients use this machine's cores. Under torchrun, the environment tells.
    shares_machine: bool = False

    @property
    def home(self) -> Path:
        """The data, where it is known to be on a disk."""
        assert isinstance(self.data, Path)
        return self.data


# A client's trial, and the samples of its first timed epoch.
Outcome = tuple[Trial, Array]


def run_trial(order: Order) -> Outcome:
    case, warm = order.case, order.case.page_cache == "warm"
    if order.shares_machine and case.clients > 1:
        os.environ["LOCAL_WORLD_SIZE"] = str(case.clients)
    received.detach()
    counter = received.total if isinstance(order.data, Url) else bytes_read
    with _cache_for(order) as caching:
        cached = _set_cache(order)
        meet()
        memory, start = private_bytes(psutil.Process()), perf_counter()
        dataset = case.subject.open(order.data, case.reader, order.setup.options)
        loader = _loader(order, dataset, caching)
        warm_up = _epoch(order, loader, dataset) if warm or caching else None
        if caching and not warm and isinstance(order.data, Path):
            # A later epoch, with the cache filled and the page cache as cold as before.
            dataset.close()
            meet()
            cached = pagecache.evict(case.subject.files(order.data))
        if caching and not warm and getattr(caching.get("cache"), "folder", None):
            pagecache.evict(pagecache.files_under(caching["cache"].folder))
        read, waits = counter(), []
        epochs = [_epoch(order, loader, dataset, lambda: waits.append(_seconds_of(meet)))]
        # A cold trial never goes on to a second epoch, which would find its data cached.
        while warm and perf_counter() < epochs[0].start + order.seconds:
            epochs.append(_epoch(order, loader, dataset))
        read = counter() - read
        meet()
        labels = dataset.labels if dataset.classes and "label" in dataset.fields else None
        dataset.close()
        if warm:
            cached = pagecache.cached_share(case.subject.files(order.home))
    last = epochs[-1]
    gaps = np.concatenate([np.diff([epoch.start, *epoch.arrivals]) for epoch in epochs])
    trial = Trial(
        seconds=sum(epoch.seconds for epoch in epochs),
        epochs=len(epochs),
        fresh=len(epochs) * order.samples,
        delivered=len(epochs) * order.samples * case.reuse,
        first_batch_seconds=(warm_up.arrivals[0] if warm_up else epochs[0].arrivals[0] - sum(waits))
        - start,
        cpu_seconds=sum(epoch.cpu_seconds for epoch in epochs),
        storage_bytes=read,
        storage_requests=None,
        lateness=None,
        cached_share=cached,
        workers=loader.workers,
        executor=loader.executor,
        device=str(loader.device),
        batch_seconds=np.percentile(gaps, [50, 95, 99]).tolist(),
        memory_bytes=max(0, max(epoch.memory_bytes for epoch in epochs) - memory),
        diversity=None if labels is None else quality.diversity(last.indices, labels),
        neighbours=quality.neighbours(last.indices, len(dataset)),
        reuse_distance=quality.reuse_distance(last.indices, case.reuse) if case.reuse > 1 else None,
        utilisation=last.step_seconds / (last.end - last.arrivals[0]) if order.step_time else None,
    )
    _check_cache(order, trial)
    return trial, np.unique(np.concatenate(epochs[0].indices))


def verify(order: Order) -> float | None:
    """Check every sample, which a timed trial could not. Returns the ceiling of decoding."""
    subject = order.case.subject
    with subject.open(order.data, order.case.reader, {}) as dataset:
        batch_size, indices = order.sizing.batch_size, []
        for batch in Loader(
            dataset,
            batch_size=batch_size,
            shuffle=False,
            size=order.loader_size,
            device=order.device,
        ):
            check_content(batch, dataset.fields, subject.checksums)
            indices.append(batch["index"].cpu().numpy())
        check_counts(indices, len(subject.checksums), 1)
        return decode_rate(dataset, order.loader_size)


def _seconds_of(action: Callable[[], None]) -> float:
    start = perf_counter()
    action()
    return perf_counter() - start


def _set_cache(order: Order) -> float | None:
    """Returns the share of the data that is then cached, where that can be known."""
    files, warm = order.case.subject.files, order.case.page_cache == "warm"
    if warm and isinstance(order.data, Url):
        raise UnsupportedError("what comes over HTTP has no page cache; use --cache ram")
    if warm:
        pagecache.load(files(order.home))
        return None
    if order.case.storage.profile is not None or isinstance(order.data, Url):
        return 0.0  # A bucket, or a new mount. Looking would cache its folders.
    return pagecache.evict(files(order.data))


def check_bytes(order: Order, trial: Trial) -> None:
    """Of all the clients together, since those of one machine may read ahead for each other."""
    case = order.case
    counted = isinstance(order.data, Url) or case.storage.profile or mount_of(order.data).local
    from_storage = case.page_cache == "cold" and case.cache == NO_CACHE
    # Half, because the samples that were read may be smaller than the mean.
    too_few = trial.storage_bytes < trial.fresh * case.subject.sample_bytes / 2
    if from_storage and (counted or trial.cached_share is None) and too_few:
        raise CheckError(f"not cold: only {trial.storage_bytes:,} bytes came from storage")


def _check_cache(order: Order, trial: Trial) -> None:
    cached = trial.cached_share
    if order.case.page_cache == "warm":
        if cached is not None and cached < 1 - CACHE_TOLERANCE:
            raise CheckError(f"not warm: only {cached:.0%} of the data stayed cached")
    elif cached is not None and cached > CACHE_TOLERANCE:
        raise CheckError(
            f"not cold: {cached:.0%} of the data stayed cached after eviction. It is in memory "
            "(tmpfs) or another program has it mapped; use a disk, or --page-cache warm"
        )


@contextmanager
def _cache_for(order: Order) -> Iterator[dict[str, Any]]:
    """The Loader's arguments for the case's cache across epochs."""
    kind = order.case.cache.partition(":")[0]
    capacity = max(1, round(order.samples * cache_share(order.case.cache)))
    if kind == "disk":
        with scratch_folder(order.local) as folder:
            yield {"cache": Cache(capacity, folder)}
    elif kind == "ram":
        yield {"cache": Cache(capacity)}
    else:
        yield {"preload": True} if kind == "preload" else {}


def _loader(order: Order, dataset: Dataset, caching: dict[str, Any]) -> Loader | BaselineLoader:
    case, setup, batch_size = order.case, order.setup, order.sizing.batch_size
    ranks = Ranks(order.rank, case.clients, "drop")
    loader: Loader | BaselineLoader
    if case.uses_dataloader:
        device = resolve(order.device)
        loader = BaselineLoader(dataset, batch_size, setup.workers or 0, order.seed, device, ranks)
    else:
        loader = Loader(
            dataset,
            batch_size=batch_size,
            seed=order.seed,
            shuffle=case.shuffle,
            size=order.loader_size,
            reuse=Reuse(case.reuse, order.sizing.ring_samples),
            rank=ranks.rank,
            world_size=ranks.world_size,
            uneven=ranks.uneven,
            workers=setup.workers,
            executor=setup.executor,
            device=order.device,
            # It pays only where all the data fits in memory, which a sample of it would fake.
            read_ahead=False,
            **caching,
        )
    loader.truncate(order.samples)
    return loader


def _epoch(
    order: Order,
    loader: Loader | BaselineLoader,
    dataset: Dataset,
    ready: Callable[[], None] = lambda: None,
) -> Epoch:
    if order.case.cache != NO_CACHE and isinstance(loader, Loader):
        # An epoch that is cut short would otherwise be of other samples than the cache has seen.
        loader.set_epoch(0)
    epoch = time_epoch(loader, order.step_time, ready)
    check_counts(epoch.indices, order.samples, order.case.reuse)
    while epoch.kept:
        check_content(epoch.kept.pop(), dataset.fields, order.case.subject.checksums)
    return epoch
