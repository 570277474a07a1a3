"""A checksum for each sample, the same from the source and from a delivered batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, checksum
from fmtbench.core.schema import Fields


def checksums_of(batch: Mapping[str, Any], fields: Fields) -> Array:
    columns = [
        (batch[name].permute(0, 2, 3, 1) if field.mode else batch[name]).cpu().numpy()
        for name, field in fields.items()
    ]
    return np.array([checksum(*values) for values in zip(*columns, strict=True)], np.uint32)
