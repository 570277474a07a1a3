"""Vector instructions for kernels, where numba does not find them by itself.

A function under `vectorised` runs once, while a kernel is compiled. Its arithmetic on `Value`s
writes LLVM's instructions, which LLVM then fits to the processor.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod, wraps
from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.extending import intrinsic

BYTE, SHORT, INT, LONG = map(ir.IntType, (8, 16, 32, 64))
FLOAT = ir.FloatType()


def has_feature(name: str) -> bool:
    """Of the processor that numba compiles for."""
    chosen = vars(config)["CPU_FEATURES"]
    return f"+{name}" in (codegen.get_host_cpu_features() if chosen is None else chosen).split(",")


@dataclass
class Value:
    """A number or a vector. Integers wrap around, and count as signed."""

    builder: Any
    inner: Any

    @property
    def lanes(self) -> int:
        return int(self.inner.type.count)

    def _like(self, other: "Value | int") -> Any:
        return other.inner if isinstance(other, Value) else self.inner.type(other)

    def _apply(self, name: str, other: "Value | int") -> "Value":
        if getattr(self.inner.type, "element", None) == FLOAT:
            apply = getattr(self.builder, f"f{name}")
            return Value(self.builder, apply(self.inner, self._like(other), flags=["contract"]))
        return Value(self.builder, getattr(self.builder, name)(self.inner, self._like(other)))

    __add__ = __radd__ = partialmethod(_apply, "add")
    __mul__ = __rmul__ = partialmethod(_apply, "mul")
    __sub__ = partialmethod(_apply, "sub")
    __lshift__ = partialmethod(_apply, "shl")
    __rshift__ = partialmethod(_apply, "ashr")

    def where(self, comparison: str, other: int) -> "Value":
        """64 bits, of which the n-th says whether the n-th lane compares so."""
        builder = self.builder
        holds = builder.icmp_signed(comparison, self.inner, self._like(other))
        return Value(builder, builder.zext(builder.bitcast(holds, ir.IntType(self.lanes)), LONG))

    def clip(self, low: int, high: int) -> "Value":
        builder, inner = self.builder, self.inner
        for beyond, end in ((">", self._like(high)), ("<", self._like(low))):
            inner = builder.select(builder.icmp_signed(beyond, inner, end), end, inner)
        return Value(builder, inner)

    def to(self, element: Any) -> "Value":
        """Each lane as another type. Bytes have no sign."""
        builder, old = self.builder, self.inner.type.element
        if element == FLOAT:
            convert = builder.uitofp if old != FLOAT else builder.bitcast
        else:
            widen = builder.zext if old == BYTE else builder.sext
            convert = widen if element.width > old.width else builder.trunc
        return Value(builder, convert(self.inner, ir.VectorType(element, self.lanes)))

    def view(self, element: Any, lanes: int | None = None) -> "Value":
        """The same bits as a vector of another type, or with no `lanes`, as one number."""
        kind = element if lanes is None else ir.VectorType(element, lanes)
        return Value(self.builder, self.builder.bitcast(self.inner, kind))

    def pick(self, places: Iterable[int], other: "Value | None" = None) -> "Value":
        """These of its lanes, after which those of `other` are counted."""
        chosen = ir.VectorType(INT, len(places := [*places]))(places)
        inner = self.builder.shuffle_vector(self.inner, (other or self).inner, chosen)
        return Value(self.builder, inner)

    def join(self, other: "Value") -> "Value":
        return self.pick(range(2 * self.lanes), other)

    def repeated(self, element: Any, lanes: int) -> "Value":
        """A vector with this number in each lane."""
        return self.view(self.inner.type, 1).to(element).pick([0] * lanes)

    def call(self, name: str, returns: Any, *others: Any) -> "Value":
        """One of LLVM's own functions, on this and then `others`."""
        given = [self.inner, *(getattr(other, "inner", other) for other in others)]
        kind = ir.FunctionType(returns, [each.type for each in given])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return Value(self.builder, self.builder.call(function, given))

    @contextmanager
    def loop(self) -> Iterator["Value"]:
        """The block runs this many times, and is given its number."""
        with cgutils.for_range(self.builder, self.inner) as loop:
            yield Value(self.builder, loop.index)


class Sum:
    """A value that a loop adds to."""

    def __init__(self, start: Value) -> None:
        self._builder = start.builder
        self._place = cgutils.alloca_once_value(start.builder, start.inner)

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._place))

    def add(self, term: Value) -> None:
        self._builder.store((self.value + term).inner, self._place)


class Memory:
    """A contiguous array, taken as flat. Its bounds are checked only under NUMBA_BOUNDSCHECK."""

    def __init__(self, context: Any, builder: Any, array: Any) -> None:
        self._context, self.builder, self._array = context, builder, array

    def address(self, at: Value | int, lanes: int) -> Any:
        data, start = self._array.data, at.inner if isinstance(at, Value) else LONG(at)
        for place in (start, self.builder.add(start, LONG(lanes - 1))):
            if lanes and vars(config)["BOUNDSCHECK"]:
                cgutils.do_boundscheck(self._context, self.builder, place, self._array.nitems)
        kind = ir.VectorType(data.type.pointee, lanes) if lanes else BYTE
        return self.builder.bitcast(self.builder.gep(data, [start]), kind.as_pointer())

    def load(self, at: Value | int, lanes: int) -> Value:
        return Value(self.builder, self.builder.load(self.address(at, lanes), align=1))

    def store(self, at: Value | int, value: Value, align: int = 1) -> Any:
        return self.builder.store(value.inner, self.address(at, value.lanes), align=align)


def vectorised(write: Callable[..., Value | None]) -> Any:
    """A kernel calls it with arrays and integers, which `write` gets as `Memory` and `Value`.

    It gives the kernel the 64 bits that `write` returns, as an unsigned integer.
    """

    def generate(context: Any, builder: Any, called: Any, values: Any) -> Any:
        arguments = (
            Memory(context, builder, context.make_array(kind)(context, builder, value))
            if isinstance(kind, types.Array)
            else Value(builder, context.cast(builder, value, kind, types.intp))
            for kind, value in zip(called.args, values, strict=True)
        )
        result = write(*arguments)
        return LONG(0) if result is None else result.inner

    def typed(_: Any, *kinds: Any) -> Any:
        return types.uint64(*kinds), generate

    # numba reads the names of the arguments, and takes the first for its own.
    first = inspect.Parameter("_", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    named = wraps(write)(typed)
    named.__signature__ = inspect.Signature([first, *inspect.signature(write).parameters.values()])  # type: ignore[attr-defined]
    return intrinsic(named)
