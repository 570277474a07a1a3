"""An epoch as a pure function of the seed, the epoch number, the rank and the settings."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError, UsageError, require_choice, require_whole
from fmtbench.dataset.base import Mix, Traits, checked_indices
from fmtbench.loading.order import fetch as order
from fmtbench.loading.order.plan import Pairing, Plan
from fmtbench.loading.order.ranks import ALONE, Ranks
from fmtbench.loading.order.seeds import Seeds, Use
from fmtbench.loading.reuse.settings import Reuse

BatchSize = int | Callable[[int, int], int]

# Enough to occupy the workers of a reader that waits on every sample.
SHARED_REQUESTS, LEAST_REQUEST = 12, 16


@dataclass(frozen=True)
class Planner:
    count: int
    traits: Traits
    seed: int = 0
    ranks: Ranks = ALONE
    shuffle: str | None = None
    sampler: Iterable[int] | None = None
    batch_sampler: Iterable[Sequence[int]] | None = None
    batch_size: BatchSize = 128
    drop_last: bool = False
    # Set whenever samples pass through the ring, with the size of one as the ring holds it.
    reuse: Reuse | None = None
    held_bytes: float = 0
    pairing: Pairing | None = None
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
        if self.traits.mix is not None and (samplers or self.shuffle is None):
            raise UsageError("Mixing weights act through the shuffle. Use 'global' or 'block'.")
        roams = samplers or self.shuffle == "global" or (self.pairing and self.reuse is None)
        if self.traits.streams is not None and roams:
            raise UnsupportedError(
                "This reader can only stream, so it cannot follow a global shuffle or a sampler, "
                "or look for pairs. Use shuffle='block', or the direct reader on a dataset that "
                "has byte ranges, as `fmtbench convert` makes."
            )

    def plan(self, epoch: int) -> Plan:
        seeds = Seeds(self.seed, epoch, self.ranks.rank)
        if self.batch_sampler is not None:
            return self._plan_given_batches(self.batch_sampler, seeds)
        times = self.reuse.times if self.reuse else 1
        # To keep its length an epoch takes one part of an order, and the next epoch the next part.
        parts = times if self.reuse and self.reuse.keep_length else 1
        whole = self._whole_order(replace(seeds, epoch=epoch // parts))
        share = self._share(self.sampler, whole)
        indices = Ranks(epoch % parts, parts, "pad").share(share)
        count = min(len(indices), self.limit or len(indices))
        sizes = self._sizes(min(count * times, len(share) * times // parts), epoch)
        request = int(sizes.max(initial=1))
        schedule = None
        if self.reuse is not None and len(sizes):
            schedule = self.reuse.schedule(count, sizes, self.held_bytes)
            # A small ring leaves little room for reads under way, so they shrink to share it.
            request = min(request, max(LEAST_REQUEST, schedule.lookahead // SHARED_REQUESTS))
        if self.traits.streams is not None:
            fetch = order.in_lanes(indices, self.traits.streams, request, self.shuffle == "block")
        else:
            fetch = order.in_requests(indices, request, self._block, self.traits.files)
        digest = self._digest(self.sampler, whole, sizes)
        return Plan(seeds, fetch.head(count), sizes, digest, schedule, self.pairing)

    @property
    def _block(self) -> int:
        if self.shuffle != "block" or self.reuse is None or not self.traits.contiguous:
            return 1
        held = min(self.count, self.reuse.samples(self.held_bytes))
        block = round(self.traits.block_bytes / max(1, self.traits.stored_bytes))
        block = max(1, min(block, held // self.traits.least_blocks))
        if self.traits.files is None:
            return block
        longest = int(np.diff(self.traits.files).max())
        return math.ceil(longest / math.ceil(longest / block))

    def _whole_order(self, seeds: Seeds) -> Array:
        if self.sampler is not None:
            return checked_indices(order.drain(self.sampler, seeds, self.count), self.count)
        if self.shuffle is None or not self.count:
            return np.arange(self.count)
        rng, streams = seeds.rng(Use.ORDER), self.traits.streams
        if streams is not None:
            return order.shuffled_runs(streams[:-1], np.diff(streams), rng)
        if self._block == 1 and self.traits.mix is None:
            return rng.permutation(self.count)
        files = np.array([0, self.count]) if self.traits.files is None else self.traits.files
        mix = self.traits.mix or Mix(files, np.diff(files))
        return order.shuffled_runs(*order.blocks_of(mix, self._block, rng), rng)

    def _share(self, sampler: Iterable[object] | None, whole: Array) -> Array:
        return whole if order.divides_itself(sampler) else self.ranks.share(whole)

    def _digest(self, sampler: Iterable[object] | None, whole: Array, sizes: Array) -> int:
        capacity = self.reuse and (self.reuse.samples(self.held_bytes), self.reuse.max_age)
        digest = zlib.crc32(
            repr([capacity, self.limit, self.pairing and self.pairing.positive]).encode()
        )
        if not order.divides_itself(sampler):
            digest = zlib.crc32(whole.tobytes(), digest)
        # With an exact share, the last batches differ from rank to rank.
        return zlib.crc32((sizes[:0] if self.ranks.uneven == "exact" else sizes).tobytes(), digest)

    def _plan_given_batches(self, sampler: Iterable[Sequence[int]], seeds: Seeds) -> Plan:
        drained = order.drain(sampler, seeds, self.count)
        batches = [checked_indices(batch, self.count) for batch in drained]
        if not all(map(len, batches)):
            raise UsageError("batch_sampler gave an empty batch.")
        ours = [batches[number] for number in self._share(sampler, np.arange(len(batches)))]
        if self.limit is not None:
            ours = ours[: np.searchsorted(np.cumsum([*map(len, ours)]), self.limit, "right")]
        indices, whole = (
            np.concatenate([np.empty(0, np.int64), *each]) for each in (ours, batches)
        )
        sizes = np.array([*map(len, ours)], np.int64)
        digest = self._digest(sampler, whole, np.array(len(batches), ndmin=1))
        return Plan(seeds, order.in_requests(indices, 1), sizes, digest, None, self.pairing)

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


def ring_settings(reuse: Reuse | None, shuffle: str | None, traits: Traits) -> Reuse | None:
    """Block shuffle is reuse with `times=1`. A ring that would do nothing is left out."""
    if reuse is not None and reuse.times > 1:
        return reuse
    if shuffle != "block" or not traits.contiguous:
        return None
    # Each sample is decoded once either way, and more of them fit before it than after.
    return replace(reuse or Reuse(times=1), cache="encoded")
