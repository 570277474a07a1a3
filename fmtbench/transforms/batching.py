"""The batch that a thread is making: its memory, and where its time goes."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch

from fmtbench.core import buffers
from fmtbench.core.columns import Array

T = TypeVar("T")

DECODING = "decoding"
# A sample with more images than this gets ordinary memory for the rest.
_MOST_BLOCKS = 24
_local = threading.local()


class Deferral(NamedTuple):
    """What a batch leaves to the device. At the least, that is the conversion to floats."""

    # All work on pixels that nothing else must see, and the decoding of JPEG files.
    pixels: bool = False
    decoding: bool = False
    # Whether the CPU makes the images too, to be compared.
    checked: bool = False
    # Memory of which the device has a copy.
    resident: Array | None = None


class Batching:
    """Each image that a sample ends with is written straight into its row of the batch.

    The k-th image of every sample goes into the k-th block, so stacking them needs no copy.
    """

    def __init__(self, deferral: Deferral | None = None) -> None:
        self.deferral = deferral
        self._count, self._sample, self._made = 0, -1, 0
        self._within = False
        self._blocks: list[tuple[Array, torch.dtype]] = []
        self._given: set[int] = set()
        self._lent: list[weakref.ref[Array]] = []
        # By step: its seconds, and if it ran unchanged, why.
        self.seconds = defaultdict[str, float](float)
        self.reasons: dict[str, str] = {}
        self.total = 0.0

    def __enter__(self) -> Self:
        self._before, _local.batching = current(), self
        return self

    def __exit__(self, *_: object) -> None:
        _local.batching = self._before

    def reserve(self, count: int) -> None:
        """For a batch of this many samples. Without this, it only keeps the time."""
        self._count = count

    def samples(self, each: Iterable[T]) -> Iterator[T]:
        """Whatever is made while the caller has one of these belongs to one more sample."""
        if self._within:  # A dataset makes one sample out of those of another.
            yield from each
            return
        self._within = True
        try:
            for sample in each:
                self._sample, self._made = self._sample + 1, 0
                yield sample
        finally:
            self._within = False

    def row(self, shape: tuple[int, ...], dtype: torch.dtype) -> Array | None:
        if not 0 <= self._sample < self._count or self._made >= _MOST_BLOCKS:
            return None
        if self._made == len(self._blocks):
            self._blocks.append((buffers.empty((self._count, *shape), numpy_type(dtype)), dtype))
        block, held = self._blocks[self._made]
        self._made += 1
        if (block.shape[1:], held) != (shape, dtype):
            return None
        row: Array = block[self._sample]
        self._lent.append(weakref.ref(row))
        return row

    def stacked(self, tensors: Sequence[torch.Tensor], channels_last: bool) -> torch.Tensor | None:
        """The block whose rows these are, in order and whole. No two values get the same one."""
        first = tensors[0]
        usable = len(tensors) == self._count and first.layout == torch.strided
        for block, dtype in self._blocks if usable and not first.is_nested else ():
            if block.ctypes.data == first.data_ptr() and id(block) not in self._given:
                self._given.add(id(block))
                whole = tensor_of(block, dtype)
                whole = whole.permute(0, 3, 1, 2) if channels_last else whole
                layout, step = (whole.shape[1:], whole.stride()[1:], dtype), block[0].nbytes
                rows = enumerate((t.data_ptr(), (t.shape, t.stride(), t.dtype)) for t in tensors)
                same = all(row == (first.data_ptr() + at * step, layout) for at, row in rows)
                return whole if same else None
        return None

    @property
    def has_rows(self) -> bool:
        return bool(self._blocks)

    @property
    def retained(self) -> bool:
        """Whether anything still holds a row, which the batch must then not share."""
        return any(row() is not None for row in self._lent)


def current() -> Batching | None:
    return getattr(_local, "batching", None)


def samples(each: Iterable[T]) -> Iterable[T]:
    return batch.samples(each) if (batch := current()) else each


def output(shape: tuple[int, ...], dtype: torch.dtype, final: bool) -> Array:
    """Memory for an image. One that is `final` is expected to go into the batch as it is."""
    row = batch.row(shape, dtype) if final and (batch := current()) else None
    return np.empty(shape, numpy_type(dtype)) if row is None else row


def tensor_of(array: Array, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype == torch.bfloat16 else tensor


def numpy_type(dtype: torch.dtype) -> str:
    return "int16" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")


def timed(step: str, reason: str | None, work: Callable[..., T], *arguments: Any) -> T:
    """Counts the time of a call to a step, less whatever is counted to others within it."""
    if (batch := current()) is None:
        return work(*arguments)
    start, counted = perf_counter(), batch.total
    result = work(*arguments)
    seconds = perf_counter() - start - (batch.total - counted)
    batch.seconds[step] += seconds
    batch.total += seconds
    if reason:
        batch.reasons[step] = reason
    return result
