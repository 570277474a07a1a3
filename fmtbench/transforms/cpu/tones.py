"""Each change of colour, by its name. All work in place on H x W x C, of 1 or 3 channels."""

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.transforms.actions import Tone
from fmtbench.transforms.cpu import colour, filters

_LEVELS = np.arange(256)
# Their tables come from the image's own histogram.
BY_COUNTS = ("autocontrast", "equalize")


def toned(image: Array, tone: Tone) -> Array:
    (name, amount, pillow), flat, channels = tone, image.reshape(-1), image.shape[2]
    if name == "brightness":
        colour.blend(flat, amount, 0)
    elif name == "contrast":
        mean = colour.mean_gray(flat, pillow) if channels == 3 else flat.mean()
        colour.blend(flat, amount, int(mean + 0.5) if pillow else mean)
    elif name in ("saturation", "hue"):
        if channels == 3:
            (colour.saturate if name == "saturation" else colour.turn_hue)(flat, amount, pillow)
    elif name == "gray":
        if channels == 3:
            colour.saturate(flat, 0, pillow)
        return image if channels == amount else image[..., :1].repeat(int(amount), 2)
    elif name == "sharpness":
        rows = image.reshape(len(image), -1)
        filters.sharpen(rows.copy(), channels, amount, rows)
    else:
        colour.look_up(flat, np.atleast_2d(_table(name, amount, image)).astype(np.uint8))
    return image


def fixed_table(name: str, amount: float) -> Array:
    if name == "invert":
        return 255 - _LEVELS
    if name == "solarize":
        return np.where(amount > _LEVELS, _LEVELS, 255 - _LEVELS)
    if name == "solarize_add":
        return np.where(_LEVELS < 128, np.minimum(_LEVELS + int(amount), 255), _LEVELS)
    assert name == "posterize"
    return _LEVELS & -(1 << 8 - min(max(int(amount), 0), 8))


def _table(name: str, amount: float, image: Array) -> Array:
    if name not in BY_COUNTS:
        return fixed_table(name, amount)
    counts = np.zeros((image.shape[2], 256), np.int64)
    colour.count_levels(image.reshape(-1), counts)
    return np.stack([*map(_stretched if name == "autocontrast" else _equalized, counts)])


def _stretched(counts: Array) -> Array:
    low, high = np.flatnonzero(counts)[[0, -1]]
    levels: Array = np.clip((_LEVELS - low) * (255 / max(1, high - low)), 0, 255)
    return levels if high > low else _LEVELS


def _equalized(counts: Array) -> Array:
    below = np.cumsum(counts) - counts
    step = below[np.flatnonzero(counts)[-1]] // 255
    levels: Array = np.minimum((below + step // 2) // max(1, step), 255)
    return levels if step else _LEVELS
