"""A DataLoader's order as torch draws it, and what it takes to draw it again on resuming."""

import random
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data

from fmtbench.core.errors import UsageError, require_whole
from fmtbench.loading.order import user_sampler
from fmtbench.loading.order.epochs import STATE_VERSION, require_known_version, require_same
from fmtbench.loading.order.ranks import agreed_seed
from fmtbench.loading.order.seeds import Seeds, Use


class HasEpoch:
    """Frameworks tell a sampler the epoch, and only through this do they tell a loader."""

    epoch: int | None = None
    # How many passes have begun since.
    passes = 0

    def set_epoch(self, epoch: int) -> None:
        require_whole("epoch", epoch, 0)
        self.epoch, self.passes = int(epoch), 0


class RandomSampler(HasEpoch, data.RandomSampler):
    pass


class SequentialSampler(HasEpoch, data.SequentialSampler):
    pass


class BlockShuffle(HasEpoch, data.Sampler[int]):
    """Stands for `shuffle="block"`. Lightning keeps a sampler of a kind that it does not know."""

    def __init__(self, dataset: Any, generator: torch.Generator | None) -> None:
        self.data_source, self.generator = dataset, generator
        self._seed: int | None = None

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        warnings.warn(
            "Another loader has taken this sampler over, as `accelerator.prepare` does, so its "
            "shuffle is global and not by block. Pass rank= and world_size= in place of preparing.",
            stacklevel=2,
        )
        # From the seed that a block shuffle would have, since nobody keeps ranks in step for it.
        if self._seed is None:
            agreed = None if self.generator else agreed_seed(f"{len(self)} block")
            self._seed = initial_seed(self.generator) if agreed is None else agreed
        self.passes += 1
        rng = Seeds(self._seed, self.epoch or 0, 0).rng(Use.ORDER, self.passes)
        return map(int, rng.permutation(len(self)))


def as_built(loader: Any) -> bool:
    """Whether its keys are its `sampler`'s, in batches of its `batch_size`."""
    keys = loader._index_sampler
    if loader.batch_size is None:
        return keys is loader.sampler
    plain = type(keys) is data.BatchSampler and keys.sampler is loader.sampler
    return plain and (keys.batch_size, keys.drop_last) == (loader.batch_size, loader.drop_last)


def initial_seed(generator: torch.Generator | None) -> int:
    return (generator or torch.default_generator).initial_seed()


@dataclass
class Position:
    """Of one pass: the sampler's epoch, the batches handed out, and how its order was drawn."""

    epoch: int | None
    batch: int = 0
    # Where the epoch decides the order.
    seed: int | None = None
    # The generators' states, before each point at which the sampler may have drawn from them.
    draws: list[dict[str, Any]] = field(default_factory=list)


class SampledPass:
    """Draws from the generators just when torch's iterator does, and so gets its order."""

    def __init__(self, loader: Any, saved: Position | None, new: bool) -> None:
        """`new` is whether this pass starts workers of its own."""
        sampler, keys = loader.sampler, loader._index_sampler
        self.resumes, self._sampler = saved, keys
        self.position = Position(user_sampler.epoch_of(keys))
        if saved is not None:
            self.position.batch, self.position.seed = saved.batch, saved.seed
        elif isinstance(sampler, RandomSampler) and sampler.epoch is not None and as_built(loader):
            seeds = Seeds(initial_seed(loader.generator), sampler.epoch, 0)
            self.position.seed = int(seeds.rng(Use.ORDER, sampler.passes).integers(2**62))
        if self.position.seed is not None:
            generator = torch.Generator().manual_seed(self.position.seed)
            keys = data.RandomSampler(range(len(loader.dataset)), generator=generator)
            if loader.batch_size is not None:
                keys = data.BatchSampler(keys, loader.batch_size, loader.drop_last)
        self._generators = user_sampler.generators_of(self._sampler)
        self._generators += [loader.generator] if loader.generator else []
        with self._drawing():
            self._keys: Iterator[Any] = iter(keys)
            self.worker_seed = worker_seed(loader.generator) if new else 0
            if new and loader.num_workers:
                self._keys = iter(keys)
        if loader.num_workers:
            self._draw_first(loader.num_workers * loader.prefetch_factor)

    def _draw_first(self, count: int = 1) -> None:
        with self._drawing():
            first = [*islice(self._keys, self.position.batch, self.position.batch + count)]
        self._keys = chain(first, self._keys)

    def keys(self) -> Iterator[Any]:
        if len(self.position.draws) < 2:
            self._draw_first()
        return self._keys

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        draws, present = self.position.draws, _states(self._generators)
        earlier = self.resumes.draws[len(draws) :] if self.resumes else []
        draws.append(earlier[0] if earlier else present)
        # A restarted program may be where it was, and its next epoch must not repeat this one.
        if not earlier or earlier[0] == present:
            yield
            return
        _restore(earlier[0], self._generators)
        try:
            yield
        finally:  # The loader's own generators go on from where they had got to.
            _restore(present, ())


def worker_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def _states(own: Iterable[torch.Generator]) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    generators = (torch.default_generator, *own)
    return {
        "python": [*random.getstate()[1]],
        "numpy": [name, np.asarray(keys).tolist(), *rest],
        "torch": [generator.get_state().numpy().tobytes().hex() for generator in generators],
    }


def _restore(states: dict[str, Any], own: Iterable[torch.Generator]) -> None:
    random.setstate((random.getstate()[0], tuple(states["python"]), None))
    np.random.set_state(tuple(states["numpy"]))
    for generator, state in zip((torch.default_generator, *own), states["torch"], strict=False):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))


class SampledEpochs:
    """The position of a DataLoader whose sampler is asked for batches as they are needed."""

    def __init__(self, keys: Iterable[Any], settings: dict[str, Any]) -> None:
        self._keys, self._sampler = keys, getattr(keys, "sampler", keys)
        replicas = user_sampler.replicas_of(keys) or 1
        self._settings = {"world_size": replicas} | settings
        self._saved: Position | None = None
        self.position: Position | None = None

    @property
    def saved(self) -> Position | None:
        """What the next pass resumes, unless the sampler has since been told another epoch."""
        if self._saved and self._saved.epoch != user_sampler.epoch_of(self._keys):
            self._saved = None
        return self._saved

    def is_current(self, sampled: SampledPass) -> bool:
        same_epoch = sampled.position.epoch == user_sampler.epoch_of(self._keys)
        return same_epoch and sampled.resumes is self.saved

    def begin(self, sampled: SampledPass) -> None:
        self._saved, self.position = None, sampled.position
        if isinstance(self._sampler, HasEpoch):
            self._sampler.passes += 1

    def state_dict(self) -> dict[str, Any]:
        epoch, position = user_sampler.epoch_of(self._keys), self.saved or self.position
        # With no epoch number, nothing would tell a finished pass from the start of the next.
        untold = epoch is None and not hasattr(self._sampler, "set_epoch")
        over = untold and position and position.batch == length_of(self._keys)
        if position is None or position.epoch != epoch or over:
            position = Position(epoch)
        return vars(position) | {"version": STATE_VERSION} | self._settings

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or not vars(Position(0)).keys() <= state.keys():
            raise UsageError(
                "This is not the state_dict() of a DataLoader with this kind of order."
            )
        require_known_version(state)
        require_same(state, self._settings)
        if state["epoch"] is not None:
            user_sampler.set_epoch(self._keys, state["epoch"])
        self._saved = Position(**{name: state[name] for name in vars(Position(0))})


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
