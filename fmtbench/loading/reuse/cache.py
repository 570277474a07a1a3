"""`fmtbench.Cache`: stored samples kept near at hand from one epoch to the next."""

import hashlib
import math
import os
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fmtbench.core.buffers import anonymous_file
from fmtbench.core.columns import Array, Columns, merge, objects
from fmtbench.core.errors import StorageError, UsageError, cause
from fmtbench.core.units import parse_bytes
from fmtbench.dataset.base import Dataset
from fmtbench.formats.base import column_of
from fmtbench.loading.collate import unshared
from fmtbench.loading.reuse.settings import check_capacity
from fmtbench.storage.records import Records

_LENGTH_BYTES = 4


@dataclass(frozen=True)
class Cache:
    """Keep samples as they are first read, until full, and never evict. The order is unchanged.

    Args:
        capacity: A number of samples, or a size such as "2GB". None is the whole dataset.
        folder: Where to keep the cache as a file, which ranks and later runs share. It should be
            on a local disk. Without it the cache is in memory, for one loader.
    """

    capacity: int | str | None = None
    folder: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_capacity(self.capacity)


class CachedReads:
    def __init__(self, dataset: Dataset, cache: Cache) -> None:
        self._dataset = dataset
        in_bytes = isinstance(cache.capacity, str)
        self._limits = (
            parse_bytes(str(cache.capacity)) if in_bytes else math.inf,
            math.inf if in_bytes or cache.capacity is None else int(cache.capacity),
        )
        if cache.folder is None:
            self._records = Records(anonymous_file(), len(dataset), on_disk=False)
            return
        if not dataset.fields:
            raise UsageError(
                "A cache on disk cannot tell when another library's dataset has changed. "
                "Use Cache() in memory, or convert the dataset with fmtbench.convert."
            )
        digest = hashlib.sha256(dataset.version().encode()).hexdigest()[:32]
        path = Path(cache.folder) / f"fmtbench-{digest}.cache1"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            self._records = Records(descriptor, len(dataset), on_disk=True)
        except OSError as error:
            raise StorageError(
                f"Cannot keep a cache in {path.parent}: {cause(error)}. Choose a local folder."
            ) from error

    def read(self, indices: Array) -> tuple[Columns, int]:
        """As `Dataset.read`, with the number of samples that came from the cache."""
        records = self._records.get(indices)
        held = np.array([record is not None for record in records])
        pieces = []
        if held.any():
            pieces.append((np.flatnonzero(held), self._unpack([*filter(None, records)])))
        if not held.all():
            pieces.append((np.flatnonzero(~held), self._read_and_keep(indices[~held])))
        return pieces[0][1] if len(pieces) == 1 else merge(len(indices), pieces), int(held.sum())

    def _read_and_keep(self, indices: Array) -> Columns:
        columns = self._dataset.read(indices)
        if self._records.has_room(*self._limits):
            try:
                self._records.add(indices, self._pack(columns), *self._limits)
            except OSError as error:
                self._limits = (0, 0)
                warnings.warn(f"The cache has stopped growing: {cause(error)}.", stacklevel=1)
        return columns

    def _pack(self, columns: Columns) -> list[bytes]:
        fields = self._dataset.fields
        if not fields:
            # Only ever in memory, so nobody else has had a hand in these pickles.
            rows = zip(*map(unshared, columns.values()), strict=True)
            return [pickle.dumps(dict(zip(columns, row, strict=True))) for row in rows]
        parts = [
            [
                value.tobytes() if field.dense else len(value).to_bytes(_LENGTH_BYTES) + value
                for value in columns[name]
            ]
            for name, field in fields.items()
        ]
        return [*map(b"".join, zip(*parts, strict=True))]

    def _unpack(self, records: list[bytes]) -> Columns:
        if not self._dataset.fields:
            samples = [*map(pickle.loads, records)]
            return {name: objects([sample[name] for sample in samples]) for name in samples[0]}
        columns, rests = {}, [memoryview(record) for record in records]
        for name, field in self._dataset.fields.items():
            if field.dense:
                size = field.nbytes
                columns[name] = column_of(field, [rest[:size] for rest in rests])
                rests = [rest[size:] for rest in rests]
            else:
                cuts = [(r, _LENGTH_BYTES + int.from_bytes(r[:_LENGTH_BYTES])) for r in rests]
                columns[name] = objects([bytes(rest[_LENGTH_BYTES:end]) for rest, end in cuts])
                rests = [rest[end:] for rest, end in cuts]
        return columns
