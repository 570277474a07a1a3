"""Weighted sums of short runs of values, and hints for the processor's cache. Arrays are flat."""

from typing import Any

from llvmlite import ir

from fmtbench.core.simd import BYTE, FLOAT, INT, SHORT, Memory, Sum, Value, has_feature, vectorised

# Across, this many rows are mixed at once, each from a window of bytes. Down, a run of one row is.
ROWS, WINDOW, RUN = 4, 16, 64
# The bytes of a cache line.
LINE = 64
# In fixed point, a level is shifted left by 7 bits, a weight by 14, and so a product by 5.
_LEVEL_BITS, _SUM_BITS, ONE = 7, 5, 1 << 14
# Whether the processor can run `mix_across`.
SHUFFLES_BYTES = has_feature("ssse3")


def mixer(rows: int, lanes: int) -> Any:
    """For each row r, `out[to + r * apart:][:lanes]` becomes the sum over k, in floats, of
    `weights[first + k] * source[at + r * stride + k * step:][:lanes]`.
    """

    def mix(source, at, step, stride, weights, first, taps, out, to, apart):  # type: ignore[no-untyped-def]
        sums = [Sum(Value(at.builder, ir.VectorType(FLOAT, lanes)(None))) for _ in range(rows)]
        with taps.loop() as tap:
            weight = weights.load(first + tap, 1).pick([0] * lanes)
            for row, total in enumerate(sums):
                total.add(source.load(at + tap * step + row * stride, lanes).to(FLOAT) * weight)
        for row, total in enumerate(sums):
            out.store(to + row * apart, total.value)

    return vectorised(mix)


def _new_sum(taps: Value, lanes: int) -> Sum:
    """It starts at half a level, and at what the products will lose by being rounded down."""
    return Sum(((taps - 1 >> 1) + (1 << _SUM_BITS - 1)).repeated(SHORT, lanes))


def _product(levels: Value, weights: Value) -> Value:
    return (levels.to(INT) * weights.to(INT) >> 16).to(SHORT)


def _levels(total: Sum) -> Value:
    return (total.value >> _SUM_BITS).clip(0, 255)


@vectorised
def mix_across(source, at, step, stride, orders, weights, n, taps, out, to, apart):  # type: ignore[no-untyped-def]
    """As a `mixer`, from bytes to fixed point. Each lane has a place in the window, and weights.

    They are the `n`th of `orders`, and the `n`th run of `taps` in `weights`.
    """
    order, sums = orders.load(n * WINDOW, WINDOW), [_new_sum(taps, WINDOW) for _ in range(ROWS)]
    with taps.loop() as tap:
        weight = weights.load((n * taps + tap) * WINDOW, WINDOW)
        for row, total in enumerate(sums):
            found = source.load(at + tap * step + row * stride, WINDOW)
            picked = found.call("x86.ssse3.pshuf.b.128", found.inner.type, order)
            total.add(_product(picked.to(SHORT) << _LEVEL_BITS, weight))
    for row, total in enumerate(sums):
        out.store(to + row * apart, _levels(total) << _LEVEL_BITS)


@vectorised
def mix_down(source, at, step, weights, first, taps, out, to):  # type: ignore[no-untyped-def]
    """As a `mixer` of one row, from fixed point to bytes."""
    total = _new_sum(taps, RUN)
    with taps.loop() as tap:
        weight = weights.load(first + tap, 1).pick([0] * RUN)
        total.add(_product(source.load(at + tap * step, RUN), weight))
    out.store(to, _levels(total).to(BYTE))


@vectorised
def prefetch(array: Memory, at: Value) -> None:
    """Asks the processor for the cache line of `array[at]`, which may lie anywhere."""
    for_reading, into_the_second_level, of_data = INT(0), INT(2), INT(1)
    address = Value(at.builder, array.address(at, 0))
    address.call("prefetch.p0", ir.VoidType(), for_reading, into_the_second_level, of_data)


@vectorised
def stream_line(source: Memory, at: Value, out: Memory, to: Value) -> None:
    """Copies a cache line of floats past the cache, to where such a line begins."""
    stored = out.store(to, source.load(at, LINE // 4), align=LINE)
    stored.set_metadata("nontemporal", at.builder.module.add_metadata([INT(1)]))


@vectorised
def end_streaming(out: Memory) -> None:
    """So that other cores see what was streamed."""
    out.builder.fence("seq_cst")
