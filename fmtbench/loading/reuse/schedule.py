"""The delivery schedule: which fetched samples make up each batch.

The fetch order is cut into windows, and time into rounds. A window enters the ring in the round
that has its number. Each use of its samples is then dealt out over `spread` rounds, one use after
the other, so that it leaves after `times * spread` rounds and no round holds a sample twice. Every
round is at least a batch long, so a batch meets at most two rounds, and the second can always
begin with samples that the first did not end with.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fmtbench.core.columns import Array, inverse


class Step(NamedTuple):
    # Of this batch's samples, in the fetch order.
    positions: Array
    # No earlier position is used by this or any later batch.
    oldest: int
    # The positions from `oldest` up to this one fit in the ring together.
    end: int


@dataclass(frozen=True)
class Schedule:
    count: int
    times: int
    windows: int
    spread: int
    # The most samples to have fetched and not finished with: the ring, and reads under way.
    capacity: int = 0
    # This many samples at the end only pad a rank's share. They come last, to be told apart.
    padding: int = 0

    @classmethod
    def within(cls, capacity: int, count: int, times: int, batch: int) -> "Schedule":
        """The best mixing for a capacity of at least `least_capacity`."""
        capacity = min(capacity, count)
        for spread in range(math.isqrt(capacity // (times * batch)), 0, -1):
            windows = -(-count // max(1, capacity // (times * spread + 1)))
            if count // windows >= spread * batch:
                return cls(count, times, windows, spread)
        return cls(count, times, 1, 1)

    @staticmethod
    def least_capacity(count: int, times: int, batch: int) -> int:
        window = -(-count // max(1, count // batch))
        return min(count, (times + 1) * window)

    @property
    def edges(self) -> Array:
        return np.arange(self.windows + 1) * self.count // self.windows

    @property
    def window(self) -> int:
        """The length of the longest."""
        return -(-self.count // self.windows)

    @property
    def slots(self) -> int:
        """The ring holds one window more than a round uses, for the batch that meets two."""
        return min(self.count, (self.times * self.spread + 1) * self.window)

    @property
    def lookahead(self) -> int:
        """How many samples may be read beyond those that a round uses."""
        return self.capacity - self.slots + self.count // self.windows

    def age(self, batch: int) -> int:
        """No sample's last use comes more batches than this after its first."""
        stay = self.times * self.spread
        longest_round = min(self.count, stay * -(-self.window // self.spread))
        return 0 if self.times == 1 else -(-(stay * longest_round - 1) // batch)

    def steps(self, sizes: Array, rng: np.random.Generator) -> Iterator[Step]:
        """A step for each of these batch sizes, which add up to at most `count * times`."""
        rounds = self._rounds(rng)
        waiting, oldest = np.empty(0, np.int64), 0
        end = 0
        for size in sizes.tolist():
            step_oldest = oldest
            if len(waiting) < size:
                positions, oldest, end = next(rounds)
                if len(waiting) == 0:
                    step_oldest = oldest
                elif self.times > 1:
                    positions = _begin_without(positions, waiting, size - len(waiting))
                waiting = np.concatenate([waiting, positions])
            yield Step(waiting[:size], step_oldest, end)
            waiting = waiting[size:]

    def _rounds(self, rng: np.random.Generator) -> Iterator[tuple[Array, int, int]]:
        edges, stay = self.edges.tolist(), self.times * self.spread
        real = self.count - self.padding
        dealt: defaultdict[int, list[Array]] = defaultdict(list)
        for number in range(self.windows + stay - 1):
            if number < self.windows:
                window = np.arange(edges[number], min(edges[number + 1], real))
                for first in range(number, number + stay, self.spread):
                    hands = np.array_split(rng.permutation(window), self.spread)
                    for later, hand in enumerate(hands, start=first):
                        dealt[later].append(hand)
            positions = rng.permutation(np.concatenate(dealt.pop(number)))
            if number == self.windows + stay - 2:
                positions = np.concatenate([positions, np.arange(real, self.count)])
            yield positions, edges[max(0, number - stay + 1)], edges[min(number + 1, self.windows)]


@dataclass(frozen=True)
class Unshuffling(Schedule):
    """For a pass in order over shuffled storage. Each window is fetched as it lies there."""

    # The position in the fetch order of each sample to deliver.
    positions: Array = field(kw_only=True)

    @classmethod
    def of(cls, rows: Array, capacity: int, batch: int) -> "Unshuffling":
        """`rows` tell where the samples lie, in the order of delivery."""
        count = len(rows)
        windows = 1 if count <= capacity else max(1, count // max(batch, capacity // 2))
        window_of = np.repeat(
            np.arange(windows), np.diff(np.arange(windows + 1) * count // windows)
        )
        positions = inverse(np.lexsort((rows, window_of)))
        return cls(count, 1, windows, 1, 2 * -(-count // windows), positions=positions)

    def _rounds(self, rng: np.random.Generator) -> Iterator[tuple[Array, int, int]]:
        for start, stop in pairwise(self.edges.tolist()):
            yield self.positions[start:stop], start, stop


def _begin_without(positions: Array, avoided: Array, count: int) -> Array:
    head = np.flatnonzero(~np.isin(positions[: count + len(avoided)], avoided))[:count]
    return np.concatenate([positions[head], np.delete(positions, head)])
