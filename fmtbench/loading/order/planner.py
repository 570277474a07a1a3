"""An epoch as a pure function of the seed, the epoch number, the rank and the settings."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from fmtbench.core.columns import Array, inverse, offsets_of
from fmtbench.core.errors import UnsupportedError, UsageError, require_choice, require_whole
from fmtbench.core.resources import spare_memory
from fmtbench.dataset.base import Mix, Traits, checked_indices
from fmtbench.loading.order import fetch as order
from fmtbench.loading.order.plan import Pairing, Plan
from fmtbench.loading.order.ranks import ALONE, Ranks
from fmtbench.loading.order.seeds import Seeds, Use
from fmtbench.loading.order.user_sampler import as_distributed, drain, replicas_of
from fmtbench.loading.reuse.schedule import Schedule, Unshuffling
from fmtbench.loading.reuse.settings import Reuse

BatchSize = int | Callable[[int, int], int]

# Enough to occupy the workers of a reader that waits on every sample.
SHARED_REQUESTS, LEAST_REQUEST = 12, 16
# On network storage, a request for less than this costs more than its bytes do.
_SMALL_SAMPLE = 64 << 10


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
    # Set once the user has called the sampler's `set_epoch`, which then decides its order.
    sampler_epoch: int | None = None
    # The numbers of ranks that this epoch ran on before, and the batches that each rank took.
    earlier: tuple[tuple[int, int], ...] = ()
    own_seed: int | None = None
    # Whether the ring takes in all samples before the first batch, and so mixes them fully.
    all_at_once: bool = False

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

    @property
    def has_sampler(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    @property
    def scattered(self) -> bool:
        unshuffles = self.in_order and self.traits.order is not None
        return self.shuffle == "global" or self.sampler is not None or unshuffles

    @property
    def in_order(self) -> bool:
        return self.shuffle is None and not self.has_sampler and self.reuse is None

    @property
    def division(self) -> Ranks:
        """The ranks that share an epoch, which are the sampler's if it divides the samples."""
        if (sampler := as_distributed(self.sampler)) is not None:
            return Ranks(sampler.rank, sampler.num_replicas, "drop" if sampler.drop_last else "pad")
        return self.ranks

    def on_rank(self, rank: int, world_size: int) -> "Planner":
        sampler = self.sampler
        if (given := as_distributed(sampler)) is not None:
            settings = (given.shuffle, given.seed, given.drop_last)
            sampler = DistributedSampler(given.dataset, world_size, rank, *settings)
        ranks = replace(self.ranks, rank=rank, world_size=world_size)
        return replace(self, sampler=sampler, ranks=ranks)

    def require_elastic(self, world_size: int) -> None:
        """Refuse unless an epoch that began on this many ranks can go on with another number."""
        divides = replicas_of(self.sampler) and as_distributed(self.sampler) is None
        obstacles = {
            "reuse": self.reuse is not None and self.reuse.times > 1,
            "batch_sampler": self.batch_sampler is not None,
            "a batch_size that varies": callable(self.batch_size),
            f"a {type(self.sampler).__name__}": divides,
            "truncate": self.limit is not None,
        }
        if name := next((name for name, present in obstacles.items() if present), None):
            raise UsageError(
                f"The saved state is for another world_size: {world_size}, where this loader has "
                f"{self.division.world_size}. With {name}, the rest of an epoch cannot be divided "
                "anew. Use as many ranks as before, or begin an epoch afresh with set_epoch()."
            )

    def plan(self, epoch: int) -> Plan:
        seeds = Seeds(self.seed, epoch, self.ranks.rank, self.own_seed)
        if self.earlier:
            self.require_elastic(self.earlier[-1][0])
            left = self._left(seeds)
            return self._divided(left, self.division, seeds)
        if self.batch_sampler is not None:
            return self._plan_given_batches(self.batch_sampler, seeds)
        whole = self._whole_order(replace(seeds, epoch=epoch // self._parts))
        return self._divided(whole, ALONE if replicas_of(self.sampler) else self.ranks, seeds)

    def _left(self, seeds: Seeds) -> Array:
        """The order, less what the ranks have had before their number changed."""
        left = self.on_rank(0, 1)._whole_order(seeds)
        for stage, (world_size, batches) in enumerate(self.earlier):
            used = [np.empty(0, np.int64)]
            for rank in range(world_size):
                then = replace(self.on_rank(rank, world_size), pairing=None)
                own = replace(seeds, rank=rank)
                if stage == 0 and replicas_of(self.sampler):
                    plan = then._divided(then._whole_order(seeds), ALONE, own)
                else:
                    plan = then._divided(left, then.division, own)
                steps = islice(plan.steps(0), batches)
                used += [plan.fetch.indices[step.positions] for step in steps]
            left = order.without(left, np.concatenate(used))
        return left

    @property
    def _parts(self) -> int:
        """To keep its length an epoch takes one part of an order, and the next epoch the next."""
        return self.reuse.times if self.reuse and self.reuse.keep_length else 1

    def _divided(self, whole: Array, ranks: Ranks, seeds: Seeds) -> Plan:
        return (self._in_turns if self.in_order else self._in_spans)(whole, ranks, seeds)

    def _in_turns(self, whole: Array, ranks: Ranks, seeds: Seeds) -> Plan:
        # With `drop_last`, every batch of every rank is full.
        shorter = self.drop_last and ranks.uneven == "exact"
        longest = (replace(ranks, uneven="drop") if shorter else ranks).longest(len(whole))
        steps = self._sizes(min(longest, self.limit or longest), seeds.epoch)
        indices, sizes = ranks.in_turn(whole, steps)
        request, schedule = int(sizes.max(initial=1)), None
        capacity = 0 if self.pairing else unshuffling_capacity(self.traits, len(indices))
        if capacity and len(indices):
            schedule = Unshuffling.of(self.traits.rows_of(indices), capacity, request)
            indices = indices[inverse(schedule.positions)]
        excess = ranks.world_size * int(steps.sum()) - len(whole)
        padded = {}
        if ranks.uneven == "pad" and excess > 0:
            padded = {len(steps) - 1: ranks.world_size * int(steps[-1]) - excess}
        fetch, digest = self._requests(indices, request), self._digest(None, whole, steps)
        return Plan(seeds, fetch, sizes, digest, schedule, self.pairing, padded)

    def _in_spans(self, whole: Array, ranks: Ranks, seeds: Seeds) -> Plan:
        epoch, parts, times = seeds.epoch, self._parts, self.reuse.times if self.reuse else 1
        share = ranks.share(whole)
        indices = Ranks(epoch % parts, parts, "pad").share(share)
        count = min(len(indices), self.limit or len(indices))
        sizes = self._sizes(min(count * times, len(share) * times // parts), epoch)
        request, schedule = int(sizes.max(initial=1)), None
        once = times == 1 and count == len(share)
        padding = ranks.padding(len(whole)) if once and self.reuse else 0
        if self.reuse is not None and len(sizes):
            schedule = self.reuse.schedule(count, sizes, self.held_bytes, padding)
            if self.all_at_once:
                schedule = Schedule(count, times, 1, 1, count, padding)
            # A small ring leaves little room for reads under way, so they shrink to share it.
            request = min(request, max(LEAST_REQUEST, schedule.lookahead // SHARED_REQUESTS))
        real, pads = np.split(indices, [len(indices) - padding])
        fetch = self._requests(real, request)
        fetch = fetch.then(self._requests(pads, request)) if padding else fetch
        digest = self._digest(self.sampler, whole, sizes)
        padded = _padded(ranks, len(whole), sizes) if once else {}
        return Plan(seeds, fetch.head(count), sizes, digest, schedule, self.pairing, padded)

    def _requests(self, indices: Array, request: int) -> order.FetchOrder:
        traits = self.traits
        if traits.streams is None and self.block == 1:
            return order.in_requests(indices, request)
        rows = traits.rows_of(indices)
        if traits.streams is None:
            fetch = order.in_requests(rows, request, self.block, traits.files)
        else:
            fetch = order.in_lanes(rows, traits.streams, request, self.shuffle == "block")
        return replace(fetch, indices=traits.indices_at(fetch.indices))

    def _drained(self, sampler: Iterable[Any], seeds: Seeds) -> list[Any]:
        epoch = seeds.epoch if self.sampler_epoch is None else self.sampler_epoch
        return drain(sampler, replace(seeds, epoch=epoch), self.count)

    @property
    def block(self) -> int:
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
            return checked_indices(self._drained(self.sampler, seeds), self.count)
        if self.in_order or not self.count:
            return np.arange(self.count)
        rng, traits = seeds.rng(Use.ORDER), self.traits
        if self.shuffle and self.block == 1 and traits.mix is None and traits.streams is None:
            return rng.permutation(self.count)
        return traits.indices_at(self._rows_in_runs(rng))

    def _rows_in_runs(self, rng: np.random.Generator) -> Array:
        if self.shuffle is None:
            return np.arange(self.count)
        if (streams := self.traits.streams) is not None:
            return order.shuffled_runs(streams[:-1], np.diff(streams), rng)
        files = np.array([0, self.count]) if self.traits.files is None else self.traits.files
        mix = self.traits.mix or Mix(files, np.diff(files))
        return order.shuffled_runs(*order.blocks_of(mix, self.block, rng), rng)

    def _share(self, sampler: Iterable[object] | None, whole: Array) -> Array:
        return whole if replicas_of(sampler) else self.ranks.share(whole)

    def _digest(self, sampler: Iterable[object] | None, whole: Array, sizes: Array) -> int:
        capacity = self.reuse and (self.reuse.samples(self.held_bytes), self.reuse.max_age)
        digest = zlib.crc32(
            repr([capacity, self.limit, self.pairing and self.pairing.positive]).encode()
        )
        if not replicas_of(sampler):
            digest = zlib.crc32(whole.tobytes(), digest)
        # With an exact share, the last batches differ from rank to rank.
        uneven = self.ranks.uneven == "exact" and not self.in_order
        return zlib.crc32((sizes[:0] if uneven else sizes).tobytes(), digest)

    def _plan_given_batches(self, sampler: Iterable[Sequence[int]], seeds: Seeds) -> Plan:
        drained = self._drained(sampler, seeds)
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


def _padded(ranks: Ranks, total: int, sizes: Array) -> dict[int, int]:
    if ranks.uneven != "pad" or not total % ranks.world_size:
        return {}
    # There are fewer padded places than ranks, and they come last.
    edges, last = offsets_of(sizes), range(max(0, len(sizes) - ranks.world_size), len(sizes))
    real = {number: ranks.unpadded(total, *edges[number : number + 2]) for number in last}
    return {n: count for n, count in real.items() if count < sizes[n] * ranks.world_size}


def unshuffling_capacity(traits: Traits, count: int) -> int:
    """How many samples a pass in order holds, to read them as they lie. 0 reads them one by one."""
    if traits.order is None or (traits.streams is None and traits.local):
        return 0
    capacity = int(spare_memory() / 4 / max(1, traits.stored_bytes))
    pays = traits.stored_bytes < _SMALL_SAMPLE and count <= capacity
    return max(1, capacity) if pays or traits.streams is not None else 0


def ring_settings(reuse: Reuse | None, shuffle: str | None, traits: Traits) -> Reuse | None:
    """Block shuffle is reuse with `times=1`. A ring that would do nothing is left out."""
    if reuse is not None and reuse.times > 1:
        return reuse
    if shuffle != "block" or not traits.contiguous:
        return None
    # Each sample is decoded once either way, and more of them fit before it than after.
    return replace(reuse or Reuse(times=1), cache="encoded")
