"""Kernels that change each pixel by itself. An image is flat, and is changed in place.

Floats run from 0 to 1. uint8 is rounded down after each change, as Pillow and torchvision do it.
"""

from typing import Any

import numpy as np

from fmtbench.core.kernel import inlined, kernel, whole

_f = np.float32


# Helpers take no arrays, since counting their references would keep a loop from vectorising.
@inlined
def _clipped(value: Any, is_whole: Any) -> Any:
    return min(max(value, _f(0)), _f(255) if is_whole else _f(1))


@inlined
def _gray(red: Any, green: Any, blue: Any, pillow: Any, is_whole: Any) -> Any:
    if pillow:  # Its whole numbers, which float32 holds exactly.
        gray = red * _f(19595) + green * _f(38470) + blue * _f(7471) + _f(32768)
        return np.floor(gray * _f(2**-16))
    gray = red * _f(0.2989) + green * _f(0.587) + blue * _f(0.114)
    return np.floor(gray) if is_whole else gray


@kernel("T:1! f4 f4")
def blend(image: Any, factor: Any, rest: Any) -> None:
    """Away from the value `rest`, or with a factor under 1, towards it."""
    is_whole = whole(image)
    for at in range(len(image)):
        image[at] = _clipped(rest + factor * (_f(image[at]) - rest), is_whole)


@kernel("T:1 bool")
def mean_gray(image: Any, pillow: Any) -> Any:
    total, is_whole = 0.0, whole(image)
    # In runs, within which a float32 sum of whole numbers is exact.
    for first in range(0, len(image), 3 << 14):
        run, partial = image[first : first + (3 << 14)], _f(0)
        for at in range(len(run) // 3):
            red, green, blue = _f(run[3 * at]), _f(run[3 * at + 1]), _f(run[3 * at + 2])
            partial += _gray(red, green, blue, pillow, is_whole)
        total += float(partial)
    return 3 * total / len(image)


@kernel("T:1! f4 bool")
def saturate(image: Any, factor: Any, pillow: Any) -> None:
    is_whole = whole(image)
    for at in range(len(image) // 3):
        red, green, blue = _f(image[3 * at]), _f(image[3 * at + 1]), _f(image[3 * at + 2])
        gray = _gray(red, green, blue, pillow, is_whole)
        image[3 * at] = _clipped(gray + factor * (red - gray), is_whole)
        image[3 * at + 1] = _clipped(gray + factor * (green - gray), is_whole)
        image[3 * at + 2] = _clipped(gray + factor * (blue - gray), is_whole)


@inlined
def _channel(sixths: Any, start: Any, most: Any, chroma: Any) -> Any:
    place = sixths + _f(start)
    place = place - _f(6) if place >= _f(6) else place
    return most - chroma * max(min(min(place, _f(4) - place), _f(1)), _f(0))


@kernel("T:1! f4 bool")
def turn_hue(image: Any, turn: Any, pillow: Any) -> None:
    """Pillow goes through HSV of 8 bits, whose rounding shows in strong colours."""
    is_whole = whole(image)
    steps, bias = np.trunc(turn * _f(255)), _f(0.5 if pillow else 0.001) * _f(is_whole)
    steps = steps + _f(256) if steps < 0 else steps
    for at in range(len(image) // 3):
        red, green, blue = _f(image[3 * at]), _f(image[3 * at + 1]), _f(image[3 * at + 2])
        most = max(red, max(green, blue))
        chroma = most - min(red, min(green, blue))
        side = blue - red + _f(2) * chroma if green == most else red - green + _f(4) * chroma
        side = green - blue if red == most else side
        hue = side / (_f(6) * max(chroma, _f(1e-12)))
        if pillow:
            hue = np.floor((hue - np.floor(hue)) * _f(255) + _f(1e-4)) + steps
            hue = (hue - _f(256) if hue > _f(255) else hue) * _f(1 / 255)
            chroma = np.floor(chroma * _f(255) / max(most, _f(1))) * most * _f(1 / 255)
        else:
            hue += turn
        sixths = (hue - np.floor(hue)) * _f(6)
        image[3 * at] = _clipped(_channel(sixths, 5, most, chroma) + bias, is_whole)
        image[3 * at + 1] = _clipped(_channel(sixths, 3, most, chroma) + bias, is_whole)
        image[3 * at + 2] = _clipped(_channel(sixths, 1, most, chroma) + bias, is_whole)


@kernel("T:1 i8:2!")
def count_levels(image: Any, counts: Any) -> None:
    """Adds to a histogram for each of 1 or 3 channels."""
    if len(counts) == 1:
        for at in range(len(image)):
            counts[0, image[at]] += 1
    else:
        for at in range(len(image) // 3):
            for c in range(3):
                counts[c, image[3 * at + c]] += 1


@kernel("T:1! T:2")
def look_up(image: Any, tables: Any) -> None:
    """Through one table, or one for each of 3 channels."""
    if len(tables) == 1:
        for at in range(len(image)):
            image[at] = tables[0, image[at]]
    else:
        for at in range(len(image) // 3):
            for c in range(3):
                image[3 * at + c] = tables[c, image[3 * at + c]]
