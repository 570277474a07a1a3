"""A whole dataset on the device, from which batches are gathered there."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import torch

from fmtbench.core import forks
from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError, UsageError
from fmtbench.core.resources import spare_memory
from fmtbench.core.units import show_bytes
from fmtbench.dataset.base import Traits
from fmtbench.loading.collate import Batch, unequal_shapes
from fmtbench.loading.device import Copier, copier_for
from fmtbench.loading.order.plan import Plan
from fmtbench.loading.pipeline import Stats


def _room_on(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else spare_memory()


def require_room(needed: int, free: int, where: object) -> None:
    if needed > free:
        raise UsageError(
            f"preload=True needs {show_bytes(needed)}, and {where} has "
            f"{show_bytes(free)} free. Use cache=fmtbench.Cache(capacity) instead."
        )


def copy_to(images: Array, device: torch.device) -> torch.Tensor:
    require_room(images.nbytes, _room_on(device), device)
    return torch.from_numpy(images).to(device)


class Preloaded:
    def __init__(
        self, batches: Iterable[Batch], traits: Traits, count: int, device: torch.device
    ) -> None:
        """`batches` hold the dataset in the order of its storage."""
        self._device, self._traits, filled = device, traits, 0
        self._tensors: Batch = {}
        for batch in batches:
            self._tensors = self._tensors or self._allocate(batch, count)
            for name, tensor in self._tensors.items():
                if batch[name].shape[1:] != tensor.shape[1:]:
                    raise unequal_shapes(name)
                tensor[filled : filled + len(batch[name])] = batch[name]
            filled += len(batch["index"])

    def _allocate(self, batch: Batch, count: int) -> Batch:
        for name, value in batch.items():
            if not isinstance(value, torch.Tensor):
                raise UnsupportedError(
                    f"Only tensors can be preloaded, and {name!r} is not one. "
                    "Use cache=fmtbench.Cache() instead."
                )
        needed = count * sum(value[0].nbytes for value in batch.values())
        require_room(needed, _room_on(self._device), self._device)
        return {
            name: torch.empty(
                (count, *value.shape[1:]),
                dtype=value.dtype,
                device=self._device,
                memory_format=torch.contiguous_format
                if value.is_contiguous()
                else torch.channels_last,
            )
            for name, value in batch.items()
        }

    def run(self, plan: Plan, first: int, stats: Stats) -> Generator[Any, None, None]:
        """Each batch from number `first` on."""
        # A plain `to` would wait for all the work that the caller has queued on a GPU.
        with closing(copier_for(self._device) or Copier(self._device)) as copier:
            for step in plan.steps(first):
                rows = self._traits.rows_of(plan.fetch.indices[step.positions])
                sent = copier.send(torch.from_numpy(rows))
                indices = copier.receive(sent)
                stats.cached += len(indices)
                yield {name: _gather(tensor, indices) for name, tensor in self._tensors.items()}


def _gather(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        return _gather(tensor.permute(0, 2, 3, 1), indices).permute(0, 3, 1, 2)
    # As bytes, since torch does not index every dtype.
    with forks.openmp_guard():
        rows = tensor.reshape(len(tensor), -1).view(torch.uint8).index_select(0, indices)
    return rows.view(tensor.dtype).reshape(len(indices), *tensor.shape[1:])
