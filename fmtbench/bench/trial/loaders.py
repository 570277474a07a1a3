"""fmtbench's two loaders, as a trial times them, and which loader a case takes."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fmtbench.bench.job.job import Job
from fmtbench.bench.settings import NO_CACHE, YOURS
from fmtbench.bench.trial.baselines import BaselineLoader, UsersLoader
from fmtbench.bench.trial.epoch import TimedLoader
from fmtbench.bench.trial.spec import TrialSpec
from fmtbench.bench.trial.theirs import DatasetLoader
from fmtbench.compat.items import FolderItems, Item
from fmtbench.compat.loader import DataLoader
from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError
from fmtbench.dataset.base import Dataset
from fmtbench.loading.device import resolve
from fmtbench.loading.loader import Loader
from fmtbench.loading.order.epochs import Epochs
from fmtbench.loading.order.ranks import ALONE, Ranks
from fmtbench.loading.reuse.cache import Cache
from fmtbench.loading.reuse.settings import Reuse


class _Loader(Loader):
    # A cache must meet the samples that it has seen, which an epoch cut short would not be.
    repeats_epoch = False

    def epoch_batches(self, ready: Callable[[], None]) -> Iterator[dict[str, Any]]:
        if self.repeats_epoch:
            self.set_epoch(0)
        batches = iter(self)
        ready()
        return batches


class _IndexedFolder(FolderItems):
    """Each target comes with its index, so that a trial can check what was delivered."""

    def items(self, indices: Array, *stored: Any) -> list[Item]:
        pairs = zip(super().items(indices, *stored), indices.tolist(), strict=True)
        return [(image, (target, index)) for (image, target), index in pairs]


class _DataLoader(DataLoader):
    executor, repeats_epoch = "process", False

    @property
    def workers(self) -> int:
        return self.num_workers

    @property
    def _planned(self) -> Epochs:
        assert isinstance(self._epochs, Epochs)
        return self._epochs

    def truncate(self, samples: int) -> None:
        self._planned.planner = replace(self._planned.planner, limit=samples)

    def epoch_batches(self, ready: Callable[[], None]) -> Iterator[dict[str, Any]]:
        if self.repeats_epoch:
            self._planned.set_epoch(0)
        batches = iter(self)
        ready()
        return ({"image": x, "label": y, "index": index} for x, (y, index) in batches)


def loader_of(
    job: Job,
    dataset: Dataset,
    shuffle: str,
    size: str | None,
    device: str,
    *,
    batch_size: int,
    workers: int | None,
    executor: str = "auto",
    seed: int = 0,
    ranks: Ranks = ALONE,
    preload: bool = False,
    process_on: str = "auto",
    **ring: Any,
) -> _Loader | _DataLoader:
    """The loader that the advice would name. `ring` is its reuse and its cache."""
    transform: Any = job.transform and job.transform.load()
    if preload and transform:
        raise UnsupportedError("a transform cannot run on data that is preloaded")
    options: dict[str, Any] = {"shuffle": shuffle, "device": device, "rank": ranks.rank} | ring
    options["process_on"] = process_on
    if not job.takes_images:
        # Reading ahead pays only where all the data fits in memory, which a sample would fake.
        options |= {"size": size, "transform": transform, "preload": preload, "seed": seed}
        options |= vars(ranks) | {"workers": workers, "executor": executor, "read_ahead": False}
        if job.scales_last and process_on != "device":
            options |= {"transform": transform[:-1], "batch_transform": transform[-1]}
        return _Loader(dataset, batch_size, **options)
    # DataLoader has no argument for that.
    vars(dataset)["reading_ahead"] = partial(copy.copy, dataset)
    if workers is None:
        # DataLoader has no default of its own, so it gets the Loader's.
        workers = Loader(dataset, batch_size, shuffle=shuffle, size=job.side or 224).workers
    options["world_size"] = ranks.world_size
    options["generator"] = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        folder = _IndexedFolder(dataset, transform)
        return _DataLoader(folder, batch_size, num_workers=workers, **options)


def loader_for(spec: TrialSpec, dataset: Dataset | None, cache: Cache | None) -> TimedLoader:
    case, setup, batch_size = spec.case, spec.setup, spec.sizing.batch_size
    ranks, device = Ranks(spec.rank, case.clients, "drop"), resolve(spec.device)
    loader: DatasetLoader | BaselineLoader | UsersLoader | _Loader | _DataLoader
    if case.reader == YOURS:
        if case.clients > 1 or not case.storage.mounted:
            raise UnsupportedError("your loader is timed alone, on a storage with paths")
        loader = UsersLoader(spec.job, case.copy.source_in(spec.home), device)
    elif dataset is None:
        loader = DatasetLoader(
            *(spec.job, case.copy.source_in(spec.home), case.reader, device),
            batch_size=batch_size,
            workers=setup.workers or 0,
            seed=spec.seed,
            ranks=ranks,
            process_on=spec.process_on,
        )
    elif case.uses_dataloader:
        workers = setup.workers or 0
        loader = BaselineLoader(dataset, batch_size, workers, spec.seed, device, ranks, spec.job)
    else:
        loader = loader_of(
            *(spec.job, dataset, case.shuffle, spec.loader_size, spec.device),
            batch_size=batch_size,
            workers=setup.workers,
            executor=setup.executor,
            seed=spec.seed,
            ranks=ranks,
            preload=case.cache == "preload",
            reuse=Reuse(case.reuse, spec.sizing.ring_samples),
            cache=cache,
            process_on=spec.process_on,
        )
        loader.repeats_epoch = case.cache != NO_CACHE
    loader.truncate(spec.samples)
    return loader
