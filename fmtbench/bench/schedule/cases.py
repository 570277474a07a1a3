"""The cases of a run."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from fmtbench.bench.data.copies import Copy, Data
from fmtbench.bench.job.job import Job
from fmtbench.bench.settings import BASELINE, DATASET_READERS, NO_CACHE, YOURS, RunSettings
from fmtbench.bench.storage.spec import Storage
from fmtbench.bench.trial.spec import Case, Sizing
from fmtbench.core.errors import UsageError
from fmtbench.formats import FOLDER
from fmtbench.loading.reuse.settings import DEFAULT_CAPACITY_BYTES

# For a worker to make a batch.
_BATCH_SECONDS = 0.2


def plan_cases(
    settings: RunSettings, storages: list[Storage], copies: list[Copy]
) -> Iterator[Case]:
    for clients in sorted(settings.clients):
        yield from (replace(case, clients=clients) for case in _cases(settings, storages, copies))


def _cases(settings: RunSettings, storages: list[Storage], copies: list[Copy]) -> Iterator[Case]:
    shuffles, amounts = settings.shuffles or ("block",), sorted(settings.reuse)
    for storage, page_cache in product(storages, settings.page_caches):
        if settings.dataset:
            for copy in copies:
                readers = [YOURS] * bool(settings.baseline and copy.is_source) + [*DATASET_READERS]
                yield from (Case(copy, storage, each, page_cache, "global", 1) for each in readers)
            continue
        for shuffle, copy in product(shuffles, copies):
            named = copy.format in (settings.formats or [copy.format])
            asked = named and not (copy.control or copy.extra)
            ways = [*product(settings.readers, amounts, settings.caches)] if asked else []
            # Every comparison needs its baseline, whatever else was asked for.
            if (copy.is_source or copy.control) and BASELINE not in ways:
                ways.insert(0, BASELINE)
            if copy.is_source and settings.baseline:
                ways.insert(0, (YOURS, 1, NO_CACHE))
            for reader, reuse, cache in ways:
                yield Case(copy, storage, reader, page_cache, shuffle, reuse, cache)
        # Direct readers nearly tie, so one format stands for all in other encodings and shuffles.
        reader = "direct" if "direct" in settings.readers else "library"
        stored = [copy for copy in copies if copy.format != FOLDER]
        for copy in (each for each in stored if each.format == stored[0].format):
            others = [*product(shuffles, amounts)] if copy.extra else []
            others += [("global", 1)] * (reader == "direct" and not settings.shuffles)
            for shuffle, reuse in others:
                yield Case(copy, storage, reader, page_cache, shuffle, reuse, extra=True)


def largest_batch(settings: RunSettings, sample_seconds: float) -> int:
    """A step is timed on batches of the usual size, however slow they are."""
    size = settings.usual_batch_size
    while size > 2 and size * sample_seconds > _BATCH_SECONDS and settings.transforms:
        size //= 2
    return settings.usual_batch_size if settings.step or settings.step_time else size


def sizing_for(settings: RunSettings, data: Data, job: Job) -> Sizing:
    count = data.count // max(settings.clients)
    if not count:
        raise UsageError(f"{data.count:,} samples are too few for that many clients.")
    # Room for the schedule of the greatest reuse, however the epoch divides into windows.
    batches = 2 * (max(settings.reuse) + 1)
    fitting = 2 ** max(0, (count // (2 * batches)).bit_length() - 1)
    usual = min(job.largest_batch or settings.usual_batch_size, fitting)
    batch = min(settings.batch_size or job.batch_size or usual, count)
    # A ring that held most of the data would measure memory.
    ring = min(DEFAULT_CAPACITY_BYTES // max(1, data.decoded_bytes), count // 4)
    return Sizing(batch, min(count, max(ring, batches * batch)))
