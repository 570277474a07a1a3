"""Kernels that turn pixels into floats: `pixel * factor + offset`, or `pixel / 255` exactly.

With `streams` they write past the cache. That saves reading the memory first, and suits a batch,
which is too large to stay there.
"""

from typing import Any

import numpy as np

from fmtbench.core.kernel import inlined, kernel
from fmtbench.transforms.cpu.vectors import LINE, end_streaming, prefetch, stream_line

# Factors are repeated for this many pixels, which fills whole vectors.
RUN = 256


@inlined
def _scaled(value: Any, factor: Any, offset: Any, divides: Any) -> Any:
    return np.float32(value) / factor if divides else np.float32(value) * factor + offset


@inlined
def _stream(values: Any, first: Any, out: Any, to: Any) -> None:
    for at in range(0, RUN, LINE // 4):
        stream_line(values, first + at, out, to + at)


@inlined
def _in_lines(out: Any) -> Any:
    """Whether each row begins a cache line."""
    return out.ctypes.data % LINE == 0 and out.shape[-1] * 4 % LINE == 0


@kernel("T:1 i8:1 f4:1 f4:1 bool bool f4:2!")
def interleaved(
    source: Any, starts: Any, factors: Any, offsets: Any, divides: Any, streams: Any, out: Any
) -> None:
    """A row of `out` from each of the `starts`. `factors` and `offsets` are a run that repeats."""
    count, staged = out.shape[1], np.empty(len(factors), np.float32)
    streamed = count - count % len(factors) if streams and _in_lines(out) else 0
    for row in range(len(starts)):
        image, floats = source[starts[row] : starts[row] + count], out[row]
        following = starts[min(row + 1, len(starts) - 1)]
        for first in range(0, count, len(factors)):
            # The processor cannot foresee where the next image lies.
            for at in range(0, len(factors) if following != starts[row] else 0, LINE):
                prefetch(source, following + first + at)
            values = image[first : first + len(factors)]
            target = staged if first < streamed else floats[first:]
            for at in range(len(values)):
                target[at] = _scaled(values[at], factors[at], offsets[at], divides)
            for at in range(0, len(factors) if first < streamed else 0, RUN):
                _stream(staged, at, floats, first + at)
    end_streaming(out)


@kernel("T:2 f4:1 f4:1 bool bool f4:3!")
def planar(source: Any, factors: Any, offsets: Any, divides: Any, streams: Any, out: Any) -> None:
    """From N x (pixels * C) to N x C x pixels."""
    (_, channels, count), staged = out.shape, np.empty(3 * RUN, np.float32)
    streamed = count - count % RUN if streams and channels == 3 and _in_lines(out) else 0
    for n in range(len(source)):
        pixels, floats = source[n], out[n].reshape(-1)
        for first in range(0, streamed, RUN):
            run = pixels[3 * first :]
            for at in range(RUN):
                for c in range(3):
                    staged[c * RUN + at] = _scaled(run[3 * at + c], factors[c], offsets[c], divides)
            for c in range(3):
                _stream(staged, c * RUN, floats, c * count + first)
        if channels == 3:
            red, green, blue = out[n, 0, streamed:], out[n, 1, streamed:], out[n, 2, streamed:]
            (f0, f1, f2), (o0, o1, o2), pixels = factors[:3], offsets[:3], pixels[3 * streamed :]
            for at in range(len(red)):
                red[at] = _scaled(pixels[3 * at], f0, o0, divides)
                green[at] = _scaled(pixels[3 * at + 1], f1, o1, divides)
                blue[at] = _scaled(pixels[3 * at + 2], f2, o2, divides)
        else:
            for c in range(channels):
                plane, own, factor, offset = out[n, c], pixels[c::channels], factors[c], offsets[c]
                for at in range(len(plane)):
                    plane[at] = _scaled(own[at], factor, offset, divides)
    end_streaming(out)


@kernel("T:1 f4:1 f4:1 bool i2:1!")
def interleaved_bfloat16(source: Any, factors: Any, offsets: Any, divides: Any, out: Any) -> None:
    """The upper half of each float, rounded to even. No value may be NaN."""
    for first in range(0, len(source), len(factors)):
        values, target = source[first : first + len(factors)], out[first:]
        for at in range(len(values)):
            bits = np.float32(_scaled(values[at], factors[at], offsets[at], divides)).view(np.int32)
            target[at] = np.int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@kernel("T:1 T:2!")
def planes(source: Any, out: Any) -> None:
    """Three channels apart, with no change of type."""
    red, green, blue = out[0], out[1], out[2]
    for at in range(len(red)):
        red[at], green[at], blue[at] = source[3 * at], source[3 * at + 1], source[3 * at + 2]
