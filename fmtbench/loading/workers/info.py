"""Making a worker process look like one of torch's to code that calls `get_worker_info()`."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate, worker

from fmtbench.loading.collate import stack_tensors

_described_in: int | None = None


def describe_worker(number: int, count: int, seed: int, dataset: Any) -> None:
    global _described_in
    _described_in = os.getpid()
    worker._worker_info = worker.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )
    # In a worker, torch would stack each batch in new pages of /dev/shm, which may be small.
    if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = _stack


def _stack(batch: Sequence[torch.Tensor], *, collate_fn_map: object = None) -> torch.Tensor:
    return stack_tensors(batch)


def note_seed(seed: int) -> None:
    """In a worker process that has just seeded torch. Elsewhere it does nothing."""
    if _described_in == os.getpid() and (info := worker.get_worker_info()):
        describe_worker(info.id, info.num_workers, seed, info.dataset)
