"""Passes that torch's own iterator makes, with the dataset still fused and watched.

It imports little, since `exec --observe` needs no more than this.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, dataloader, get_worker_info

# All that torch's iterators read of a loader.
SETTINGS = (
    *("dataset", "batch_size", "sampler", "batch_sampler", "num_workers", "collate_fn"),
    *("pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
    *("_index_sampler", "_auto_collation", "_dataset_kind", "_IterableDataset_len_called"),
)
# The seconds of each step that was not fused, by its name and the reason.
Unfused = dict[tuple[str, str], float]
_START_METHODS = ("fork", "spawn", "forkserver")


def settings_of(loader: Any, **changes: Any) -> Any:
    """As they are now. Holding these does not keep the loader, and so its workers, alive."""
    settings = {name: getattr(loader, name, None) for name in SETTINGS}
    return SimpleNamespace(**settings | changes)


def reason_to_delegate(loader: Any) -> str | None:
    """Why fmtbench's workers would not do as torch's do."""
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return "its dataset is a DataPipe"
    if isinstance(loader.dataset, IterableDataset):
        return "its dataset is an IterableDataset"
    if loader.num_workers and getattr(loader, "in_order", True) is False:
        return "it has in_order=False"
    context = loader.multiprocessing_context
    if context is not None and context.get_start_method() not in _START_METHODS:
        return "it has a multiprocessing context of its own"
    return None


class Surroundings:
    """What goes on around the making of samples, in whichever process makes them."""

    def prepare(self) -> None:
        """In the caller before workers start, and again in each that is spawned."""

    def fetching(self, dataset: Any, count: int) -> AbstractContextManager[Unfused]:
        """Around the making of `count` samples of a dataset, which may be a twin."""
        return nullcontext({})


def count_of(keys: Any) -> int:
    return len(keys) if hasattr(keys, "__len__") else 1


def _fused(dataset: Any, fuse: bool, around: Surroundings) -> Any:
    around.prepare()
    # torch shards and seeds a DataPipe by walking through it.
    if not fuse or isinstance(dataset, IterDataPipe | MapDataPipe):
        return dataset
    from fmtbench.transforms.libraries.fusing import twin

    return twin(dataset)


@dataclass
class _Fetcher:
    """Around torch's, which makes a batch of its keys."""

    inner: Any
    around: Surroundings

    def fetch(self, keys: Any) -> Any:
        count = count_of(keys) if self.inner.auto_collation else 1
        with self.around.fetching(self.inner.dataset, count):
            return self.inner.fetch(keys)


def _start_worker(
    users: Callable[[int], None] | None, fuse: bool, around: Surroundings, number: int
) -> None:
    """torch makes its fetcher next. This process is the loader's alone, so that can be changed."""
    if users is not None:
        users(number)
    kinds: Any = dataloader._DatasetKind
    usual, info = kinds.create_fetcher, get_worker_info()

    def create(kind: int, dataset: Any, *more: Any) -> Any:
        if info is None or dataset is not info.dataset:
            return usual(kind, dataset, *more)
        return _Fetcher(usual(kind, _fused(dataset, fuse, around), *more), around)

    kinds.create_fetcher = staticmethod(create)


def torchs_iterator(loader: Any, fuse: bool, around: Surroundings) -> Any:
    fused = _fused(loader.dataset, fuse, around)  # Kernels load before any fork.
    if loader.num_workers:
        start = partial(_start_worker, loader.worker_init_fn, fuse, around)
        return dataloader._MultiProcessingDataLoaderIter(settings_of(loader, worker_init_fn=start))
    iterator: Any = dataloader._SingleProcessDataLoaderIter(settings_of(loader, dataset=fused))
    iterator._dataset_fetcher = _Fetcher(iterator._dataset_fetcher, around)
    return iterator
