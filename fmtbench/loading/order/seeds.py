"""Every random choice of an epoch, from its seed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch


class Use(IntEnum):
    ORDER = 0
    SCHEDULE = 1
    READ = 2
    SAMPLES = 3
    BATCH = 4
    DEVICE = 5
    GEOMETRY = 6
    PAIRS = 7
    DECODE = 8


@dataclass(frozen=True)
class Seeds:
    """Seed, epoch and rank are separate inputs: added up, neighbouring seeds would share orders."""

    seed: int
    epoch: int
    rank: int
    # For random transforms, where ranks must share `seed` and cannot take it from torch.
    own_seed: int | None = None

    def rng(self, use: Use, number: int = 0) -> np.random.Generator:
        # All ranks divide one order.
        key = (self.epoch, 0 if use is Use.ORDER else self.rank, int(use), number)
        shared = self.own_seed is None or use in (Use.ORDER, Use.SCHEDULE, Use.PAIRS)
        seed = self.seed if shared else self.own_seed
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def rng_from_torch() -> np.random.Generator:
    """So that `torch.manual_seed` and workers' seeds govern what is drawn."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


@contextmanager
def seeded_globals(rng: np.random.Generator, *others: torch.Generator) -> Iterator[None]:
    """For other people's code, which draws from these. Their states are put back afterwards."""
    generators = (torch.default_generator, *others)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_states = [generator.get_state() for generator in generators]
    python_seed, numpy_seed, torch_seed = rng.integers(2**32, size=3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)
    for generator in others:
        generator.manual_seed(generator.initial_seed() ^ torch_seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
