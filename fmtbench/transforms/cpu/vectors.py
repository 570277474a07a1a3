"""Weighted sums of short runs of values, which numba does not vectorise by itself.

They are written in LLVM's own vectors. Arrays are flat, and nothing checks their bounds.
numba's cache knows only a kernel's own file, so delete `__pycache__` after a change here.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.extending import intrinsic

# Across, this many rows are mixed at once, each from a window of bytes. Down, a run of one row is.
ROWS, WINDOW, RUN = 4, 16, 64
# The bytes of a cache line.
LINE = 64
# In fixed point, a level is shifted left by 7 bits, a weight by 14, and so a product by 5.
_LEVEL_BITS, _SUM_BITS, ONE = 7, 5, 1 << 14
_BYTE, _SHORT, _INT = map(ir.IntType, (8, 16, 32))
_CHOSEN = vars(config)["CPU_FEATURES"]
# Whether the processor that numba compiles for can run `mix_across`.
SHUFFLES_BYTES = "+ssse3" in (codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN)


def _compiled(write: Callable[..., None]) -> Any:
    """`write` takes a builder, and then a pointer for each array and an integer for each number."""

    def generate(context: Any, builder: Any, called: Any, values: Any) -> Any:
        arguments = (
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.intp)
            for kind, value in zip(called.args, values, strict=True)
        )
        write(builder, *arguments)
        return context.get_dummy_value()

    def typed(*kinds: Any) -> Any:
        return types.void(*kinds[1:]), generate

    # numba reads the names of the arguments, and takes the first for its own.
    return intrinsic(wraps(write)(typed))


def _at(builder: Any, data: Any, vector: Any, start: Any, count: Any, step: Any) -> Any:
    """The vector at `data[start + count * step]`."""
    count = step.type(count) if isinstance(count, int) else count
    place = builder.add(start, builder.mul(count, step))
    return builder.bitcast(builder.gep(data, [place]), vector.as_pointer())


def _repeated(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INT, lanes)(None))


def mixer(rows: int, lanes: int) -> Any:
    """For each row r, `out[to + r * apart:][:lanes]` becomes the sum over k, in floats, of
    `weights[first + k] * source[at + r * stride + k * step:][:lanes]`.
    """
    floats = ir.VectorType(ir.FloatType(), lanes)

    def mix(b, source, at, step, stride, weights, first, taps, out, to, apart):  # type: ignore[no-untyped-def]
        stored = ir.VectorType(_BYTE, lanes) if source.type == _BYTE.as_pointer() else floats
        sums = [cgutils.alloca_once_value(b, floats(None)) for _ in range(rows)]
        with cgutils.for_range(b, taps) as tap:
            weight = _repeated(b, b.load(b.gep(weights, [b.add(first, tap.index)])), lanes)
            start = b.add(at, b.mul(tap.index, step))
            for row, total in enumerate(sums):
                term = b.load(_at(b, source, stored, start, row, stride), align=1)
                term = term if stored is floats else b.uitofp(term, floats)
                term = b.fmul(term, weight, flags=["contract"])
                b.store(b.fadd(b.load(total), term, flags=["contract"]), total)
        for row, total in enumerate(sums):
            b.store(b.load(total), _at(b, out, floats, to, row, apart), align=4)

    return _compiled(mix)


def _new_sum(builder: Any, taps: Any, lanes: int) -> Any:
    """It starts at half a level, and at what the products will lose by being rounded down."""
    lost = builder.trunc(builder.lshr(builder.sub(taps, one := taps.type(1)), one), _SHORT)
    start = builder.add(lost, _SHORT(1 << _SUM_BITS - 1))
    return cgutils.alloca_once_value(builder, _repeated(builder, start, lanes))


def _add_product(builder: Any, total: Any, levels: Any, weights: Any) -> None:
    wide = ir.VectorType(_INT, levels.type.count)
    product = builder.mul(builder.sext(levels, wide), builder.sext(weights, wide))
    high = builder.trunc(builder.lshr(product, wide(16)), levels.type)
    builder.store(builder.add(builder.load(total), high), total)


def _levels(builder: Any, total: Any) -> Any:
    shorts = (total := builder.load(total)).type
    levels = builder.ashr(total, shorts(_SUM_BITS))
    for beyond, end in ((">", shorts(255)), ("<", shorts(0))):
        levels = builder.select(builder.icmp_signed(beyond, levels, end), end, levels)
    return levels


@_compiled
def mix_across(b, source, at, step, stride, orders, weights, n, taps, out, to, apart):  # type: ignore[no-untyped-def]
    """As a `mixer`, from bytes to fixed point. Each lane has a place in the window, and weights.

    They are the `n`th of `orders`, and the `n`th run of `taps` in `weights`.
    """
    window, shorts = ir.VectorType(_BYTE, WINDOW), ir.VectorType(_SHORT, WINDOW)
    zero, lanes = n.type(0), n.type(WINDOW)
    order = b.load(_at(b, orders, window, zero, n, lanes), align=1)
    kind = ir.FunctionType(window, [window, window])
    shuffle = cgutils.get_or_insert_function(b.module, kind, "llvm.x86.ssse3.pshuf.b.128")
    sums = [_new_sum(b, taps, WINDOW) for _ in range(ROWS)]
    with cgutils.for_range(b, taps) as tap:
        own = _at(b, weights, shorts, zero, b.add(b.mul(n, taps), tap.index), lanes)
        weight, start = b.load(own, align=2), b.add(at, b.mul(tap.index, step))
        for row, total in enumerate(sums):
            found = b.load(_at(b, source, window, start, row, stride), align=1)
            picked = b.call(shuffle, [found, order])
            _add_product(b, total, b.shl(b.zext(picked, shorts), shorts(_LEVEL_BITS)), weight)
    for row, total in enumerate(sums):
        levels = b.shl(_levels(b, total), shorts(_LEVEL_BITS))
        b.store(levels, _at(b, out, shorts, to, row, apart), align=2)


@_compiled
def mix_down(b, source, at, step, weights, first, taps, out, to):  # type: ignore[no-untyped-def]
    """As a `mixer` of one row, from fixed point to bytes."""
    shorts, run = ir.VectorType(_SHORT, RUN), ir.VectorType(_BYTE, RUN)
    total = _new_sum(b, taps, RUN)
    with cgutils.for_range(b, taps) as tap:
        weight = _repeated(b, b.load(b.gep(weights, [b.add(first, tap.index)])), RUN)
        _add_product(b, total, b.load(_at(b, source, shorts, at, tap.index, step), align=2), weight)
    b.store(b.trunc(_levels(b, total), run), _at(b, out, run, to, 0, step), align=1)


@_compiled
def prefetch(b, array, at):  # type: ignore[no-untyped-def]
    """Asks the processor for the cache line of `array[at]`, which may lie anywhere."""
    address = b.bitcast(b.gep(array, [at]), _BYTE.as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
    for_reading, into_the_second_level, of_data = _INT(0), _INT(2), _INT(1)
    function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
    b.call(function, [address, for_reading, into_the_second_level, of_data])


@_compiled
def stream_line(b, source, at, out, to):  # type: ignore[no-untyped-def]
    """Copies a cache line of floats past the cache, to where such a line begins."""
    line = ir.VectorType(ir.FloatType(), LINE // 4)
    values = b.load(_at(b, source, line, at, 0, at), align=4)
    stored = b.store(values, _at(b, out, line, to, 0, to), align=LINE)
    stored.set_metadata("nontemporal", b.module.add_metadata([_INT(1)]))


@_compiled
def end_streaming(b):  # type: ignore[no-untyped-def]
    """So that other cores see what was streamed."""
    b.fence("seq_cst")
