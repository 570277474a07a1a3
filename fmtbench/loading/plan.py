"""An epoch as a pure function of the seed, the epoch number, the rank and the settings."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError, UsageError, require_choice, require_whole
from fmtbench.core.units import show_bytes
from fmtbench.dataset.base import Traits
from fmtbench.loading import order
from fmtbench.loading.order import FetchOrder, Ranks
from fmtbench.loading.randomness import Dice, Use
from fmtbench.loading.reuse import Reuse
from fmtbench.loading.schedule import Schedule

BatchSize = int | Callable[[int, int], int]

BLOCK_BYTES = 1 << 20
# Blocks shrink until the ring holds at least this many, or they would not mix.
LEAST_BLOCKS = 16


@dataclass(frozen=True)
class Plan:
    dice: Dice
    fetch: FetchOrder
    # Of each batch.
    sizes: Array
    # None where batches are simply slices of the fetch order.
    schedule: Schedule | None = None

    def digest(self) -> int:
        checksum = zlib.crc32(repr(self.schedule).encode())
        return zlib.crc32(self.fetch.indices.tobytes(), zlib.crc32(self.sizes.tobytes(), checksum))


@dataclass(frozen=True)
class Planner:
    count: int
    traits: Traits
    seed: int
    ranks: Ranks
    shuffle: str | None
    sampler: Iterable[int] | None
    batch_sampler: Iterable[Sequence[int]] | None
    batch_size: BatchSize
    drop_last: bool
    # Set whenever samples pass through the ring, with the size of one as the ring holds it.
    reuse: Reuse | None
    held_bytes: float
    limit: int | None = None

    def __post_init__(self) -> None:
        require_whole("seed", self.seed, 0)
        if not callable(self.batch_size):
            require_whole("batch_size", self.batch_size, 1)
        if self.shuffle is not None:
            require_choice("shuffle", self.shuffle, ("global", "block"))
        samplers = [each for each in (self.sampler, self.batch_sampler) if each is not None]
        if len(samplers) == 2 or (samplers and self.shuffle == "block"):
            raise UsageError(
                "Each of sampler, batch_sampler and shuffle='block' sets the order. Give one."
            )
        if self.batch_sampler is not None and self.reuse is not None:
            raise UsageError(
                "Reuse deals samples into new batches, which would undo those of batch_sampler. "
                "Give one of the two."
            )
        if self.traits.streams is not None and (samplers or self.shuffle == "global"):
            raise UnsupportedError(
                "This reader can only stream, so it cannot follow a global shuffle or a sampler. "
                "Use shuffle='block', or open the dataset with reader='direct'."
            )

    def plan(self, epoch: int) -> Plan:
        dice = Dice(self.seed, epoch, self.ranks.rank)
        if self.batch_sampler is not None:
            return self._plan_given_batches(self.batch_sampler, dice)
        indices = self._share(self.sampler, self._whole_order(dice))
        count = min(len(indices), self.limit or len(indices))
        sizes = self._sizes(count * (self.reuse.times if self.reuse else 1), epoch)
        largest = int(sizes.max(initial=1))
        if self.traits.streams is not None:
            fetch = order.in_lanes(indices, self.traits.streams, largest, self.shuffle == "block")
        else:
            fetch = order.in_requests(indices, largest, self._block)
        fetch = fetch.head(count)
        if self.reuse is None or not len(sizes):
            return Plan(dice, fetch, sizes)
        return Plan(dice, fetch, sizes, self._schedule(self.reuse, count, largest))

    @property
    def _block(self) -> int:
        if self.shuffle != "block" or self.reuse is None or not self.traits.contiguous:
            return 1
        held = min(self.count, self.reuse.samples(self.held_bytes))
        return max(1, min(round(BLOCK_BYTES / self.traits.stored_bytes), held // LEAST_BLOCKS))

    def _whole_order(self, dice: Dice) -> Array:
        if self.sampler is not None:
            return order.checked(order.drain(self.sampler, dice), self.count)
        if self.shuffle is None:
            return np.arange(self.count)
        rng = dice.rng(Use.ORDER)
        if self.traits.streams is not None:
            return order.shuffled_runs(self.traits.streams, rng)
        if self._block == 1:
            return rng.permutation(self.count)
        return order.shuffled_runs(
            np.append(np.arange(0, self.count, self._block), self.count), rng
        )

    def _share(self, sampler: Iterable[object] | None, whole: Array) -> Array:
        divided = sampler is not None and order.divides_itself(sampler)
        return whole if divided or self.ranks.world_size == 1 else self.ranks.share(whole)

    def _plan_given_batches(self, sampler: Iterable[Sequence[int]], dice: Dice) -> Plan:
        batches = [order.checked(batch, self.count) for batch in order.drain(sampler, dice)]
        if not all(map(len, batches)):
            raise UsageError("batch_sampler gave an empty batch.")
        ours = [batches[number] for number in self._share(sampler, np.arange(len(batches)))]
        if self.limit is not None:
            ours = ours[: np.searchsorted(np.cumsum([*map(len, ours)]), self.limit, "right")]
        indices = np.concatenate([np.empty(0, np.int64), *ours])
        return Plan(dice, order.in_requests(indices, 1), np.array([*map(len, ours)], np.int64))

    def _sizes(self, total: int, epoch: int) -> Array:
        if callable(self.batch_size):
            sizes: list[int] = []
            while total:
                size = self.batch_size(epoch, len(sizes))
                require_whole(f"batch_size({epoch}, {len(sizes)})", size, 1)
                if size > total:
                    break
                sizes.append(size)
                total -= size
        else:
            sizes, total = [self.batch_size] * (total // self.batch_size), total % self.batch_size
        return np.array(sizes + [total] * (total > 0 and not self.drop_last), np.int64)

    def _schedule(self, reuse: Reuse, count: int, batch: int) -> Schedule:
        if batch > count:
            raise UsageError(
                f"A batch of {batch:,} cannot be filled from {count:,} samples without repeating "
                f"one. With reuse, choose a batch size of at most {count:,}."
            )
        capacity = reuse.samples(self.held_bytes)
        least = Schedule.least_capacity(count, reuse.times, batch)
        if capacity < least and reuse.capacity is not None:
            raise UsageError(
                f"A capacity of {capacity:,} samples is too small for times={reuse.times} in "
                f"batches of {batch:,}. The least is {least:,} samples "
                f"({show_bytes(least * self.held_bytes)})."
            )
        return Schedule.within(max(capacity, least), count, reuse.times, batch)


def ring_settings(reuse: Reuse | None, shuffle: str | None, traits: Traits) -> Reuse | None:
    """Block shuffle is reuse with `times=1`. A ring that would do nothing is left out."""
    mixing = shuffle == "block" and traits.contiguous
    if reuse is None:
        return Reuse(times=1, cache="encoded") if mixing else None
    if reuse.times > 1:
        return reuse
    # Each sample is decoded once either way, and more of them fit before it than after.
    return replace(reuse, cache="encoded") if mixing else None
