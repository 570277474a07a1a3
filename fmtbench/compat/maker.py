"""The DataLoader's batches: items of the user's dataset, through their `collate_fn`."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import Subset, default_collate, get_worker_info
from torch.utils.data._utils import collate
from torch.utils.data._utils.worker import _generate_state

from fmtbench.compat.items import FolderItems
from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.samples import acts_as
from fmtbench.dataset.base import Dataset, wrapped_indices
from fmtbench.dataset.wrapped import items_of
from fmtbench.loading.collate import map_tensors
from fmtbench.loading.job import Done, Maker, Request
from fmtbench.loading.reuse.held import Items
from fmtbench.loading.workers.info import describe_worker
from fmtbench.transforms.batching import Batching
from fmtbench.transforms.libraries.fusing import twin
from fmtbench.transforms.pending import is_pending


class Unread(Items):
    """Where nothing holds items, reading and transforming them are one call, which comes later."""

    def read(self, indices: Array) -> Columns:
        return {}


def source_of(dataset: Any, held: bool) -> Dataset:
    """An ImageFolder's reading is kept apart from its transform, which then runs for each use."""
    if acts_as(dataset, FolderItems):
        source: Dataset = dataset.source
        return source
    return Items(dataset) if held else Unread(dataset)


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


@dataclass
class ItemMaker(Maker):
    dataset: Dataset
    # The user's dataset, of which `dataset` is the `source_of`.
    items: Any
    collate: Callable[[Any], Any]
    # False where `batch_size` is None, and a key is that of one item.
    batched: bool
    worker_init_fn: Callable[[int], None] | None
    # Whether keys come from a plan, as an array, and not from the user's sampler.
    planned: bool
    fuse: bool
    resize = None

    def __post_init__(self) -> None:
        self.reads_for_itself = type(self.dataset) is Unread
        self._fused  # noqa: B018  Kernels load before any fork.

    @cached_property
    def _fused(self) -> Any:
        if self.fuse and isinstance(self.items, FolderItems):
            self.items.prepare()
        return twin(self.items) if self.fuse else self.items

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fused"}

    def start_worker(self, number: int, count: int, seed: int) -> None:
        """With the very seeds that torch gives, so that random transforms draw what they would."""
        random.seed(seed + number)
        torch.manual_seed(seed + number)
        np.random.seed(_generate_state(seed, number))  # type: ignore[no-untyped-call]
        describe_worker(number, count, seed + number, self.items)
        if self.worker_init_fn is not None:
            self.worker_init_fn(number)

    def indices_of(self, keys: Any) -> Array:
        if self.batched and type(self.dataset) is not Unread:
            return wrapped_indices(keys, len(self.dataset))
        return objects([keys.tolist() if self.planned else keys])

    def guarded(self, work: Callable[[], Done]) -> Done:
        try:
            return work()
        except Exception as error:
            return Done(Failure(error))

    def batch(self, request: Request, batching: Batching) -> Any:
        if not self.batched:
            return self.collate(self._fused[request.indices[0]])
        if self.collate is not default_collate:
            return self.collate(self._items(request, batching))
        unread = type(self.dataset) is Unread
        batching.reserve(len(request.indices[0] if unread else request.indices))
        items = self._items(request, batching)
        if not batching.has_rows:
            return default_collate(items)
        batch = _collated(items, batching)
        del items
        # The dataset has kept an image, which the caller must not be able to change.
        return map_tensors(_copy, batch) if batching.retained else batch

    def bare_batch(self, keys: Any) -> Any:
        try:
            return self.collate(items_of(self._fused, keys) if self.batched else self._fused[keys])
        except Exception as error:
            return Failure(error)

    def _items(self, request: Request, batching: Batching) -> Any:
        if type(self.dataset) is Unread:
            return _items_of(self._fused, request.indices[0], batching)
        if isinstance(self.dataset, Items):
            return self.dataset.items(request.indices, request.columns)
        return self.items.items(request.indices, request.columns, request.decoded, self.fuse)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_pending(tensor) else tensor.clone()


def _items_of(dataset: Any, keys: Any, batching: Batching) -> Any:
    if acts_as(dataset, Subset):
        return _items_of(dataset.dataset, [dataset.indices[key] for key in keys], batching)
    if getattr(dataset, "__getitems__", None):
        return items_of(dataset, keys)
    return [dataset[key] for key in batching.samples(keys)]


def _collated(items: Any, batching: Batching) -> Any:
    """As `default_collate`. Images that lie in their batch already are not copied."""
    usual = collate.default_collate_fn_map[torch.Tensor]

    def stack(tensors: Any, **named: Any) -> Any:
        stacked = batching.stacked(tensors, channels_last=False)
        return usual(tensors, **named) if stacked is None else stacked

    return collate.collate(
        items, collate_fn_map=collate.default_collate_fn_map | {torch.Tensor: stack}
    )
