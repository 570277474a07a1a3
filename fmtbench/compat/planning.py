"""What a DataLoader reads, and whether its order is asked of its sampler or laid out in advance."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils import data

from fmtbench.compat import order
from fmtbench.compat.delegating import Surroundings, count_of
from fmtbench.compat.items import FolderItems
from fmtbench.compat.maker import ItemMaker, Unread, source_of
from fmtbench.core.errors import UsageError
from fmtbench.loading.job import Done, Job
from fmtbench.loading.metrics import usual_uneven
from fmtbench.loading.order.buckets import has_buckets
from fmtbench.loading.order.epochs import Epochs
from fmtbench.loading.order.mixing import well_mixed
from fmtbench.loading.order.planner import Planner, ring_settings, unshuffling_capacity
from fmtbench.loading.order.ranks import ALONE, Ranks
from fmtbench.loading.order.user_sampler import as_distributed
from fmtbench.loading.placement import Placement
from fmtbench.loading.reuse.cache import Cache, CachedReads
from fmtbench.loading.reuse.footprint import held_bytes
from fmtbench.loading.reuse.held import Items, holdable
from fmtbench.loading.reuse.settings import Reuse


@dataclass(frozen=True)
class Extras:
    """The arguments that torch's loader lacks. A subclass may use their names for its own ends."""

    device: torch.device
    by_block: bool = False
    reuse: Reuse | None = None
    cache: Cache | None = None
    rank: int | None = None
    world_size: int | None = None
    fuse: bool | str = True
    process_on: str = "auto"

    @cached_property
    def placement(self) -> Placement:
        return Placement(self.process_on, self.device)

    @property
    def needs_plan(self) -> str | None:
        """The argument that does."""
        asked = {
            "shuffle='block'": self.by_block,
            "reuse": self.reuse,
            "rank": self.rank is not None or self.world_size is not None,
        }
        return next((name for name, value in asked.items() if value), None)


@dataclass(frozen=True)
class _SurroundedJob(Job):
    around: Surroundings = field(kw_only=True)

    def in_worker(self, number: int, count: int, seed: int) -> Job:
        self.around.prepare()
        return super().in_worker(number, count, seed)

    def _surrounded(self, work: Callable[..., Done], keys: Any, *more: Any) -> Done:
        maker: Any = self.maker
        with self.around.fetching(maker._fused, count_of(keys) if maker.batched else 1) as unfused:
            done = work(keys, *more)
            unfused |= done.unfused or {}
        return done

    def load(self, *arguments: Any) -> Done:
        return self._surrounded(super().load, *arguments)

    def finish(self, *arguments: Any) -> Done:
        return self._surrounded(super().finish, *arguments)


def _state_of(loader: Any) -> tuple[list[object], list[object]]:
    """What a program may change later: objects, and then numbers."""
    keys, dataset = loader._index_sampler, loader.dataset
    source = dataset.source if isinstance(dataset, FolderItems) else None
    numbers = [getattr(keys, name, None) for name in ("batch_size", "drop_last")]
    if (distributed := as_distributed(loader.sampler)) is not None:
        numbers += [value for name, value in vars(distributed).items() if name != "epoch"]
    objects = [dataset, source, keys, loader.sampler, getattr(keys, "sampler", None)]
    return objects, [order.length_of(dataset), *(n for n in numbers if isinstance(n, int))]


class Arrangement:
    """For a loader as it is now. Once its samples or its samplers change, it needs a new one."""

    def __init__(self, loader: Any, extras: Extras, plain: bool = False) -> None:
        """A `plain` one has torch's order and no more: it neither plans nor resumes."""
        self.follows_epoch = not plain
        self._state, self._extras, dataset = _state_of(loader), extras, loader.dataset
        held = bool(extras.cache or (extras.reuse and extras.reuse.times > 1))
        source = source_of(dataset, held) if loader._auto_collation else Unread(dataset)
        # Only the dataset itself is told the size that each of its indices carries.
        bucketed = has_buckets(loader.batch_sampler)
        if bucketed and (name := extras.needs_plan or (held and "cache")):
            raise UsageError(
                f"A BucketSampler does not go with {name} here. Give rank and world_size to the "
                "sampler, or use fmtbench.Loader."
            )
        if held:
            source = holdable(source, "cache" if extras.cache else "reuse")
        elif bucketed or not source.fields:  # The user's loader runs just before the transform.
            source = Unread(dataset)
        self.source = source
        block = "block" if extras.by_block else None
        self._reuse = ring_settings(extras.reuse, block, source.traits)
        self._cache = None if extras.cache is None else CachedReads(source, extras.cache)
        settings = {"batch_size": loader.batch_size, "samples": order.length_of(dataset)}
        if loader.batch_size is None and loader._auto_collation:
            settings["batch_size"] = 1  # As the argument is, beside a `batch_sampler`.
        planned = None if plain else self._planned(loader)
        self.epochs = planned or order.SampledEpochs(loader._index_sampler, settings)

    def fits(self, loader: Any) -> bool:
        objects, numbers = _state_of(loader)
        return numbers == self._state[1] and [*map(id, objects)] == [*map(id, self._state[0])]

    def shares_job(self, other: "Arrangement") -> bool:
        """Whether they differ in order alone, so that the same workers serve both."""
        same = [*map(id, self._state[0][:2])] == [*map(id, other._state[0][:2])]
        return same and type(self.epochs) is type(other.epochs)

    def job(self, loader: Any, planned: bool, around: Surroundings | None = None) -> Job:
        decoded = self._reuse is not None and self._reuse.cache == "decoded"
        source, batched, fuse = self.source, loader._auto_collation, bool(self._extras.fuse)
        maker = ItemMaker(
            source, loader.dataset, loader.collate_fn, batched, loader.worker_init_fn, planned, fuse
        )
        kind: Callable[..., Job] = partial(_SurroundedJob, around=around) if around else Job
        return kind(maker, self._cache, decode_early=decoded and not isinstance(source, Items))

    def _planned(self, loader: Any) -> Epochs | None:
        """For an order that is laid out in advance, as the Loader's is."""
        sampler, source, extras = loader.sampler, self.source, self._extras
        asked = {
            "A dataset that can only stream": source.traits.streams is not None,
            "A weighted mix": source.traits.mix is not None,
        }
        needs = extras.needs_plan or next((name for name, value in asked.items() if value), None)
        if not loader._auto_collation and (needs or extras.cache):
            raise UsageError(f"{needs or 'cache'} needs batches, and batch_size is None.")
        usual = loader.batch_size is not None and order.as_built(loader)
        # torch's own DistributedSampler can then resume on another number of ranks.
        distributed = usual and as_distributed(sampler) is not None
        in_order = usual and isinstance(sampler, order.SequentialSampler)
        unshuffles = in_order and unshuffling_capacity(source.traits, len(source))
        if not (needs or distributed or unshuffles):
            return None
        uneven, ranks = usual_uneven(in_order and self._reuse is None), ALONE
        if extras.rank is not None or extras.world_size is not None:
            ranks = Ranks.of(extras.rank, extras.world_size, uneven)
        seed = loader.generator.initial_seed() if loader.generator else None
        order_of: dict[str, Any] = {"sampler": sampler}
        if not usual:
            order_of = {"batch_sampler": loader.batch_sampler}
        elif isinstance(sampler, data.DistributedSampler):
            seed = sampler.seed
            if extras.by_block:
                uneven = "drop" if sampler.drop_last else "pad"
                ranks = Ranks(sampler.rank, sampler.num_replicas, uneven)
                order_of = {"shuffle": "block"}
            else:
                order_of["sampler_epoch"] = sampler.epoch
        elif isinstance(sampler, order.HasEpoch):
            shuffled = "global" if isinstance(sampler, order.RandomSampler) else None
            order_of = {"shuffle": "block" if extras.by_block else shuffled}
        planner = Planner(
            *(len(source), source.traits, seed or 0, ranks),
            batch_size=loader.batch_size if usual else 1,
            drop_last=usual and loader.drop_last,
            reuse=self._reuse,
            **order_of,
        )
        if self._reuse is not None and self._reuse.counts_bytes:
            job = replace(self.job(loader, planned=True), cache=None)
            planner = replace(planner, held_bytes=held_bytes(job))
        identity = partial(dict[str, Any], samples=len(source))
        watched = order_of.get("batch_sampler", sampler)
        return Epochs(well_mixed(planner, source), identity, False, watched, seed is None)
