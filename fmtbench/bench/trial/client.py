"""One client's part in a trial, inside a process of its own.

A trial times whole epochs, from an idle loader to the last batch, with the epoch cut to a length
that suits the time allowed. So all that it fetches is delivered, and nothing is read before the
clock starts: neither a ring that is filling nor a prefetch can flatter it.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np
import psutil

from fmtbench.bench.data.checksums import stored_checksums
from fmtbench.bench.job.job import without_listed
from fmtbench.bench.results.file import Trial
from fmtbench.bench.settings import NO_CACHE, TORCH, YOURS, cache_share
from fmtbench.bench.storage.scratch import scratch_folder
from fmtbench.bench.trial import quality
from fmtbench.bench.trial.checks import (
    check_checksums,
    check_content,
    check_counts,
    check_fields,
    check_page_cache,
    check_transformed,
)
from fmtbench.bench.trial.epoch import Epoch, TimedLoader, bytes_read, private_bytes, time_epoch
from fmtbench.bench.trial.launcher import barrier
from fmtbench.bench.trial.loaders import loader_for
from fmtbench.bench.trial.placement import without_fallback
from fmtbench.bench.trial.spec import TrialSpec
from fmtbench.bench.trial.stages import decode_rate, start_device
from fmtbench.bench.trial.theirs import check_as_under_torch
from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError
from fmtbench.dataset.base import Dataset
from fmtbench.dataset.subset import subset
from fmtbench.loading.device import resolve
from fmtbench.loading.reuse.cache import Cache
from fmtbench.storage import pagecache
from fmtbench.storage.engine import PATIENCE_VARIABLE
from fmtbench.storage.stores import store_at

# A client's trial, and the samples of its first timed epoch.
Outcome = tuple[Trial, Array]


def run_trial(spec: TrialSpec) -> Outcome:
    with _blaming(spec), without_fallback() if spec.process_on == "device" else nullcontext():
        return _trial(spec)


def _blaming(spec: TrialSpec) -> AbstractContextManager[None]:
    job = spec.job
    theirs = job.baseline if spec.case.reader == YOURS else job.transform or job.dataset
    return theirs.blamed(surely=False) if theirs else nullcontext()


def _trial(spec: TrialSpec) -> Outcome:
    case, warm = spec.case, spec.case.warm
    if spec.shares_machine and case.clients > 1:
        os.environ["LOCAL_WORLD_SIZE"] = str(case.clients)
    start_device(spec.device)
    if case.storage.profile is not None:
        # An emulator that has died will not come back, though one on a busy machine may stall.
        os.environ[PATIENCE_VARIABLE] = "10"
    store = store_at(spec.data)
    counter = store.meter.restart() if store.meter else bytes_read
    with ExitStack() as stack:
        cache, caching = _cache_for(spec, stack), case.cache != NO_CACHE
        cached = _set_page_cache(spec, store.folder)
        barrier()
        memory, start = private_bytes(psutil.Process()), perf_counter()
        dataset = None
        if spec.job.dataset is None:
            dataset = case.copy.open(spec.data, case.opened_by, spec.setup.options)
        loader = loader_for(spec, dataset, cache)
        warm_up = _epoch(spec, loader, dataset) if warm or caching else None
        if dataset is not None and caching and not warm and store.folder:
            # A later epoch, with the cache filled and the page cache as cold as before.
            dataset.close()
            barrier()
            cached = pagecache.evict(case.copy.files(store.folder))
        if cache and cache.folder and not warm:
            pagecache.evict(pagecache.files_under(Path(cache.folder)))
        read = counter()
        epochs = [_epoch(spec, loader, dataset, barrier)]
        # A cold trial never goes on to a second epoch, which would find its data cached.
        while warm and perf_counter() < epochs[0].start + spec.seconds:
            epochs.append(_epoch(spec, loader, dataset))
        read = counter() - read
        barrier()
        labels = None
        if dataset is not None:
            labels = dataset.labels if dataset.classes and "label" in dataset.fields else None
            dataset.close()
        if warm:
            cached = pagecache.cached_share(case.copy.files(spec.home))
    check_page_cache(warm, cached)
    first, last = warm_up or epochs[0], epochs[-1]
    gaps = np.concatenate([np.diff([epoch.start, *epoch.arrivals]) for epoch in epochs])
    delivered = sum(len(batch) for epoch in epochs for batch in epoch.indices)
    trial = Trial(
        seconds=sum(epoch.seconds for epoch in epochs),
        epochs=len(epochs),
        fresh=delivered // case.reuse,
        delivered=delivered,
        first_batch_seconds=first.arrivals[0] - first.waited - start,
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
        utilisation=last.utilisation if last.steps else None,
        queued_seconds=sum(epoch.queued_seconds for epoch in epochs),
        others_seconds=sum(epoch.others_seconds for epoch in epochs),
        step_seconds=median(last.steps) if last.steps else None,
    )
    if case.reader != YOURS and dataset is not None:
        trial = replace(
            trial,
            diversity=None if labels is None else quality.diversity(last.indices, labels),
            neighbours=quality.neighbours(last.indices, len(dataset)),
            reuse_distance=quality.reuse_distance(last.indices, case.reuse)
            if case.reuse > 1
            else None,
        )
    return trial, np.unique(np.concatenate(epochs[0].indices))


def verify(spec: TrialSpec) -> float | None:
    """Check the pixels, which a timed trial could not. Returns the ceiling of decoding."""
    copy, options = spec.case.copy, {"batch_size": spec.sizing.batch_size, "device": spec.device}
    if spec.job.dataset is not None:
        if spec.case.reader not in (YOURS, TORCH):
            with _blaming(spec):
                path, device = copy.source_in(spec.home), resolve(spec.device)
                check_as_under_torch(spec.job, path, spec.case.reader, device)
        return None
    with copy.open(spec.data, spec.case.opened_by, {}) as dataset:
        part, checked = dataset, np.arange(len(copy.checksums))
        if copy.checked is not None:
            part, checked = subset(dataset, copy.checked), copy.checked
        indices, found = stored_checksums(part, spec.loader_size, **options)
        check_checksums(checked[indices], found, copy.checksums)
        check_counts([indices], len(checked), 1)
        return decode_rate(dataset, spec.loader_size)


def _set_page_cache(spec: TrialSpec, folder: Path | None) -> float | None:
    """Returns the share of the data that is then cached, where that can be known."""
    files, warm = spec.case.copy.files, spec.case.warm
    if warm and folder is None:
        raise UnsupportedError("what comes over HTTP has no page cache; use --cache ram")
    if warm:
        pagecache.load(files(spec.home))
        return None
    if spec.case.storage.profile is not None or folder is None:
        return 0.0  # A bucket, or a new mount. Looking would cache its folders.
    return pagecache.evict(files(folder))


def _cache_for(spec: TrialSpec, stack: ExitStack) -> Cache | None:
    kind = spec.case.cache.partition(":")[0]
    capacity = max(1, round(spec.samples * cache_share(spec.case.cache)))
    if kind == "disk":
        return Cache(capacity, stack.enter_context(scratch_folder(spec.local)))
    return Cache(capacity) if kind == "ram" else None


def _epoch(
    spec: TrialSpec,
    loader: TimedLoader,
    dataset: Dataset | None,
    wait: Callable[[], None] = lambda: None,
) -> Epoch:
    job = spec.job

    def step(batch: dict[str, Any]) -> None:
        if job.step is None:
            sleep(spec.step_time or 0)
        else:
            with job.step.blamed():
                job.step.load()(job.as_users_batch(batch))

    if job.step and spec.step_time:
        job.step.load()  # Before the clock starts.
    epoch = time_epoch(loader, step if spec.step_time else None, wait)
    # The user's loader does not say what it delivered, and their step may have changed it.
    if spec.case.reader != YOURS:
        check_counts(epoch.indices, spec.samples, spec.case.reuse)
    if dataset is None or spec.case.reader == YOURS or (job.step and spec.step_time):
        epoch.kept.clear()
        return epoch
    # The user's own steps of the Loader may change any field, or drop it.
    of_image = job.preset or job.takes_images or job.function
    labelled = of_image and "label" in dataset.fields
    while epoch.kept:
        if of_image and not job.takes_images:
            check_fields(epoch.kept[-1], dataset.fields)
        if job.transform:
            batch = without_listed(epoch.kept.pop(), dataset.fields)
            check_transformed(batch, dataset.labels if labelled else None)
        else:
            check_content(epoch.kept.pop(), dataset.fields, spec.case.copy.checksums)
    return epoch
