"""How the ranks of a distributed job share an epoch, and agree on its seed."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch

from fmtbench.core.columns import Array, offsets_of
from fmtbench.core.errors import UsageError, require_choice, require_whole

_WAIT_FOR_RANK_0 = timedelta(seconds=10)
_agreements = Counter[str]()


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def agreed_seed(purpose: str) -> int | None:
    """torch's seed on rank 0, since scripts often seed each rank differently, or not at all.

    It goes through the store of the process group, and is None without one. A broadcast would hang
    when one rank alone peeks at a batch.
    """
    try:
        store = torch.distributed.distributed_c10d._get_default_store()
    except (AttributeError, RuntimeError, ValueError):
        return None
    _agreements[purpose] += 1
    key = f"fmtbench/seed/{purpose}/{_agreements[purpose]}"
    if torch.distributed.get_rank():
        with suppress(RuntimeError):  # Rank 0 is not coming, so the first of the others decides.
            store.wait([key], _WAIT_FOR_RANK_0)
    return int(store.compare_set(key, "", str(torch.initial_seed())))


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    uneven: str

    @classmethod
    def of(cls, rank: int | None, world_size: int | None, uneven: str) -> "Ranks":
        if rank is None and world_size is None:
            grouped = in_process_group()
            rank = torch.distributed.get_rank() if grouped else 0
            world_size = torch.distributed.get_world_size() if grouped else 1
        elif rank is None and world_size == 1:
            rank = 0
        if rank is None or world_size is None:
            raise UsageError("Give both rank and world_size, or neither.")
        require_whole("world_size", world_size, 1)
        require_whole("rank", rank, 0)
        require_choice("value of uneven", uneven, ("pad", "drop", "exact"))
        if rank >= world_size:
            raise UsageError(f"rank must be below world_size, {world_size}, and is {rank}.")
        return cls(int(rank), int(world_size), uneven)

    def longest(self, total: int) -> int:
        """The length of the longest share."""
        return total // self.world_size if self.uneven == "drop" else -(-total // self.world_size)

    def share(self, order: Array) -> Array:
        """A contiguous span. With a strided one, every rank would read every block."""
        if self.world_size == 1:
            return order
        if self.uneven == "exact":
            return np.array_split(order, self.world_size)[self.rank]
        each = self.longest(len(order))
        return order.take(np.arange(self.rank * each, (self.rank + 1) * each), mode="wrap")

    def padding(self, total: int) -> int:
        """How many samples at the end of this rank's span only pad it."""
        each = self.longest(total) * (self.uneven == "pad")
        return min(each, max(0, (self.rank + 1) * each - total))

    def unpadded(self, total: int, start: int, stop: int) -> int:
        """How many of the places from `start` to `stop`, in all ranks' spans, are not padding."""
        firsts = np.arange(self.world_size) * self.longest(total)
        return int(np.clip(total - firsts - start, 0, stop - start).sum())

    def in_turn(self, order: Array, sizes: Array) -> tuple[Array, Array]:
        """This rank's samples and batch sizes, if the ranks take a batch each, one after another.

        Gathering each step's batches then gives `order` back. `sizes` are of the longest share.
        """
        world, steps = self.world_size, sizes * self.world_size
        if self.uneven == "exact" and steps.sum() > len(order):
            steps[-1] -= steps.sum() - len(order)
            # Every rank gets a last batch, or a collective in the loop would wait for ever.
            if (lack := world - steps[-1]) > 0 and len(steps) > 1 and steps[-2] >= world + lack:
                steps[-2:] += (-lack, lack)
        each, extra = np.divmod(steps, world)
        ours = each + (self.rank < extra)
        starts = offsets_of(steps)[:-1] + self.rank * each + np.minimum(self.rank, extra)
        places = np.arange(ours.sum()) + np.repeat(starts - offsets_of(ours)[:-1], ours)
        return order.take(places, mode="wrap"), ours[ours > 0]


ALONE = Ranks(0, 1, "pad")
