"""Every random choice of an epoch, from its seed."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Use(IntEnum):
    ORDER = 0
    SCHEDULE = 1
    READ = 2
    SAMPLES = 3
    BATCH = 4
    DEVICE = 5
    PAIRS = 7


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
