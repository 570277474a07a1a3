"""Where operations get their random numbers.

A library's steps take theirs from that library's generator, in the order in which it would. One
seed then gives the same augmentation fused and unfused, so that code which seeds torch again to
give a mask its image's crop keeps working.
"""

import random
from collections.abc import Callable, Sequence

import numpy as np
import torch

from fmtbench.core.columns import Array


class Dice:
    """Python's global generator, from which timm draws."""

    def random(self) -> float:
        return random.random()

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self.random()

    def below(self, end: int) -> int:
        return random.randrange(end)

    def permutation(self, count: int) -> list[int]:
        return sorted(range(count), key=lambda _: self.random())

    def weighted(self, weights: Sequence[float] | None, count: int) -> int:
        return random.choices(range(count), weights)[0]

    def normal(self, shape: tuple[int, ...]) -> Array:
        return torch.empty(shape, dtype=torch.float32).normal_().numpy()


class TorchDice(Dice):
    def random(self) -> float:
        return torch.rand(1).item()

    def below(self, end: int) -> int:
        return int(torch.randint(end, ()))

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count).tolist()

    def weighted(self, weights: Sequence[float] | None, count: int) -> int:
        return int(torch.multinomial(torch.tensor(weights), 1))


class OwnDice(Dice):
    """For fmtbench's steps. It can repeat its last draws, for an image that must stay aligned."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self._next: Callable[[], float] = random.Random(int(rng.integers(2**63))).random
        self._drawn: list[float] = []
        self._at = 0

    def restart(self, repeat: bool) -> None:
        """What follows is new, or repeats what has been drawn since it was last new."""
        self._at = 0
        if not repeat:
            self._drawn.clear()

    def random(self) -> float:
        at, drawn = self._at, self._drawn
        if at == len(drawn):
            drawn.append(self._next())
        self._at = at + 1
        return drawn[at]

    def below(self, end: int) -> int:
        return int(self.random() * end)

    def weighted(self, weights: Sequence[float] | None, count: int) -> int:
        edges = np.cumsum(weights or [1] * count)
        return int(np.searchsorted(edges, self.random() * edges[-1], "right"))

    def normal(self, shape: tuple[int, ...]) -> Array:
        return np.random.default_rng(self.below(2**53)).standard_normal(shape, np.float32)


PYTHON, TORCH = Dice(), TorchDice()
