"""Whether a loader delivered what it should have. None of this is timed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fmtbench.bench.data.checksums import checksums_of
from fmtbench.bench.job.job import tensors_in
from fmtbench.bench.results.file import Trial
from fmtbench.bench.settings import NO_CACHE, YOURS
from fmtbench.bench.trial.spec import TrialSpec
from fmtbench.core.columns import Array
from fmtbench.core.errors import Error
from fmtbench.core.schema import Fields
from fmtbench.storage.stores import store_at

# The share of the data that may be cached before a cold trial, and uncached after a warm one.
CACHE_TOLERANCE = 0.02


class CheckError(Error):
    """A trial that must not count."""


def check_content(batch: Mapping[str, Any], fields: Fields, expected: Array) -> None:
    check_checksums(batch["index"].cpu().numpy(), checksums_of(batch, fields), expected)


def check_transformed(batch: Mapping[str, Any], labels: Array | None) -> None:
    """What a random transform should give is not known, so its pixels cannot be checked."""
    indices = batch["index"].cpu().numpy()
    for tensor in tensors_in(batch):
        if tensor.ndim and len(tensor) != len(indices):
            raise CheckError(f"a batch of {len(indices)} came with {len(tensor)} samples")
    if labels is not None and not np.array_equal(batch["label"].cpu(), labels[indices]):
        raise CheckError("a batch came with the labels of other samples")


def check_fields(batch: Mapping[str, Any], fields: Fields) -> None:
    for name in fields.keys() - batch.keys():
        raise CheckError(f"a batch came without its {name}")


def check_checksums(indices: Array, found: Array, expected: Array) -> None:
    if len(found) != len(indices):
        raise CheckError(f"a batch of {len(indices)} came with {len(found)} samples")
    wrong = indices[found != expected[indices]]
    if len(wrong):
        raise CheckError(f"sample {wrong[0]} was not delivered as the source has it")


def check_counts(batches: Sequence[Array], samples: int, times: int) -> None:
    _, uses = np.unique(np.concatenate([np.empty(0, np.int64), *batches]), return_counts=True)
    if len(uses) != samples:
        raise CheckError(f"{len(uses):,} different samples were delivered, not {samples:,}")
    if (uses != times).any():
        raise CheckError(f"a sample was delivered {uses[uses != times][0]} times, not {times}")
    if any(len(np.unique(batch)) < len(batch) for batch in batches):
        raise CheckError("a batch held a sample twice")


def check_disjoint(clients: Sequence[Array]) -> None:
    read = np.concatenate(clients)
    if len(np.unique(read)) < len(read):
        raise CheckError("two clients delivered the same sample")


def check_bytes(spec: TrialSpec, trial: Trial) -> None:
    """Of all the clients together, since those of one machine may read ahead for each other."""
    case = spec.case
    store = store_at(spec.data)
    counted = store.meter or case.storage.profile or store.local
    from_storage = not case.warm and case.cache == NO_CACHE and case.reader != YOURS
    # Half, because the samples that were read may be smaller than the mean.
    too_few = trial.storage_bytes < trial.fresh * case.copy.sample_bytes / 2
    if from_storage and (counted or trial.cached_share is None) and too_few:
        hint = ". Your Dataset must read each image from under the path that it is given"
        raise CheckError(
            f"not cold: only {trial.storage_bytes:,} bytes came from storage"
            + hint * bool(spec.job.dataset)
        )


def check_page_cache(warm: bool, cached: float | None) -> None:
    if warm:
        if cached is not None and cached < 1 - CACHE_TOLERANCE:
            raise CheckError(f"not warm: only {cached:.0%} of the data stayed cached")
    elif cached is not None and cached > CACHE_TOLERANCE:
        raise CheckError(
            f"not cold: {cached:.0%} of the data stayed cached after eviction. It is in memory "
            "(tmpfs) or another program has it mapped; use a disk, or --page-cache warm"
        )
