"""Kernels for affine maps. `m` takes a point of the result to one of the source, in pixels."""

import math
from typing import Any

import numpy as np

from fmtbench.core.kernel import inlined, kernel, store
from fmtbench.transforms.cpu.vectors import mixer

_f = np.float32
# Around the source, so that no tap needs a check.
_MARGIN = 2
_mix_1, _mix_2, _mix_4 = mixer(1, 4), mixer(2, 4), mixer(4, 4)


@inlined
def _fixed(value: Any) -> Any:
    return math.floor(value * 65536 + 0.5)


@kernel("T:3 f8:1 bool T:1 T:3!")
def nearest(source: Any, m: Any, pillow: Any, fill: Any, out: Any) -> None:
    """Pillow steps in fixed point, and torch rounds a half to the even pixel."""
    height, width, channels = source.shape
    x0, y0 = m[2] + (m[0] + m[1]) / 2, m[5] + (m[3] + m[4]) / 2
    xs, ys = np.empty(out.shape[1], np.int64), np.empty(out.shape[1], np.int64)
    flat = source.reshape(-1)
    for y in range(len(out)):
        if pillow and (m[1] != 0 or m[3] != 0):
            left, top = _fixed(x0) + y * _fixed(m[1]), _fixed(y0) + y * _fixed(m[4])
            across, down = _fixed(m[0]), _fixed(m[3])
            for x in range(len(xs)):
                xs[x], ys[x] = (left + x * across) >> 16, (top + x * down) >> 16
        else:
            for x in range(len(xs)):
                u, v = x0 + y * m[1] + x * m[0], y0 + y * m[4] + x * m[3]
                xs[x] = np.floor(u) if pillow else np.rint(u - 0.5)
                ys[x] = np.floor(v) if pillow else np.rint(v - 0.5)
        target = out[y].reshape(-1)
        for x in range(len(xs)):
            at, to = np.uint64((ys[x] * width + xs[x]) * channels), np.uint64(x * channels)
            inside = np.uint64(xs[x]) < np.uint64(width) and np.uint64(ys[x]) < np.uint64(height)
            if channels == 3:
                for c in range(3):
                    target[to + np.uint64(c)] = flat[at + np.uint64(c)] if inside else fill[c]
            else:
                for c in range(channels):
                    target[to + np.uint64(c)] = flat[at + np.uint64(c)] if inside else fill[c]


@inlined
def _bordered(source: Any, repeats: Any) -> Any:
    """As flat floats, with a margin of its edge pixels or of zeros."""
    height, width, channels = source.shape
    stride, margin = (width + 2 * _MARGIN) * channels, _MARGIN * channels
    floats = np.zeros((height + 2 * _MARGIN) * stride + 4, np.float32)
    for y in range(-_MARGIN if repeats else 0, height + _MARGIN if repeats else height):
        line, target = (
            source[min(max(y, 0), height - 1)].reshape(-1),
            floats[(y + _MARGIN) * stride :],
        )
        inner = target[margin:]
        for at in range(len(line)):
            inner[at] = line[at]
        for at in range(margin if repeats else 0):
            target[at] = line[at % channels]
            inner[len(line) + at] = line[len(line) - channels + at % channels]
    return floats, stride


@inlined
def _taps(d: Any, cubic: Any) -> Any:
    """The weights of the pixels around a point that is `d` past one of them."""
    if not cubic:
        return _f(1) - d, d, _f(0), _f(0)
    before, after = ((_f(2) - d) * d - _f(1)) * d, (d - _f(1)) * d * d
    return before, (d - _f(2)) * d * d + _f(1), ((_f(1) - d) * d + _f(1)) * d, after


@kernel("T:3 f8:1 bool bool bool f4:1 T:3!")
def smooth(source: Any, m: Any, cubic: Any, pillow: Any, fades: Any, fill: Any, out: Any) -> None:
    """Pillow's edge is sharp. torch's blends with black, and if it `fades`, then with `fill`."""
    height, width, channels = source.shape
    floats, stride = _bordered(source, pillow)
    across, down, rows = np.empty(4, np.float32), np.empty(4, np.float32), np.zeros(16, np.float32)
    line = np.empty(out.shape[1] * channels + 4, np.float32)
    reach = 0.0 if pillow else 0.5
    for y in range(len(out)):
        for x in range(out.shape[1]):
            u = m[0] * (x + 0.5) + m[1] * (y + 0.5) + m[2]
            v = m[3] * (x + 0.5) + m[4] * (y + 0.5) + m[5]
            to = x * channels
            if not (-reach <= u < width + reach and -reach <= v < height + reach):
                for c in range(channels):
                    line[to + c] = fill[c]
                continue
            left, top = int(u + _MARGIN - 0.5), int(v + _MARGIN - 0.5)
            across[0], across[1], across[2], across[3] = _taps(_f(u + _MARGIN - 0.5 - left), cubic)
            down[0], down[1], down[2], down[3] = _taps(_f(v + _MARGIN - 0.5 - top), cubic)
            for c in range(0, channels, 4):
                at = top * stride + left * channels + c
                if cubic:
                    _mix_4(
                        floats, at - stride - channels, channels, stride, across, 0, 4, rows, 0, 4
                    )
                    _mix_1(rows, 0, 4, 0, down, 0, 4, line, to + c, 0)
                else:
                    _mix_2(floats, at, channels, stride, across, 0, 2, rows, 0, 4)
                    _mix_1(rows, 0, 4, 0, down, 0, 2, line, to + c, 0)
            if fades:
                covered = min(u + 0.5, width + 0.5 - u, 1.0) * min(v + 0.5, height + 0.5 - v, 1.0)
                for c in range(channels if covered < 1 else 0):
                    line[to + c] = fill[c] + _f(covered) * (line[to + c] - fill[c])
        store(line, out[y].reshape(-1), _f(0 if pillow else 0.5))
