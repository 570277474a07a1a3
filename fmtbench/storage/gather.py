"""Copying rows from anywhere in a buffer into one array."""

import threading

import numpy as np

from fmtbench.core import buffers, forks
from fmtbench.core.columns import Array


def gather(buffer: Array, starts: Array, length: int) -> Array:
    windows = np.ndarray((len(buffer) - length + 1, length), np.uint8, buffer, 0, (1, 1))
    if len(starts) * length < buffers.LEAST_BYTES or not buffer.flags.writeable:
        small: Array = windows[starts]
        return small
    import torch

    # numpy cannot gather from such windows into given memory. In the main thread torch also
    # spreads the copy over the cores, since one cannot fill the memory bus.
    rows = buffers.empty((len(starts), length), np.uint8)
    in_main = threading.current_thread() is threading.main_thread()
    with forks.openmp_guard() if in_main else forks.single_threaded():
        source, chosen = torch.from_numpy(windows), torch.from_numpy(starts)
        torch.index_select(source, 0, chosen, out=torch.from_numpy(rows))
    return rows
