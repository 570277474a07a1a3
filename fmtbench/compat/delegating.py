"""Passes that torch's own iterator makes, with the dataset still fused and watched.

It imports little, since `exec --observe` needs no more than this.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, dataloader
from torch.utils.data._utils import worker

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


class _Fetcher:
    """Stands for the dataset."""

    def __init__(self, loader: Any, fuse: bool, around: Surroundings) -> None:
        self._dataset, self._fuse, self._around = loader.dataset, fuse, around
        self._start: Callable[[int], None] | None = loader.worker_init_fn
        self._fused  # noqa: B018  Kernels load before any fork.

    @cached_property
    def _fused(self) -> Any:
        self._around.prepare()
        if not self._fuse:
            return self._dataset
        from fmtbench.transforms.libraries.fusing import twin

        return twin(self._dataset)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fused"}

    def start_worker(self, number: int) -> None:
        """The user's code looks for its own dataset there."""
        object.__setattr__(worker.get_worker_info(), "dataset", self._dataset)
        if self._start is not None:
            self._start(number)

    def __getitem__(self, key: Any) -> Any:
        with self._around.fetching(self._fused, 1):
            return self._fused[key]

    def __getitems__(self, keys: Any) -> Any:
        dataset = self._fused
        with self._around.fetching(dataset, count_of(keys)):
            together = getattr(dataset, "__getitems__", None)
            return together(keys) if together else [dataset[key] for key in keys]

    def __iter__(self) -> Iterator[Any]:
        return _Stream(self._fused, self._around)

    def __repr__(self) -> str:
        return str(self._dataset)


class _Stream(Iterator[Any]):
    """Unlike a generator, it goes on after an error if the dataset's iterator does."""

    def __init__(self, dataset: Any, around: Surroundings) -> None:
        self._dataset, self._samples, self._around = dataset, iter(dataset), around

    def __next__(self) -> Any:
        with self._around.fetching(self._dataset, 1):
            return next(self._samples)


def count_of(keys: Any) -> int:
    return len(keys) if hasattr(keys, "__len__") else 1


def torchs_iterator(loader: Any, fuse: bool, around: Surroundings) -> Any:
    settings = settings_of(loader)
    # torch shards and seeds a DataPipe by walking through it.
    if not isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        settings.dataset = fetcher = _Fetcher(loader, fuse, around)
        settings.worker_init_fn = fetcher.start_worker
    if loader.num_workers:
        return dataloader._MultiProcessingDataLoaderIter(settings)
    return dataloader._SingleProcessDataLoaderIter(settings)
