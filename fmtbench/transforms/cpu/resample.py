"""Kernels that choose or blend pixels along each axis. An image is H x (W * C)."""

import math
from typing import Any

import numpy as np

from fmtbench.transforms.cpu.kernel import inlined, kernel, mixer, store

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


@inlined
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


@inlined
def _mix_line(
    lines: Any, starts: Any, step: Any, stride: Any, weights: Any, most: Any, taps: Any, out: Any, apart: Any
) -> None:
    for x in range(len(starts)):
        _mix_pixels(lines, starts[x], step, stride, weights, x * most, taps, out, x * step, apart)


@kernel("T:2 i8 f8 f8 f8 f8 i8 i8 i8:1 i8:1 i8 T:2!")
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
    out: Any,
) -> None:
    """Resizes a box, with antialiasing, and computes only these rows and columns of the result."""
    ys, down, y_most, y_taps = _weights(top, height, new_height, rows, support, len(source))
    wide = source.shape[1] // channels
    xs, across, x_most, x_taps = _weights(left, width, new_width, columns, support, wide)
    first, taps = xs.min(), x_taps.max()
    count = (min(xs.max() + taps, wide) - first) * channels
    # With room for the taps that have no weight, and for the fourth float of the last pixel.
    stride, apart = count + taps * channels + 4, out.shape[1] + 4
    lines, mixed = np.zeros(_ROWS * stride, np.float32), np.empty(_ROWS * apart, np.float32)
    flat, pitch, starts = source.reshape(-1), source.shape[1], (xs - first) * channels
    # Down first, since that works on whole rows, and leaves fewer for the slower pass.
    for y0 in range(0, len(rows), _ROWS):
        for y in range(y0, min(y0 + _ROWS, len(rows))):
            at, to, own = ys[y] * pitch + first * channels, (y - y0) * stride, y * y_most
            for run in range(0, count if count >= _RUN else 0, _RUN):
                x = min(run, count - _RUN)  # The last run overlaps the one before it.
                _mix_run(flat, at + x, pitch, 16, down, own, y_taps[y], lines, to + x, 16)
            for x in range(count if count < _RUN else 0):
                lines[to + x] = 0
                for k in range(y_taps[y]):
                    lines[to + x] += down[own + k] * flat[at + x + k * pitch]
        # A number of taps that is a constant lets the compiler unroll their loop.
        if channels > 4 or taps > 4:
            for x in range(len(starts)):
                for c in range(0, channels, 4):
                    at, to, own = starts[x] + c, x * channels + c, x * x_most
                    _mix_pixels(lines, at, channels, stride, across, own, taps, mixed, to, apart)
        elif taps == 2:
            _mix_line(lines, starts, channels, stride, across, x_most, 2, mixed, apart)
        elif taps == 3:
            _mix_line(lines, starts, channels, stride, across, x_most, 3, mixed, apart)
        else:
            _mix_line(lines, starts, channels, stride, across, x_most, taps, mixed, apart)
        for y in range(y0, min(y0 + _ROWS, len(rows))):
            store(mixed[(y - y0) * apart :], out[y], np.float32(0.5))
