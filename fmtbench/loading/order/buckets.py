"""`fmtbench.BucketSampler`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fmtbench.core.columns import Array
from fmtbench.core.errors import UsageError, require_whole
from fmtbench.core.randomness import rng_from_torch
from fmtbench.core.schema import Resize, Size
from fmtbench.dataset.sized import SizedIndex
from fmtbench.dataset.subset import samples_behind
from fmtbench.loading.order.ranks import Ranks


class BucketSampler(torch.utils.data.Sampler[list[int]]):
    """A batch sampler whose batches each hold images of like proportions, at one size.

    An image goes to the bucket whose proportions are nearest to its own. It is resized to cover
    that size and cut at its centre, with its masks and boxes, before any transform. A Dataset of
    your own does that itself: the index that it is given has the bucket's `size`.

    Args:
        dataset: Its `sizes` decide the buckets.
        batch_size: The most samples in a batch.
        sizes: The `(height, width)` of each bucket.
        shuffle: False keeps the dataset's order within each bucket.
        drop_last: Whether to leave out each bucket's last batch, if it is not full.
        seed: With one, the order depends on it and on `set_epoch`. Otherwise it is drawn from
            torch's generator, or with `world_size`, from the seed 0.
        rank: With `world_size`, takes this rank's share of the batches, as a `DataLoader` needs.
            A `Loader` shares them out itself.
        world_size: The number of ranks. A few batches repeat, so that all ranks have as many.

    Attributes:
        buckets: For each sample, the place of its bucket in `sizes`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        sizes: Sequence[Size],
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_whole("batch_size", batch_size, 1)
        if isinstance(sizes, str) or not np.iterable(sizes) or not len(sizes):
            raise UsageError("Give sizes as a list, such as [(512, 512), (448, 576)].")
        self.sizes = [(each.height, each.width) for each in map(Resize.of, sizes)]
        self.batch_size, self.shuffle, self.drop_last = batch_size, shuffle, drop_last
        self.buckets = _nearest(samples_behind(dataset).sizes, np.array(self.sizes))
        self._ranks = None if rank is world_size is None else Ranks.of(rank, world_size, "pad")
        if self._ranks is not None:
            self.num_replicas, seed = self._ranks.world_size, seed or 0
        if seed is not None:
            require_whole("seed", seed, 0)
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, where there is a seed.

        Args:
            epoch: Its number, from 0.
        """
        self.epoch = epoch

    def __len__(self) -> int:
        full, rest = np.divmod(np.bincount(self.buckets), self.batch_size)
        total = int(full.sum() + np.count_nonzero(rest) * (not self.drop_last))
        return self._ranks.longest(total) if self._ranks else total

    def __iter__(self) -> Iterator[list[int]]:
        order, batches = np.arange(len(self.buckets)), list[Array]()
        if self.shuffle:
            seeded = self.seed is not None
            rng = (
                np.random.default_rng([self.seed or 0, self.epoch]) if seeded else rng_from_torch()
            )
            rng.shuffle(order)
        for bucket in range(len(self.sizes)):
            own = order[self.buckets[order] == bucket]
            end = len(own) - len(own) % self.batch_size * self.drop_last
            batches += [own[n : n + self.batch_size] for n in range(0, end, self.batch_size)]
        numbers = rng.permutation(len(batches)) if self.shuffle else np.arange(len(batches))
        for number in self._ranks.share(numbers) if self._ranks and batches else numbers:
            size = self.sizes[self.buckets[batches[number][0]]]
            yield [SizedIndex(index, size) for index in batches[number].tolist()]


def has_buckets(sampler: object) -> bool:
    """Also inside the batch sampler that accelerate puts around one."""
    return isinstance(getattr(sampler, "batch_sampler", sampler), BucketSampler)


def _nearest(images: Array, buckets: Array) -> Array:
    """By proportions, and among buckets of the same proportions, by area."""
    distinct, places = np.unique(images.reshape(-1, 2), axis=0, return_inverse=True)
    gaps = np.log(distinct)[:, None] - np.log(buckets)
    shapes, areas = np.abs(gaps[..., 0] - gaps[..., 1]).round(9), np.abs(gaps.sum(2))
    chosen: Array = np.lexsort((areas, shapes))[:, 0][places.ravel()]
    return chosen
