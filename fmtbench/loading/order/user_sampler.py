"""A sampler that the user gave: its order, its share of the ranks, and its own epoch number."""

import re
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from fmtbench.core.errors import UsageError
from fmtbench.core.randomness import seeded_globals
from fmtbench.loading.order.seeds import Seeds, Use

_ENDLESS = 2_000_000
_EPOCH_ATTRIBUTE = re.compile(r"_?(cur_|current_)?epoch")


def _nested(sampler: object) -> list[Any]:
    return [each for each in (sampler, getattr(sampler, "sampler", None)) if each is not None]


def generators_of(sampler: object) -> list[torch.Generator]:
    found = (getattr(each, "generator", None) for each in _nested(sampler))
    return [each for each in found if isinstance(each, torch.Generator)]


def set_epoch(sampler: object, epoch: int) -> None:
    for each in _nested(sampler):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)


def drain(sampler: Iterable[Any], seeds: Seeds, count: int) -> list[Any]:
    """A torch sampler's epoch. Seeded, so that it is the same on every rank and on resuming."""
    set_epoch(sampler, seeds.epoch)
    most = None if isinstance(sampler, Sized) else max(_ENDLESS, 10 * count)
    if isinstance(sampler, Iterator):
        raise UsageError("An iterator would be empty after one epoch. Give a list or a sampler.")
    with seeded_globals(seeds.rng(Use.ORDER), *generators_of(sampler)):
        drawn = list(islice(sampler, most))
    if len(drawn) == most:
        raise UsageError("This sampler seems never to end, and an epoch must. Give it a length.")
    return drawn


def replicas_of(sampler: object) -> int | None:
    """Among how many ranks it divides the samples itself, as torch's DistributedSampler does."""
    counts = (each.num_replicas for each in _nested(sampler) if hasattr(each, "num_replicas"))
    return next((int(count or 1) for count in counts), None)


def as_distributed(sampler: object) -> DistributedSampler[int] | None:
    """torch's own, whose shares are known for any number of ranks. A subclass's are not."""
    return sampler if type(sampler) is DistributedSampler else None


def _epoch_attributes(sampler: object) -> dict[tuple[int, str], int]:
    return {
        (depth, name): value
        for depth, each in enumerate(_nested(sampler))
        if hasattr(each, "set_epoch")
        for name, value in getattr(each, "__dict__", {}).items()
        if _EPOCH_ATTRIBUTE.fullmatch(name) and hasattr(value, "__index__") and value >= 0
    }


def epoch_of(sampler: object) -> int | None:
    return next(map(int, _epoch_attributes(sampler).values()), None)


class _Ours(int):
    """An epoch number that the user did not set, so that their setting the same one shows."""


class EpochWatcher:
    """Notices calls of a sampler's `set_epoch`, by the attribute in which it keeps the number."""

    def __init__(self, sampler: object) -> None:
        self._sampler = sampler
        # Any other number that it has already is the user's.
        self._seen: dict[tuple[int, str], int] = {
            key: value for key, value in _epoch_attributes(sampler).items() if value == 0
        }

    def chosen(self) -> int | None:
        """The epoch that the user has set since the last look, if any."""
        seen, self._seen = self._seen, _epoch_attributes(self._sampler)
        changed = (value for key, value in self._seen.items() if value is not seen.get(key))
        return next((int(value) for value in changed if not isinstance(value, _Ours)), None)

    def note(self, ours: bool) -> None:
        """Take the present number as known."""
        for (depth, name), value in _epoch_attributes(self._sampler).items() if ours else ():
            vars(_nested(self._sampler)[depth])[name] = _Ours(value)
        self._seen = _epoch_attributes(self._sampler)
