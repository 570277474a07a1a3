"""Kernels that turn pixels into floats: `pixel * factor + offset`, or `pixel / 255` exactly."""

from typing import Any

import numpy as np

from fmtbench.transforms.cpu.kernel import inlined, kernel

# Factors are repeated for this many pixels, which fills whole vectors.
RUN = 256


@inlined
def _scaled(value: Any, factor: Any, offset: Any, divides: Any) -> Any:
    return np.float32(value) / factor if divides else np.float32(value) * factor + offset


@kernel("T:1 i8:1 f4:1 f4:1 bool f4:2!")
def interleaved(
    source: Any, starts: Any, factors: Any, offsets: Any, divides: Any, out: Any
) -> None:
    """A row of `out` from each of the `starts`. `factors` and `offsets` are a run that repeats."""
    for row in range(len(starts)):
        image, floats = source[starts[row] : starts[row] + out.shape[1]], out[row]
        for first in range(0, len(image), len(factors)):
            values, target = image[first : first + len(factors)], floats[first:]
            for at in range(len(values)):
                target[at] = _scaled(values[at], factors[at], offsets[at], divides)


@kernel("T:2 f4:1 f4:1 bool f4:3!")
def planar(source: Any, factors: Any, offsets: Any, divides: Any, out: Any) -> None:
    """From N x (pixels * C) to N x C x pixels."""
    channels = out.shape[1]
    for n in range(len(source)):
        pixels = source[n]
        if channels == 3:
            red, green, blue = out[n, 0], out[n, 1], out[n, 2]
            (f0, f1, f2), (o0, o1, o2) = factors[:3], offsets[:3]
            for at in range(len(red)):
                red[at] = _scaled(pixels[3 * at], f0, o0, divides)
                green[at] = _scaled(pixels[3 * at + 1], f1, o1, divides)
                blue[at] = _scaled(pixels[3 * at + 2], f2, o2, divides)
        else:
            for c in range(channels):
                plane, own, factor, offset = out[n, c], pixels[c::channels], factors[c], offsets[c]
                for at in range(len(plane)):
                    plane[at] = _scaled(own[at], factor, offset, divides)


@kernel("T:1 T:2!")
def planes(source: Any, out: Any) -> None:
    """Three channels apart, with no change of type."""
    red, green, blue = out[0], out[1], out[2]
    for at in range(len(red)):
        red[at], green[at], blue[at] = source[3 * at], source[3 * at + 1], source[3 * at + 2]
