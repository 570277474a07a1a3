"""Timing the stages of loading alone, for their ceilings."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np
import torch

from fmtbench.core.resources import usable_cores
from fmtbench.core.schema import Resize
from fmtbench.dataset.base import Dataset
from fmtbench.images.geometry import fitted
from fmtbench.loading.device import copier_for, resolve, synchronize

_SECONDS = 0.1


def _best_rate(action: Callable[[], object]) -> float:
    """Calls a second, by the quickest call, since a ceiling is what it can do undisturbed."""
    deadline, times = perf_counter() + _SECONDS, list[float]()
    while len(times) < 2 or perf_counter() < deadline:
        start = perf_counter()
        action()
        times.append(perf_counter() - start)
    return 1 / min(times)


def decode_rate(dataset: Dataset, size: str | None) -> float | None:
    """Samples a second: one core's rate, times the cores."""
    if size is None and all(field.dense for field in dataset.fields.values()):
        return None
    torch.set_num_threads(1)
    indices = np.arange(min(len(dataset), 64))
    framings = [partial(fitted, Resize.of(size))] * len(indices) if size else None
    decode = partial(dataset.decode, indices, dataset.read(indices), framings)
    return usable_cores() * len(indices) * _best_rate(decode)


def copy_rate(batch: tuple[str, int, int]) -> float | None:
    """Samples a second onto a device, given with a batch's samples and a sample's bytes."""
    device, samples, size = resolve(batch[0]), *batch[1:]
    copier, tensor = copier_for(device), torch.zeros(samples, size, dtype=torch.uint8)
    if copier is None:
        return None

    def copy() -> None:
        for _ in range(8):
            copier.receive(copier.send(tensor))
        synchronize(device)

    return 8 * samples * _best_rate(copy)
