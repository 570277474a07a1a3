"""The loaders that a trial can time: fmtbench's, and torch's own as the baseline."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fmtbench.bench.settings import NO_CACHE
from fmtbench.bench.trial.epoch import TimedLoader
from fmtbench.bench.trial.spec import TrialSpec
from fmtbench.dataset.base import Dataset
from fmtbench.loading.collate import batch_of_columns
from fmtbench.loading.device import resolve
from fmtbench.loading.loader import Loader
from fmtbench.loading.order.ranks import ALONE, Ranks
from fmtbench.loading.reuse.cache import Cache
from fmtbench.loading.reuse.settings import Reuse


class _Batches(torch.utils.data.Dataset[Any]):
    """Whole batches, so that DataLoader spends nothing on collating."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getitem__(self, indices: Any) -> dict[str, Any]:
        columns = self._dataset.decode(indices, self._dataset.read(indices))
        batch = batch_of_columns(columns, self._dataset.fields, torch.channels_last)
        return batch | {"index": torch.from_numpy(indices)}


class BaselineLoader:
    """Loose files, decoded by Pillow, under torch's DataLoader."""

    executor = "dataloader"

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        workers: int,
        seed: int,
        device: torch.device,
        ranks: Ranks = ALONE,
    ) -> None:
        self.workers, self.device = workers, device
        self._dataset, self._batch_size = dataset, batch_size
        self._ranks = ranks
        self._samples, self._rng = len(dataset), np.random.default_rng(seed)

    def truncate(self, samples: int) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return -(-self._samples // self._batch_size)

    def _order(self, ready: Callable[[], None]) -> Iterator[Any]:
        order = self._ranks.share(self._rng.permutation(len(self._dataset)))[: self._samples]
        # DataLoader asks for the first batch as soon as its workers are up.
        ready()
        yield from np.split(order, range(self._batch_size, len(order), self._batch_size))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.epoch_batches(lambda: None)

    def epoch_batches(self, ready: Callable[[], None]) -> Iterator[dict[str, Any]]:
        with warnings.catch_warnings():
            # More workers than cores is right for slow storage.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = torch.utils.data.DataLoader(
                _Batches(self._dataset),
                batch_size=None,
                sampler=self._order(ready),
                num_workers=self.workers,
                pin_memory=self.device.type == "cuda",
            )
            batches = iter(loader)
        return (
            {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
            for batch in batches
        )


class _FmtbenchLoader(Loader):
    repeats_epoch = False

    def epoch_batches(self, ready: Callable[[], None]) -> Iterator[dict[str, Any]]:
        if self.repeats_epoch:
            self.set_epoch(0)
        batches = iter(self)
        ready()
        return batches


def loader_for(spec: TrialSpec, dataset: Dataset, cache: Cache | None) -> TimedLoader:
    case, setup, batch_size = spec.case, spec.setup, spec.sizing.batch_size
    ranks = Ranks(spec.rank, case.clients, "drop")
    loader: BaselineLoader | _FmtbenchLoader
    if case.uses_dataloader:
        device = resolve(spec.device)
        loader = BaselineLoader(dataset, batch_size, setup.workers or 0, spec.seed, device, ranks)
    else:
        loader = _FmtbenchLoader(
            dataset,
            batch_size=batch_size,
            seed=spec.seed,
            shuffle=case.shuffle,
            size=spec.loader_size,
            reuse=Reuse(case.reuse, spec.sizing.ring_samples),
            cache=cache,
            preload=case.cache == "preload",
            workers=setup.workers,
            executor=setup.executor,
            device=spec.device,
            # It pays only where all the data fits in memory, which a sample of it would fake.
            read_ahead=False,
            **vars(ranks),
        )
        # An epoch that is cut short would otherwise be of other samples than the cache has seen.
        loader.repeats_epoch = case.cache != NO_CACHE
    loader.truncate(spec.samples)
    return loader
