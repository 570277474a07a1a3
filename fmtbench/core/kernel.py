"""Compiling a kernel, once for each dtype that it meets.

numba's cache knows only a kernel's own file, so delete `__pycache__` after a change to its helpers.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.extending import overload

from fmtbench.core import forks

# Not the whole of fastmath, since images of floats may hold NaN.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz"},
}
_UNCOUNTED: dict[str, Any] = {"_nrt": False}


def inlined(helper: Callable[..., Any]) -> Any:
    return numba.njit(inline="always", **_OPTIONS)(helper)


def shared(helper: Callable[..., Any]) -> Any:
    """For a long helper that a kernel calls in several places, and that is compiled once."""
    return numba.njit(**_OPTIONS)(helper)


def borrowing(helper: Callable[..., Any]) -> Any:
    """As `shared`, for one that makes no array. Counting references would slow its loops."""
    return numba.njit(**_UNCOUNTED, **_OPTIONS)(helper)


class Kernel:
    """No kernel starts threads, so all are safe in a fork."""

    def __init__(self, function: Callable[..., Any], arguments: str) -> None:
        self._function, self._arguments = function, arguments.split()
        self._compiled: dict[np.dtype[Any], Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        dtype = arguments[0].dtype
        return (self._compiled.get(dtype) or self.load(dtype))(*arguments)

    def load(self, dtype: np.dtype[Any]) -> Any:
        if dtype not in self._compiled:
            signature = tuple(_type(name, dtype) for name in self._arguments)
            # A fork made meanwhile would inherit numba's lock, held for ever.
            with forks.postponed():
                try:
                    compiled = numba.njit([signature], cache=True, **_OPTIONS)(self._function)
                except (RuntimeError, OSError):  # There is nowhere to keep a cache.
                    compiled = numba.njit([signature], **_OPTIONS)(self._function)
            self._compiled[dtype] = compiled
        return self._compiled[dtype]


def kernel(arguments: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Each argument is a dtype, or T for that of the first. `:2` makes it an array of 2 dimensions.

    Arrays are contiguous, and are only read unless they end in `!`.
    """
    return lambda function: Kernel(function, arguments)


def _type(name: str, first: np.dtype[Any]) -> Any:
    dtype, _, dimensions = name.rstrip("!").partition(":")
    scalar = numba.from_dtype(first if dtype == "T" else np.dtype(dtype))
    if not dimensions:
        return scalar
    return types.Array(scalar, int(dimensions), "C", readonly=not name.endswith("!"))


def whole(array: Any) -> bool:
    """Whether it is of uint8. In a kernel this is a constant, so that its loops have no branch."""
    return bool(array.dtype == np.uint8)


@overload(whole)
def _whole(array):  # type: ignore[no-untyped-def]
    answer = array.dtype == types.uint8
    return lambda array: answer


@inlined
def store(values: Any, out: Any, bias: Any) -> None:
    """Floats into `out`. For uint8, a `bias` of 0.5 rounds them, and 0 rounds them down."""
    for at in range(len(out)):
        if whole(out):
            out[at] = min(max(np.int32(values[at] + bias), np.int32(0)), np.int32(255))
        else:
            out[at] = values[at]
