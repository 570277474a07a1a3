"""Compiling a kernel, once for each dtype that it meets."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, overload

from fmtbench.core import forks

# Not the whole of fastmath, since images of floats may hold NaN.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz"},
}


def inlined(helper: Callable[..., Any]) -> Any:
    return numba.njit(inline="always", **_OPTIONS)(helper)


def shared(helper: Callable[..., Any]) -> Any:
    """For a long helper that a kernel calls in several places, and that is compiled once."""
    return numba.njit(**_OPTIONS)(helper)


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


def mixer(rows: int, lanes: int) -> Any:
    """Weighted sums of short runs of values, which numba does not vectorise by itself.

    The result is called as `mix(source, at, step, stride, weights, first, taps, out, to, apart)`,
    with flat arrays. For each row r, `out[to + r * apart:][:lanes]` becomes the sum over k of
    `weights[first + k] * source[at + r * stride + k * step:][:lanes]`. Nothing checks the bounds.
    """
    floats, places = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(ir.IntType(32), lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, at, step, stride, weights, first, taps, out, to, apart = (
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.intp)
            for kind, value in zip(signature.args, values, strict=True)
        )
        of_bytes = signature.args[0].dtype == types.uint8
        stored = ir.VectorType(ir.IntType(8), lanes) if of_bytes else floats

        def run(data: Any, kind: Any, start: Any, row: int, distance: Any) -> Any:
            place = builder.add(start, builder.mul(distance, distance.type(row)))
            return builder.bitcast(builder.gep(data, [place]), kind.as_pointer())

        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(rows)]
        with cgutils.for_range(builder, taps) as tap:
            weight = builder.load(builder.gep(weights, [builder.add(first, tap.index)]))
            weight = builder.insert_element(floats(None), weight, ir.IntType(32)(0))
            weight = builder.shuffle_vector(weight, weight, places(None))
            start = builder.add(at, builder.mul(tap.index, step))
            for row, total in enumerate(sums):
                term = builder.load(run(source, stored, start, row, stride), align=1)
                term = builder.uitofp(term, floats) if of_bytes else term
                term = builder.fmul(term, weight, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for row, total in enumerate(sums):
            builder.store(builder.load(total), run(out, floats, to, row, apart), align=4)
        return context.get_dummy_value()

    def mix(typing, source, at, step, stride, weights, first, taps, out, to, apart):  # type: ignore[no-untyped-def]
        return types.void(source, at, step, stride, weights, first, taps, out, to, apart), generate

    return intrinsic(mix)


@inlined
def store(values: Any, out: Any, bias: Any) -> None:
    """Floats into `out`. For uint8, a `bias` of 0.5 rounds them, and 0 rounds them down."""
    for at in range(len(out)):
        if whole(out):
            out[at] = min(max(np.int32(values[at] + bias), np.int32(0)), np.int32(255))
        else:
            out[at] = values[at]
