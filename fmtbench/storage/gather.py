"""Copying rows from anywhere in a buffer into one array."""

import os
import threading
from functools import cache

import numpy as np

from fmtbench.core.columns import Array

# A smaller gather is done sooner than other cores can be woken.
SPREAD_BYTES = 512 * 1024


def gather(buffer: Array, starts: Array, length: int) -> Array:
    windows = np.ndarray((len(buffer) - length + 1, length), np.uint8, buffer, 0, (1, 1))
    if len(starts) * length >= SPREAD_BYTES and _may_spread():
        import torch

        # One core cannot fill the memory bus, and torch spreads the copy over several.
        return torch.from_numpy(windows).index_select(0, torch.from_numpy(starts)).numpy()
    rows: Array = windows[starts]
    return rows


def _may_spread() -> bool:
    """Workers share the cores already, and OpenMP hangs in the fork of a process that used it."""
    in_main = threading.current_thread() is threading.main_thread()
    return in_main and _first_to_spread() == os.getpid()


@cache
def _first_to_spread() -> int:
    return os.getpid()
