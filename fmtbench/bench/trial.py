"""One trial, inside a process of its own.

A trial times whole epochs, from an idle loader to the last batch, with the epoch cut to a length
that suits the time allowed. So all that it fetches is delivered, and nothing is read before the
clock starts: neither a ring that is filling nor a prefetch can flatter it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import psutil

from fmtbench.bench import quality
from fmtbench.bench.baseline import BaselineLoader
from fmtbench.bench.cases import Case, Setup, Sizing
from fmtbench.bench.check import CheckError, check_content, check_counts
from fmtbench.bench.epoch import Epoch, bytes_read, private_bytes, time_epoch
from fmtbench.bench.results import Trial
from fmtbench.bench.scratch import scratch_folder
from fmtbench.bench.settings import NO_CACHE, cache_share
from fmtbench.bench.stages import decode_rate
from fmtbench.dataset.base import Dataset
from fmtbench.emulator.disk import EmulatedDisk
from fmtbench.emulator.shaper import Counters
from fmtbench.loading.cache import Cache
from fmtbench.loading.device import resolve
from fmtbench.loading.loader import Loader
from fmtbench.loading.reuse import Reuse
from fmtbench.storage import pagecache
from fmtbench.storage.mounts import mount_of

# The share of the data that may be cached before a cold trial, and uncached after a warm one.
CACHE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Order:
    """Everything that a trial's process is told."""

    case: Case
    setup: Setup
    sizing: Sizing
    data: Path
    loader_size: str | None
    device: str
    # How many samples an epoch fetches, and for how long a warm trial repeats it.
    samples: int
    seconds: float
    seed: int
    # Where a cache on disk goes.
    local: Path
    step_time: float | None = None


def run_trial(order: Order) -> Trial:
    case, warm = order.case, order.case.page_cache == "warm"
    with _mounted(order) as (data, disk), _cache_for(order) as caching:
        cached = _set_cache(order, data, disk)
        memory, start = private_bytes(psutil.Process()), perf_counter()
        dataset = case.subject.open(data, case.reader, order.setup.options)
        loader = _loader(order, dataset, caching)
        warm_up = _epoch(order, loader, dataset) if warm or caching else None
        if caching and not warm:
            # A later epoch, with the cache filled and the page cache as cold as before.
            dataset.close()
            cached = pagecache.evict(case.subject.files(data))
            if getattr(caching.get("cache"), "folder", None):
                pagecache.evict(pagecache.files_under(caching["cache"].folder))
        before, read = disk.counters() if disk else Counters(), bytes_read()
        deadline = perf_counter() + order.seconds
        epochs = [_epoch(order, loader, dataset)]
        # A cold trial never goes on to a second epoch, which would find its data cached.
        while warm and perf_counter() < deadline:
            epochs.append(_epoch(order, loader, dataset))
        after, read = disk.counters() if disk else Counters(), bytes_read() - read
        labels = dataset.labels if dataset.classes and "label" in dataset.fields else None
        dataset.close()
        if warm:
            cached = pagecache.cached_share(case.subject.files(data))
    intended = after.intended_seconds - before.intended_seconds
    last = epochs[-1]
    gaps = np.concatenate([np.diff([epoch.start, *epoch.arrivals]) for epoch in epochs])
    trial = Trial(
        seconds=sum(epoch.seconds for epoch in epochs),
        epochs=len(epochs),
        fresh=len(epochs) * order.samples,
        delivered=len(epochs) * order.samples * case.reuse,
        first_batch_seconds=(warm_up or epochs[0]).arrivals[0] - start,
        cpu_seconds=sum(epoch.cpu_seconds for epoch in epochs),
        storage_bytes=after.bytes - before.bytes if disk else read,
        storage_requests=after.requests - before.requests if disk else None,
        lateness=(after.late_seconds - before.late_seconds) / intended if intended else None,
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
    _check_cache(order, trial, counted=not caching and (disk is not None or mount_of(data).local))
    return trial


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


@contextmanager
def _mounted(order: Order) -> Iterator[tuple[Path, EmulatedDisk | None]]:
    profile = order.case.storage.profile
    if profile is None:
        yield order.data, None
        return
    # Or the real disk's delays would come on top of the emulated ones.
    pagecache.load(order.case.subject.files(order.data))
    with EmulatedDisk(order.data, profile) as disk:
        yield disk.path, disk


def _set_cache(order: Order, data: Path, disk: EmulatedDisk | None) -> float | None:
    """Returns the share of the data that is then cached, where that can be known."""
    files = order.case.subject.files
    if order.case.page_cache == "warm":
        pagecache.load(files(data))
        return None
    if disk is not None:
        return 0.0  # A new mount. Looking would cache its folders.
    return pagecache.evict(files(data))


def _check_cache(order: Order, trial: Trial, counted: bool) -> None:
    cached = trial.cached_share
    # Half, because the samples that were read may be smaller than the mean.
    least_bytes = trial.fresh * order.case.subject.sample_bytes / 2
    if order.case.page_cache == "warm":
        if cached is not None and cached < 1 - CACHE_TOLERANCE:
            raise CheckError(f"not warm: only {cached:.0%} of the data stayed cached")
    elif cached is not None and cached > CACHE_TOLERANCE:
        raise CheckError(
            f"not cold: {cached:.0%} of the data stayed cached after eviction. It is in memory "
            "(tmpfs) or another program has it mapped; use a disk, or --page-cache warm"
        )
    elif (counted or cached is None) and trial.storage_bytes < least_bytes:
        raise CheckError(f"not cold: only {trial.storage_bytes:,} bytes came from storage")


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
    loader: Loader | BaselineLoader
    if case.uses_dataloader:
        device = resolve(order.device)
        loader = BaselineLoader(dataset, batch_size, setup.workers or 0, order.seed, device)
    else:
        loader = Loader(
            dataset,
            batch_size=batch_size,
            seed=order.seed,
            shuffle=case.shuffle,
            size=order.loader_size,
            reuse=Reuse(case.reuse, order.sizing.ring_samples),
            workers=setup.workers,
            executor=setup.executor,
            device=order.device,
            **caching,
        )
    loader.truncate(order.samples)
    return loader


def _epoch(order: Order, loader: Loader | BaselineLoader, dataset: Dataset) -> Epoch:
    if order.case.cache != NO_CACHE and isinstance(loader, Loader):
        # An epoch that is cut short would otherwise be of other samples than the cache has seen.
        loader.set_epoch(0)
    epoch = time_epoch(loader, order.step_time)
    check_counts(epoch.indices, order.samples, order.case.reuse)
    while epoch.kept:
        check_content(epoch.kept.pop(), dataset.fields, order.case.subject.checksums)
    return epoch
