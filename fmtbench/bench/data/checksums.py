"""A checksum for each sample, the same from the source and from a delivered batch."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from fmtbench.core.columns import Array, checksum
from fmtbench.core.listed import pack
from fmtbench.core.schema import Field, Fields
from fmtbench.dataset.base import Dataset, Sample
from fmtbench.loading.loader import Loader


def _as_stored(values: Any, field: Field) -> Any:
    if field.listed:
        return [
            pack(value if isinstance(value, str | list) else value.cpu(), field) for value in values
        ]
    return (values.permute(0, 2, 3, 1) if field.mode else values).cpu().numpy()


def checksums_of(batch: Mapping[str, Any], fields: Fields) -> Array:
    columns = [_as_stored(batch[name], field) for name, field in fields.items()]
    return np.array([checksum(*values) for values in zip(*columns, strict=True)], np.uint32)


def _summed(fields: Fields, sample: Sample, rng: object) -> Sample:
    batch = {
        n: [sample[n]] if f.listed else torch.as_tensor(sample[n])[None] for n, f in fields.items()
    }
    return {"checksum": int(checksums_of(batch, fields)[0])}


def stored_checksums(dataset: Dataset, size: str | None, **options: Any) -> tuple[Array, Array]:
    """The index and the checksum of each sample that a Loader delivers in order."""
    fields, indices, found = dataset.fields, [], []
    # Images of several sizes do not batch, so the workers sum them.
    stack = size is not None or all(f.shape is not None or f.listed for f in fields.values())
    summing = None if stack else partial(_summed, fields)
    for batch in Loader(dataset, shuffle=False, size=size, transform=summing, **options):
        indices.append(batch["index"].cpu().numpy())
        found.append(checksums_of(batch, fields) if stack else batch["checksum"].cpu().numpy())
    return np.concatenate(indices), np.concatenate(found).astype(np.uint32)
