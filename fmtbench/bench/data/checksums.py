"""A checksum for each sample, the same from the source and from a delivered batch."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.schema import Fields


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
