"""The user's own Dataset under each loader that can take it."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fmtbench.bench.data.items import dataset_at
from fmtbench.bench.job.job import Job, tensors_in
from fmtbench.bench.settings import EXEC, TORCH
from fmtbench.bench.trial.baselines import moved
from fmtbench.bench.trial.checks import CheckError
from fmtbench.compat.loader import DataLoader
from fmtbench.compat.script.takeover import taken_over
from fmtbench.core.columns import Array
from fmtbench.core.randomness import seeded_globals
from fmtbench.loading.order.ranks import ALONE, Ranks

_CHECKED = 8


class DatasetLoader:
    """The loader that the advice would name, with an epoch that is cut short."""

    executor = "dataloader"

    def __init__(
        self,
        job: Job,
        path: Path,
        reader: str,
        device: torch.device,
        *,
        batch_size: int,
        workers: int,
        seed: int = 0,
        ranks: Ranks = ALONE,
        process_on: str = "auto",
    ) -> None:
        self.workers, self.device, self._process_on = workers, device, process_on
        self._job, self._reader, self._batch_size = job, reader, batch_size
        self._dataset = dataset_at(job, path)
        self._order = ranks.share(np.random.default_rng(seed).permutation(len(self._dataset)))

    def truncate(self, samples: int) -> None:
        self._order = self._order[:samples]

    def __len__(self) -> int:
        return -(-len(self._order) // self._batch_size)

    def epoch_batches(self, ready: Callable[[], None]) -> Iterator[dict[str, Any]]:
        size = self._batch_size
        indices: list[Array] = np.split(self._order, range(size, len(self._order), size))

        keys = [each.tolist() for each in indices]

        def announced() -> Iterator[list[int]]:
            ready()  # torch asks for the first batch as soon as its workers are up.
            yield from keys

        options: dict[str, Any] = {"batch_sampler": keys, "num_workers": self.workers}
        options |= {} if self._job.stacks else {"collate_fn": list}
        torchs = partial(torch.utils.data.DataLoader, pin_memory=self.device.type == "cuda")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            if self._reader == TORCH:
                options["batch_sampler"] = announced()
                batches = iter(torchs(self._dataset, **options))
            else:
                ours = partial(DataLoader, device=self.device, process_on=self._process_on)
                loader = (torchs if self._reader == EXEC else ours)(self._dataset, **options)
                batches = taken_over(loader) if self._reader == EXEC else iter(loader)
                ready()
        for batch, own in zip(batches, indices, strict=True):
            yield {"theirs": moved(batch, self.device), "index": torch.from_numpy(own)}


def first_batch(job: Job, path: Path, reader: str, device: torch.device, size: int) -> Any:
    with seeded_globals(np.random.default_rng(0)):
        loader = DatasetLoader(job, path, reader, device, batch_size=size, workers=0)
        return next(loader.epoch_batches(lambda: None))["theirs"]


def check_as_under_torch(job: Job, path: Path, reader: str, device: torch.device) -> None:
    """Pixels may differ by rounding. So may all that two passes under torch differ in."""
    readers = (TORCH, TORCH, reader)
    theirs, again, ours = (
        [*tensors_in(first_batch(job, path, r, device, _CHECKED))] for r in readers
    )
    if [each.dtype for each in theirs] != [each.dtype for each in ours]:
        raise CheckError("a batch does not hold what it does under torch's DataLoader")
    for one, other, own in zip(theirs, again, ours, strict=False):
        if one.shape == other.shape != own.shape:
            raise CheckError(f"a batch came as {[*own.shape]}, and not as {[*one.shape]}")
        if one.ndim < 3 and torch.equal(one, other) and not torch.allclose(one, own, atol=1e-3):
            raise CheckError("a batch came with other targets than under torch's DataLoader")
