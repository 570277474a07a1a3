"""The baseline: loose files, decoded by Pillow, under torch's own DataLoader."""

import warnings
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
import torch

from fmtbench.dataset.base import Dataset
from fmtbench.loading.collate import batch_of_columns
from fmtbench.loading.order.ranks import ALONE, Ranks


class _Batches(torch.utils.data.Dataset[Any]):
    """Whole batches, so that DataLoader spends nothing on collating."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getitem__(self, indices: Any) -> dict[str, Any]:
        columns = self._dataset.decode(indices, self._dataset.read(indices))
        batch = batch_of_columns(columns, self._dataset.fields, torch.channels_last)
        return batch | {"index": torch.from_numpy(indices)}


class BaselineLoader:
    """As much of `Loader` as a trial uses."""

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
        # When it first asked for a sample, which is after its workers have started.
        self.began = 0.0
        self._dataset, self._batch_size = dataset, batch_size
        self._ranks = ranks
        self._samples, self._rng = len(dataset), np.random.default_rng(seed)

    def truncate(self, samples: int) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return -(-self._samples // self._batch_size)

    def _order(self) -> Iterator[Any]:
        order = self._ranks.share(self._rng.permutation(len(self._dataset)))[: self._samples]
        self.began = perf_counter()
        yield from np.split(order, range(self._batch_size, len(order), self._batch_size))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with warnings.catch_warnings():
            # More workers than cores is right for slow storage.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = torch.utils.data.DataLoader(
                _Batches(self._dataset),
                batch_size=None,
                sampler=self._order(),
                num_workers=self.workers,
                pin_memory=self.device.type == "cuda",
            )
            batches = iter(loader)
        return (
            {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
            for batch in batches
        )
