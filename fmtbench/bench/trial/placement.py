"""Whether a loader that leaves its pixel work to the GPU really does, and gives the same images."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from fmtbench.bench.job.job import tensors_in
from fmtbench.bench.trial.checks import CheckError
from fmtbench.bench.trial.loaders import loader_for
from fmtbench.bench.trial.spec import Setup, TrialSpec
from fmtbench.core.errors import UnsupportedError
from fmtbench.core.randomness import seeded_globals
from fmtbench.loading.placement import FallbackWarning, are_tolerable, differences

# The loader checks its first batch by itself, and these go beyond that.
_BATCHES = 4


@contextmanager
def without_fallback() -> Iterator[None]:
    """A loader that falls back on the CPU only warns, and its trial must not count as the GPU's."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for each in caught:
        if each.category is FallbackWarning:
            raise UnsupportedError(str(each.message))


def check_placement(spec: TrialSpec) -> None:
    """One seed gives the same draws in both places."""
    with without_fallback():
        wanted, found = (_tensors(replace(spec, process_on=each)) for each in ("cpu", "device"))
    if [(t.shape, t.dtype) for t in wanted] != [(t.shape, t.dtype) for t in found]:
        raise CheckError("the GPU's batches have other shapes or types than the CPU's")
    levels = []
    for theirs, ours in zip(wanted, found, strict=True):
        if theirs.ndim == 4:
            level = float(theirs.max() - theirs.min()) / 255 if theirs.is_floating_point() else 1
            levels.append(differences(ours, theirs, level or 1))
        elif not torch.equal(theirs, ours):
            raise CheckError("the GPU's batches have other targets than the CPU's")
    each = torch.cat(levels or [torch.zeros(1)])
    if not are_tolerable(each):
        raise CheckError(f"the GPU's images differ from the CPU's by up to {each.max():.0f} levels")


def _tensors(spec: TrialSpec) -> list[torch.Tensor]:
    case, spec = spec.case, replace(spec, setup=Setup(1, "process", spec.setup.options))
    with seeded_globals(np.random.default_rng(0)):
        dataset = None if spec.job.dataset else case.copy.open(spec.data, case.reader, {})
        batches = islice(loader_for(spec, dataset, None).epoch_batches(lambda: None), _BATCHES)
        return [tensor.cpu() for batch in batches for tensor in tensors_in(batch)]
