"""Kernels that choose or blend pixels along each axis. An image is H x (W * C)."""

import math
from typing import Any

import numpy as np

from fmtbench.core.kernel import inlined, kernel, shared, store, whole
from fmtbench.transforms.cpu.vectors import (
    LINE,
    ONE,
    ROWS,
    RUN,
    SHUFFLES_BYTES,
    WINDOW,
    mix_across,
    mix_down,
    mixer,
    prefetch,
)

_f = np.float32
# The filters, by how many pixels each reaches.
SUPPORTS = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
# With more taps than this, the errors of fixed point could add up to a level.
_MOST_FIXED_TAPS = 30
# By this many rows, the source is asked for before it is read.
_AHEAD = 8
# Down, a run of a row is mixed at a time. Across, a pixel of each of several rows is.
_mix_run, _mix_pixels = mixer(4, RUN // 4), mixer(ROWS, 4)


@inlined
def _pick_pixels(line: Any, columns: Any, channels: Any, target: Any) -> None:
    for x in range(len(columns)):
        at = max(columns[x], 0) * channels
        for c in range(channels):
            target[np.uint64(x * channels + c)] = line[np.uint64(at + c)]


@kernel("T:2 i8:1 i8:1 T:1 T:2!")
def pick(source: Any, rows: Any, columns: Any, fill: Any, out: Any) -> None:
    """These rows and columns of `source`. An index of -1 gives the pixel `fill`."""
    channels, filled = len(fill), columns.min() < 0
    for y in range(len(rows)):
        line, target = source[max(rows[y], 0)], out[y]
        if channels == 1:
            _pick_pixels(line, columns, 1, target)
        elif channels == 3:
            _pick_pixels(line, columns, 3, target)
        else:
            _pick_pixels(line, columns, channels, target)
        for x in range(len(columns) if filled or rows[y] < 0 else 0):
            for c in range(channels if rows[y] < 0 or columns[x] < 0 else 0):
                target[x * channels + c] = fill[c]


@inlined
def _filter(x: Any, support: Any) -> Any:
    if x >= support:
        return 0.0
    if support == 1:
        return 1 - x
    if support == 2:
        return (1.5 * x - 2.5) * x * x + 1 if x < 1 else ((2.5 - 0.5 * x) * x - 4) * x + 2
    return 3 * math.sin(math.pi * x) * math.sin(math.pi * x / 3) / (math.pi * x) ** 2 if x else 1.0


@shared
def _weights(start: Any, length: Any, size: Any, wanted: Any, support: Any, end: Any) -> Any:
    """For each wanted place of the result: its first pixel, and the weights from there on."""
    scale = length / size
    stretch = max(scale, 1.0)
    reach, low, high = support * stretch, int(start), min(end, math.ceil(start + length))
    most = int(2 * reach) + 2
    firsts, taps = np.empty(len(wanted), np.int64), np.empty(len(wanted), np.int64)
    weights, step = np.zeros(len(wanted) * most, np.float32), 1 / stretch
    for at in range(len(wanted)):
        centre = start + (max(wanted[at], 0) + 0.5) * scale
        first, stop = max(int(centre - reach + 0.5), low), min(int(centre + reach + 0.5), high)
        firsts[at], taps[at], total = first, stop - first, 0.0
        for k in range(stop - first):
            weight = _filter(abs(first + k + 0.5 - centre) * step, support)
            weights[np.uint64(at * most + k)], total = weight, total + weight
        for k in range(stop - first if total != 1 else 0):
            weights[np.uint64(at * most + k)] /= total
    return firsts, weights, most, taps


@shared
def _down(image: Any, y: Any, weights: Any, own: Any, taps: Any, out: Any) -> None:
    """Mixes the rows from `y` on."""
    flat, count = image.reshape(-1), image.shape[1]
    for run in range(0, count if count >= RUN else 0, RUN):
        x = min(run, count - RUN)  # The last run overlaps the one before it.
        _mix_run(flat, y * count + x, count, 16, weights, own, taps, out, x, 16)
    for x in range(count if count < RUN else 0):
        out[x] = 0
        for k in range(taps):
            out[x] += weights[own + k] * image[y + k, x]


@shared
def _across(lines: Any, starts: Any, step: Any, weights: Any, taps: Any, out: Any) -> None:
    """Mixes the pixels of several rows, which lie end to end in `lines` and in `out`."""
    stride, apart, most = len(lines) // ROWS, len(out) // ROWS, len(weights) // len(starts)
    # A number of taps that is a constant lets the compiler unroll their loop.
    if taps == 2 and step <= 4:
        for x in range(len(starts)):
            _mix_pixels(lines, starts[x], step, stride, weights, x * most, 2, out, x * step, apart)
    elif taps == 3 and step <= 4:
        for x in range(len(starts)):
            _mix_pixels(lines, starts[x], step, stride, weights, x * most, 3, out, x * step, apart)
    elif step <= 4:
        for x in range(len(starts)):
            _mix_pixels(
                lines, starts[x], step, stride, weights, x * most, taps, out, x * step, apart
            )
    else:
        for x in range(len(starts)):
            for c in range(0, step, 4):
                at, to = starts[x] + c, x * step + c
                _mix_pixels(lines, at, step, stride, weights, x * most, taps, out, to, apart)


@inlined
def _ask_ahead(row: Any, pitch: Any, count: Any, rows_left: Any) -> None:
    """A raw image is not in the cache, and the processor does not foresee a crop's next rows."""
    for at in range(0, count + LINE if rows_left > _AHEAD else 0, LINE):
        prefetch(row, _AHEAD * pitch + at)


@shared
def _in_floats(source: Any, channels: Any, down: Any, across: Any, out: Any) -> None:
    (ys, y_weights, y_most, y_taps), (xs, x_weights, _, x_taps) = down, across
    first, taps, pitch, length = xs.min(), x_taps.max(), source.shape[1], out.shape[1]
    count = min((xs.max() + taps) * channels, pitch) - first * channels
    # With room for the taps that have no weight, and for the fourth float of the last pixel.
    stride, apart = count + taps * channels + 4, length + 4
    lines, mixed = np.zeros(ROWS * stride, np.float32), np.empty(ROWS * apart, np.float32)
    low, high, starts, half = ys.min(), (ys + y_taps).max(), (xs - first) * channels, _f(0.5)
    between = np.empty((high - low, length), source.dtype)
    for y0 in range(low, high, ROWS):
        for y in range(y0, min(y0 + ROWS, high)):
            values, line = source[y, first * channels :], lines[(y - y0) * stride :]
            _ask_ahead(values, pitch, count, high - y)
            for at in range(count):
                line[at] = values[at]
        _across(lines, starts, channels, x_weights, taps, mixed)
        for y in range(y0, min(y0 + ROWS, high)):
            store(mixed[(y - y0) * apart :], between[y - low], half)
    for y in range(len(ys)):
        _down(between, ys[y] - low, y_weights, y * y_most, y_taps[y], mixed)
        store(mixed, out[y], half)


@shared
def _fixed(weights: Any, most: Any) -> Any:
    """Each run of `most` still adds up to one, so that a plain colour stays what it is."""
    fixed = np.empty(len(weights), np.int16)
    for first in range(0, len(weights), most):
        total, before = _f(0.5), np.int32(0)
        for at in range(np.uint64(first), np.uint64(first + most)):
            total += weights[at] * _f(ONE)
            fixed[at], before = np.int32(np.floor(total)) - before, np.int32(np.floor(total))
    return fixed


@inlined
def _groups(starts: Any, channels: Any, weights: Any, taps: Any) -> Any:
    """Runs of pixels whose first taps lie in one window of the source.

    For each: its place in a row, that window, and each value's place there and its weights.
    """
    count, most, room = len(starts), len(weights) // len(starts), WINDOW // channels
    places, windows = np.empty(count, np.int64), np.empty(count, np.int64)
    # The lanes that no pixel fills are overwritten by the next run's, whatever they hold.
    orders, spread = np.empty(count * WINDOW, np.uint8), np.empty(count * taps * WINDOW, np.int16)
    group = first = 0
    while first < count:
        stop, low, high = first + 1, starts[first], starts[first]
        while stop < min(count, first + room):
            start = starts[np.uint64(stop)]
            if max(high, start) - min(low, start) + channels > WINDOW:
                break
            stop, low, high = stop + 1, min(low, start), max(high, start)
        places[group], windows[group] = first * channels, low
        for x in range(first, stop):
            lane = (x - first) * channels
            for c in range(channels):
                orders[np.uint64(group * WINDOW + lane + c)] = starts[np.uint64(x)] - low + c
            for k in range(taps):
                weight = weights[np.uint64(x * most + k)]
                for c in range(channels):
                    spread[np.uint64((group * taps + k) * WINDOW + lane + c)] = weight
        group, first = group + 1, stop
    return places[:group], windows[:group], orders, spread


@shared
def _in_fixed_point(source: Any, channels: Any, down: Any, across: Any, out: Any) -> None:
    (ys, y_weights, y_most, y_taps), (xs, x_weights, x_most, x_taps) = down, across
    first, taps, length = xs.min() * channels, x_taps.max(), out.shape[1]
    count = min((xs.max() + taps) * channels, source.shape[1]) - first
    starts, weights = xs * channels - first, _fixed(x_weights, x_most)
    # Here too, constants let the compiler unroll.
    places, windows, orders, spread = (
        _groups(starts, 3, weights, taps)
        if channels == 3
        else _groups(starts, channels, weights, taps)
    )
    # A window may reach past the source's end, so rows are copied to where there is room.
    stride, apart = count + taps * channels + WINDOW, -(-(length + WINDOW) // RUN) * RUN
    lines, low, high = np.zeros(ROWS * stride, np.uint8), ys.min(), (ys + y_taps).max()
    between = np.empty((high - low + ROWS) * apart, np.int16)
    for y0 in range(low, high, ROWS):
        for y in range(y0, min(y0 + ROWS, high)):
            values, line = source[y, first:], lines[(y - y0) * stride :]
            _ask_ahead(values, source.shape[1], count, high - y)
            for at in range(count):
                line[at] = values[at]
        for n in range(len(places)):
            to = (y0 - low) * apart + places[n]
            mix_across(
                lines, windows[n], channels, stride, orders, spread, n, taps, between, to, apart
            )
    # numba compiles this for floats too, though it is never given any.
    flat, weights = out.reshape(-1).view(np.uint8), _fixed(y_weights, y_most)
    for y in range(len(ys)):
        at, own = (ys[y] - low) * apart, y * y_most
        for run in range(0, length, RUN):
            x = min(run, length - RUN)  # The last run overlaps the one before it.
            mix_down(between, at + x, apart, weights, own, y_taps[y], flat, y * length + x)


_quickly = _in_fixed_point if SHUFFLES_BYTES else _in_floats


@kernel("T:2 i8 f8 f8 f8 f8 i8 i8 i8:1 i8:1 i8 bool T:2!")
def resize(
    source: Any,
    channels: Any,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    new_height: Any,
    new_width: Any,
    rows: Any,
    columns: Any,
    support: Any,
    exact: Any,
    out: Any,
) -> None:
    """Resizes a box, with antialiasing, and computes only these rows and columns of the result.

    As Pillow and torch do, it goes across first, and rounds and clips uint8 before it goes down.
    """
    down = _weights(top, height, new_height, rows, support, len(source))
    across = _weights(left, width, new_width, columns, support, source.shape[1] // channels)
    fits = (
        channels <= WINDOW and out.shape[1] >= RUN and max(down[2], across[2]) <= _MOST_FIXED_TAPS
    )
    if whole(source) and fits and not exact:
        _quickly(source, channels, down, across, out)
    else:
        _in_floats(source, channels, down, across, out)
