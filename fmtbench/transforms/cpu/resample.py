"""Kernels that choose or blend pixels along each axis. An image is H x (W * C)."""

import math
from typing import Any

import numpy as np

from fmtbench.transforms.cpu.kernel import inlined, kernel, mixer, shared, store, whole

# The filters, by how many pixels each reaches.
SUPPORTS = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
_ROWS, _RUN = 4, 64
# Down, a run of a row is mixed at a time. Across, a pixel of each of several rows is.
_mix_run, _mix_pixels = mixer(4, _RUN // 4), mixer(_ROWS, 4)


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
    weights = np.zeros(len(wanted) * most, np.float32)
    for at in range(len(wanted)):
        centre = start + (max(wanted[at], 0) + 0.5) * scale
        first, stop = max(int(centre - reach + 0.5), low), min(int(centre + reach + 0.5), high)
        firsts[at], taps[at], total = first, stop - first, 0.0
        for k in range(stop - first):
            weight = _filter(abs(first + k + 0.5 - centre) / stretch, support)
            weights[at * most + k], total = weight, total + weight
        for k in range(stop - first):
            weights[at * most + k] /= total
    return firsts, weights, most, taps


@shared
def _down(
    flat: Any, at: Any, pitch: Any, count: Any, weights: Any, own: Any, taps: Any, out: Any, to: Any
) -> None:
    """Mixes `count` values of the rows from `at` on."""
    for run in range(0, count if count >= _RUN else 0, _RUN):
        x = min(run, count - _RUN)  # The last run overlaps the one before it.
        _mix_run(flat, at + x, pitch, 16, weights, own, taps, out, to + x, 16)
    for x in range(count if count < _RUN else 0):
        out[to + x] = 0
        for k in range(taps):
            out[to + x] += weights[own + k] * flat[at + x + k * pitch]


@shared
def _across(lines: Any, starts: Any, step: Any, weights: Any, taps: Any, out: Any) -> None:
    """Mixes the pixels of several rows, which lie end to end in `lines` and in `out`."""
    stride, apart, most = len(lines) // _ROWS, len(out) // _ROWS, len(weights) // len(starts)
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
    """Resizes a box, with antialiasing, and computes only these rows and columns of the result."""
    ys, down, y_most, y_taps = _weights(top, height, new_height, rows, support, len(source))
    wide = source.shape[1] // channels
    xs, across, _, x_taps = _weights(left, width, new_width, columns, support, wide)
    first, taps, length = xs.min(), x_taps.max(), out.shape[1]
    count = (min(xs.max() + taps, wide) - first) * channels
    # With room for the taps that have no weight, and for the fourth float of the last pixel.
    stride, apart = count + taps * channels + 4, length + 4
    lines, mixed = np.zeros(_ROWS * stride, np.float32), np.empty(_ROWS * apart, np.float32)
    flat, pitch = source.reshape(-1)[first * channels :], source.shape[1]
    starts, half = (xs - first) * channels, np.float32(0.5)
    if (support == 1 and not exact) or not whole(source):
        # Down first, since that works on whole rows, and leaves fewer for the slower pass.
        for y0 in range(0, len(rows), _ROWS):
            for y in range(y0, min(y0 + _ROWS, len(rows))):
                at, to = ys[y] * pitch, (y - y0) * stride
                _down(flat, at, pitch, count, down, y * y_most, y_taps[y], lines, to)
            _across(lines, starts, channels, across, taps, mixed)
            for y in range(y0, min(y0 + _ROWS, len(rows))):
                store(mixed[(y - y0) * apart :], out[y], half)
        return
    # Pillow and torch go across first, and round and clip before they go down.
    low, high, one = ys.min(), (ys + y_taps).max(), np.ones(1, np.float32)
    between = np.empty((high - low, length), source.dtype)
    for y0 in range(low, high, _ROWS):
        for y in range(y0, min(y0 + _ROWS, high)):
            _down(
                flat,
                y * pitch,
                pitch,
                count,
                one,
                np.int64(0),
                np.int64(1),
                lines,
                (y - y0) * stride,
            )
        _across(lines, starts, channels, across, taps, mixed)
        for y in range(y0, min(y0 + _ROWS, high)):
            store(mixed[(y - y0) * apart :], between[y - low], half)
    levels = between.reshape(-1)
    for y in range(len(rows)):
        _down(
            levels,
            (ys[y] - low) * length,
            length,
            length,
            down,
            y * y_most,
            y_taps[y],
            mixed,
            np.int64(0),
        )
        store(mixed, out[y], half)
