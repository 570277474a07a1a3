"""How the ranks of a distributed job share an epoch."""

from dataclasses import dataclass

import numpy as np
import torch

from fmtbench.core.columns import Array
from fmtbench.core.errors import UsageError, require_choice, require_whole


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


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

    def share(self, order: Array) -> Array:
        """A contiguous span. With a strided one, every rank would read every block."""
        if self.world_size == 1:
            return order
        if self.uneven == "exact":
            return np.array_split(order, self.world_size)[self.rank]
        rounding = self.world_size - 1 if self.uneven == "pad" else 0
        each = (len(order) + rounding) // self.world_size
        return order.take(np.arange(self.rank * each, (self.rank + 1) * each), mode="wrap")

    def unpadded(self, total: int, start: int, stop: int) -> int:
        """How many of the places from `start` to `stop`, in all ranks' shares, are not padding."""
        firsts = np.arange(self.world_size) * -(-total // self.world_size)
        return int(np.clip(total - firsts - start, 0, stop - start).sum())


ALONE = Ranks(0, 1, "pad")
