"""Messages between two processes: a pickle through a pipe, and its arrays through shared memory."""

import io
import mmap
import os
import pickle
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from fmtbench.core.columns import offsets_of, plain


class Channel:
    """The two ends take turns, so one stretch of memory serves both directions."""

    def __init__(self, connection: Connection, descriptor: int) -> None:
        self.connection = connection
        self._descriptor = descriptor
        self._memory = np.empty(0, np.uint8)

    def send(self, message: Any) -> None:
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _TensorPickler(stream, 5, buffer_callback=buffers.append).dump(message)
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        edges = offsets_of([len(array) for array in arrays]).tolist()
        self._reach(edges[-1])
        for start, array in zip(edges, arrays, strict=False):
            self._memory[start : start + len(array)] = array
        self.connection.send((stream.getvalue(), edges))

    def receive(self) -> Any:
        data, edges = self.connection.recv()
        self._reach(edges[-1])
        # Copied out, so that the receiver owns its arrays for as long as it likes.
        buffers = [self._memory[a:b].copy() for a, b in pairwise(edges)]
        return pickle.loads(data, buffers=buffers)

    def _reach(self, size: int) -> None:
        if size > len(self._memory):
            if size > os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, 2 * size)
            self._memory = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)

    def close(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self.connection.close()
        os.close(self._descriptor)


class _TensorPickler(pickle.Pickler):
    """Sends a tensor as an array in memory order, which is the only kind pickle leaves uncopied."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        try:
            array = value.numpy()
        except (TypeError, RuntimeError):  # No numpy equivalent, such as bfloat16.
            return NotImplemented
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        return _tensor, (plain(array.transpose(order)), order)


def _tensor(array: Any, order: list[int]) -> torch.Tensor:
    return torch.from_numpy(array.transpose(np.argsort(order).tolist()))
