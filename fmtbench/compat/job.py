"""The work of a DataLoader's workers: items of the user's dataset, through their `collate_fn`."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.worker import _generate_state

from fmtbench.compat.folder import ImageFolder, StackedItems
from fmtbench.core.columns import Array, Columns
from fmtbench.dataset.base import Dataset, wrapped_indices
from fmtbench.dataset.wrapped import items_of
from fmtbench.loading.job import Done, Job
from fmtbench.loading.order.seeds import Seeds, Use
from fmtbench.loading.reuse.held import Items
from fmtbench.loading.reuse.ring import Rows
from fmtbench.loading.workers.info import describe_worker


def source_of(dataset: Any) -> Dataset:
    """An ImageFolder's reading is kept apart from its transform, which then runs for each use."""
    methods = ("__getitem__", "__getitems__", "__len__")
    plain = all(
        getattr(type(dataset), name, None) is getattr(ImageFolder, name) for name in methods
    )
    return dataset.source if plain else Items(dataset)


class Failure:
    """Takes a batch's place, since torch's iterator can go on after it has raised an error."""

    def __init__(self, error: Exception) -> None:
        info = get_worker_info()
        where = info and f"in DataLoader worker process {info.id}"
        self._error = ExceptionWrapper(where=where) if where else error  # type: ignore[no-untyped-call]

    def reraise(self) -> None:
        if isinstance(self._error, Exception):
            raise self._error
        self._error.reraise()  # type: ignore[no-untyped-call]


@dataclass(frozen=True, kw_only=True)
class TorchJob(Job):
    # The user's dataset, of which `dataset` is the `source_of`.
    items: Any
    # False where `batch_size` is None, and a key is that of one item.
    batched: bool
    worker_init_fn: Callable[[int], None] | None
    # Whether keys come from a plan, as an array, and not from the user's sampler.
    planned: bool

    @property
    def runs_user_code(self) -> bool:
        return True

    def snapshot(self) -> object:
        return self.dataset.snapshot()

    def in_worker(self, number: int, count: int, seed: int) -> Job:
        """With the very seeds that torch gives, so that random transforms draw what they would."""
        random.seed(seed + number)
        torch.manual_seed(seed + number)
        np.random.seed(_generate_state(seed, number))  # type: ignore[no-untyped-call]
        describe_worker(number, count, seed + number, self.items)
        if self.worker_init_fn is not None:
            self.worker_init_fn(number)
        return self

    @contextmanager
    def _seeded(self, needed: bool, seeds: Seeds, use: Use, number: int) -> Iterator[None]:
        yield

    def load(self, keys: Any, seeds: Seeds, number: int) -> Done:
        try:
            if self.batched and (self.cache or not isinstance(self.dataset, Items)):
                indices = wrapped_indices(keys, len(self.dataset))
                return super().load(indices, seeds, number)
            start, keys = perf_counter(), keys.tolist() if self.planned else keys
            batch = self._collated(items_of(self.items, keys) if self.batched else self.items[keys])
            return Done(batch, decode_seconds=perf_counter() - start)
        except Exception as error:
            return Done(Failure(error))

    def finish(self, indices: Array, rows: Rows, seeds: Seeds, number: int) -> Done:
        try:
            return super().finish(indices, rows, seeds, number)
        except Exception as error:
            return Done(Failure(error))

    @property
    def _borrows(self) -> bool:
        return True

    def _batch(self, indices: Array, columns: Columns, seeds: Seeds, number: int) -> Done:
        start = perf_counter()
        if isinstance(self.dataset, Items):
            items = self.dataset.items(indices, columns)
        else:
            items = self.items.items(indices, columns, self.decode_early)
        return Done(self._collated(items), decode_seconds=perf_counter() - start)

    def _collated(self, items: Sequence[Any]) -> Any:
        assert self.collate is not None
        images = items.stacked if isinstance(items, StackedItems) else None
        if images is not None and self.collate is default_collate:
            return [images, default_collate([target for _, target in items])]
        return self.collate(items)  # type: ignore[arg-type]
