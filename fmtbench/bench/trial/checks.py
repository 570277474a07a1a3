"""Whether a loader delivered what it should have. None of this is timed."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import Error
from fmtbench.core.schema import Fields


class CheckError(Error):
    """A trial that must not count."""


def checksum(values: Iterable[Any]) -> int:
    """Of one sample's values, in the order of its fields and as they are stored."""
    total = 0
    for value in values:
        total = zlib.crc32(np.asarray(value).tobytes(), total)
    return total


def checksums_of(batch: Mapping[str, Any], fields: Fields) -> Array:
    columns = [
        (batch[name].permute(0, 2, 3, 1) if field.kind == "image" else batch[name]).cpu().numpy()
        for name, field in fields.items()
    ]
    return np.array([checksum(values) for values in zip(*columns, strict=True)], np.uint32)


def check_content(batch: Mapping[str, Any], fields: Fields, expected: Array) -> None:
    indices, found = batch["index"].cpu().numpy(), checksums_of(batch, fields)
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
