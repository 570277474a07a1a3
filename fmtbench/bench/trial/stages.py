"""Timing the stages of loading alone, for their ceilings, and looking at what is stored."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from time import perf_counter

import numpy as np
import torch

from fmtbench.bench.data.copies import Data
from fmtbench.bench.job.fidelity import Reference
from fmtbench.bench.job.job import Job
from fmtbench.bench.job.steps import Steps
from fmtbench.bench.results.crowding import own_clock
from fmtbench.bench.results.file import Variant, VariantInfo
from fmtbench.core import buffers, forks
from fmtbench.core.resources import usable_cores
from fmtbench.core.schema import Resize
from fmtbench.dataset.base import Dataset
from fmtbench.images import jpeg
from fmtbench.images.geometry import fitted
from fmtbench.loading.device import copier_for, resolve, synchronize

_SECONDS = 0.1
# The first samples, which are a random choice of the source.
_ASSESSED, _TIMED = 64, 16


def _best_rate(action: Callable[[], object]) -> float:
    """Calls a second, by the quickest call, since a ceiling is what it can do undisturbed."""
    deadline, times = perf_counter() + _SECONDS, list[float]()
    while len(times) < 2 or perf_counter() < deadline:
        start = own_clock()
        action()
        times.append(max(own_clock() - start, 1e-6))
    return 1 / min(times)


def decode_rate(dataset: Dataset, size: str | None) -> float | None:
    """Samples a second: one core's rate, times the cores."""
    if size is None and all(field.dense for field in dataset.fields.values()):
        return None
    torch.set_num_threads(1)
    jpeg.load_kernel()  # As a loader does.
    indices = np.arange(min(len(dataset), 64))
    framings = [partial(fitted, Resize.of(size))] * len(indices) if size else None
    decode = partial(dataset.decode, indices, dataset.read(indices), framings)
    return usable_cores() * len(indices) * _best_rate(decode)


def assess(asked: tuple[Job, Data]) -> list[VariantInfo]:
    """For each thing that is stored: what it loses, and how long the transform's steps take."""
    (job, data), found = asked, dict[Variant, VariantInfo]()
    torch.set_num_threads(1)  # As in a worker.
    chosen, reference = range(min(data.count, _ASSESSED)), None
    with job.transform.blamed() if job.transform else nullcontext():
        for copy in (copy for copy in data.copies if not copy.control):
            if copy.variant in found:
                continue
            with copy.open(data.folder, "direct", {}, strictly=False) as dataset:
                samples, steps = dataset.__getitems__(chosen), Steps(job, dataset.fields)
            fidelity = None
            if copy.is_source:
                reference = Reference(steps, samples)
            elif reference and (copy.size or copy.encoding == "jpeg"):
                shrunk = bool(job.side and copy.size and copy.size.isdigit())
                fidelity = reference.fidelity(samples, shrunk)
            found[copy.variant] = VariantInfo(copy.variant, fidelity, steps.times(samples[:_TIMED]))
    return [*found.values()]


def start_device(name: str) -> None:
    """Pay for a GPU's context, its stream and the first pinned memory before any clock starts."""
    device = resolve(name)
    if device.type == "cuda":
        # torch's DataLoader pins on the current GPU, which is otherwise the first on every rank.
        torch.cuda.set_device(device)
        forks.freeze_in_every_fork()
    if copier := copier_for(device):
        with closing(copier):
            copier.receive(copier.send(torch.zeros(1))).add_(1)
        synchronize(device)


def copy_rate(batch: tuple[str, int, int]) -> float | None:
    """Samples a second onto a device, given with a batch's samples and a sample's bytes."""
    device, samples, size = resolve(batch[0]), *batch[1:]
    if (copier := copier_for(device)) is None:
        return None
    # From batch memory, as a loader's are. Any other is copied once more on its way.
    tensor = torch.from_numpy(buffers.Pool().lend(samples * size)).zero_()

    def copy() -> None:
        for _ in range(8):
            copier.receive(copier.send(tensor))
        synchronize(device)

    return 8 * samples * _best_rate(copy)
