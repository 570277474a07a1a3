"""Kernels that mix a pixel with its neighbours. An image is H x (W * C)."""

from typing import Any

import numpy as np

from fmtbench.core.kernel import inlined, kernel, store, whole

_f = np.float32


@inlined
def _reflected(at: Any, length: Any) -> Any:
    at = abs(at) % max(1, 2 * length - 2)
    return min(at, 2 * length - 2 - at)


@inlined
def _half_bell(radius: Any, sigma: Any) -> Any:
    """From the centre outwards, less the weights that are too small to show."""
    weights = np.empty(radius + 1, np.float32)
    total, shown = -1.0, 1
    for k in range(radius + 1):
        weights[k] = np.exp(-0.5 * (k / sigma) ** 2)
        total, shown = total + 2 * weights[k], k + 1 if weights[k] > 1e-5 else shown
    for k in range(shown):
        weights[k] /= total
    return weights[:shown]


@kernel("T:2 i8 i8 i8 f8 T:2!")
def blur(source: Any, channels: Any, y_radius: Any, x_radius: Any, sigma: Any, out: Any) -> None:
    down, across = _half_bell(y_radius, sigma), _half_bell(x_radius, sigma)
    (height, count), margin = source.shape, (len(across) - 1) * channels
    padded, mixed = np.empty(count + 2 * margin, np.float32), np.empty(count, np.float32)
    line, width = padded[margin : margin + count], count // channels
    for y in range(height):
        middle, weight = source[y], down[0]
        for at in range(count):
            line[at] = weight * _f(middle[at])
        for k in range(1, len(down)):
            above, below = source[_reflected(y - k, height)], source[_reflected(y + k, height)]
            weight = down[k]
            for at in range(count):
                line[at] += weight * (_f(above[at]) + _f(below[at]))
        for k in range(1, len(across)):
            before, after = _reflected(-k, width), _reflected(width - 1 + k, width)
            for c in range(channels):
                padded[margin - k * channels + c] = line[before * channels + c]
                padded[margin + count + (k - 1) * channels + c] = line[after * channels + c]
        weight = across[0]
        for at in range(count):
            mixed[at] = weight * line[at]
        for k in range(1, len(across)):
            left, right = padded[margin - k * channels :], padded[margin + k * channels :]
            weight = across[k]
            for at in range(count):
                mixed[at] += weight * (left[at] + right[at])
        store(mixed, out[y], _f(0.5))


@kernel("T:2 i8 f4 T:2!")
def sharpen(source: Any, channels: Any, factor: Any, out: Any) -> None:
    """Away from a smoothed copy. `out` holds the image already, and its border stays."""
    count = source.shape[1]
    sums, mixed = np.empty(count, np.float32), np.empty(count, np.float32)
    for y in range(1, len(source) - 1):
        above, middle, below = source[y - 1], source[y], source[y + 1]
        for at in range(count):
            sums[at] = _f(above[at]) + _f(middle[at]) + _f(below[at])
        own, centre, right = middle[channels:], sums[channels:], sums[2 * channels :]
        for at in range(len(right)):
            smooth = (sums[at] + centre[at] + right[at] + _f(4) * _f(own[at])) * _f(1 / 13)
            smooth = np.rint(smooth) if whole(source) else smooth
            mixed[at] = smooth + factor * (_f(own[at]) - smooth)
        store(mixed, out[y][channels : count - channels], _f(0))
