"""Fitting a block shuffle to how mixed the samples lie on storage."""

from dataclasses import replace
from itertools import islice

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError
from fmtbench.core.units import show_bytes
from fmtbench.dataset.base import Dataset
from fmtbench.loading.order.planner import Planner
from fmtbench.loading.order.ranks import ALONE

# A batch must have this share of the classes that a global shuffle would give it.
_ENOUGH = 0.8
_BATCHES_SEEN = 100
# Of samples that lie shuffled, the ring holds at most one in this many, or this many batches.
_HELD_SHARE, _HELD_BATCHES = 8, 32


def well_mixed(planner: Planner, dataset: Dataset) -> Planner:
    """The planner, with shorter blocks or a fuller ring if its batches would have few classes."""
    label = dataset.fields.get("label")
    if planner.shuffle != "block" or planner.reuse is None or not planner.traits.contiguous:
        return planner
    if label is None or label.shape not in ((), (1,)) or np.dtype(label.dtype).kind == "f":
        return planner if planner.traits.order is None else _with_small_ring(planner)
    _, labels, sizes = np.unique(dataset.labels.ravel(), return_inverse=True, return_counts=True)
    if not _lie_together(labels[planner.traits.indices_at(np.arange(len(labels)))], sizes):
        return _with_small_ring(planner)
    held = planner.reuse.samples(planner.held_bytes)
    while True:
        found, wanted = _classes_in_a_batch(planner, labels)
        traits = planner.traits
        if found >= _ENOUGH * wanted or (traits.streams is None and planner.block == 1):
            return planner
        if traits.streams is None:
            planner = replace(planner, traits=replace(traits, least_blocks=2 * traits.least_blocks))
        elif planner.count <= held:
            return replace(planner, all_at_once=True)
        else:
            size = show_bytes(planner.count * traits.stored_bytes)
            raise UnsupportedError(
                f"{dataset} is sorted by class and can only be read from start to end, so a batch "
                f"would have about {found:.0f} classes in place of {wanted:.0f}. Convert it with "
                "`fmtbench convert`, or hold it all with reuse=fmtbench.Reuse(1, "
                f"capacity={planner.count}), which takes {size}."
            )


def _with_small_ring(planner: Planner) -> Planner:
    """Half of what the ring holds is decoded only after the last read, while storage is idle."""
    reuse, size, traits = planner.reuse, planner.batch_size, planner.traits
    if reuse is None or reuse.times > 1 or reuse.capacity is not None or callable(size):
        return planner
    if traits.files is not None:  # A bucket's blocks must stay long, and few fit a ring as it is.
        return planner
    # Shorter blocks would waste requests.
    blocks = traits.least_blocks * traits.block_bytes / 4 / max(1, traits.stored_bytes)
    enough = max(planner.count // _HELD_SHARE, _HELD_BATCHES * size, int(blocks))
    if enough >= min(planner.count, reuse.samples(planner.held_bytes)):
        return planner
    return replace(planner, reuse=replace(reuse, capacity=enough))


def _lie_together(stored: Array, sizes: Array) -> bool:
    """Whether neighbours share a class more often than chance can explain."""
    by_chance = float((sizes * (sizes - 1)).sum()) / max(1, len(stored))
    return bool(np.count_nonzero(stored[1:] == stored[:-1]) > by_chance + 4 * by_chance**0.5)


def _classes_in_a_batch(planner: Planner, labels: Array) -> tuple[float, float]:
    """As planned and under a global shuffle. It is the same for every rank and seed."""
    plan = replace(planner, seed=0, ranks=ALONE, pairing=None).plan(0)
    fetched = labels[plan.fetch.indices]
    shuffled = np.random.default_rng(0).permutation(fetched)
    steps = [*islice(plan.steps(0), 0, None, 1 + len(plan.sizes) // _BATCHES_SEEN)]
    found, wanted = (
        sum(len(np.unique(each[step.positions])) for step in steps) / max(1, len(steps))
        for each in (fetched, shuffled)
    )
    return found, wanted
