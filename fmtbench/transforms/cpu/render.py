"""Carrying out a picture's actions."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from fmtbench.core.columns import Array
from fmtbench.core.ragged import Scattered
from fmtbench.images.encoded import Encoded
from fmtbench.images.geometry import Part
from fmtbench.transforms.actions import Action, Blur, Crop, Erase, Scale, Size, Tone, Warp
from fmtbench.transforms.batching import DECODING, output, tensor_of, timed
from fmtbench.transforms.cpu import filters, floats, warp
from fmtbench.transforms.cpu.cut import Cut
from fmtbench.transforms.cpu.tones import toned
from fmtbench.transforms.picture import Picture

Pass = tuple[str, Cut | Action]
_CACHED_VALUES, _START = 1 << 17, np.zeros(1, np.int64)


def white_of(dtype: np.dtype[Any]) -> int:
    return 255 if dtype == np.uint8 else 65535 if dtype == np.uint16 else 1


def _passes(actions: Sequence[tuple[str, Action]], size: Size, of_mask: bool) -> list[Pass]:
    passes: list[Pass] = []
    cut = None
    for step, action in actions:
        if cut is not None and cut.takes(step, action):
            continue
        if type(action) in (Tone, Blur, Erase) and of_mask:
            continue
        size = cut.shape if cut else size
        cut = None if type(action) in (Tone, Blur, Erase, Warp) else Cut(size, of_mask)
        passes.append((step, cut or action))
        if cut is not None:
            cut.takes(step, action)
    return passes


def _needs(picture: Picture, passes: list[Pass]) -> Part:
    first = passes[0][1] if passes else None
    return first.needs() if isinstance(first, Cut) else Part((0, 0, *picture.whole), 1)


def passes_of(picture: Picture) -> list[Pass]:
    return _passes(picture.actions, picture.whole, False)


def announce(picture: Picture) -> None:
    """Before any of several views is rendered, so that one decoding serves them all."""
    if isinstance(picture.source, Encoded):
        picture.source.expect(_needs(picture, passes_of(picture)))


def narrow(passes: list[Pass], size: Size, reduction: int) -> Crop:
    """The part of the source that they read, which is what they must then be given."""
    first = passes[0][1] if passes else None
    return first.within(reduction) if isinstance(first, Cut) else Crop(0, 0, *size)


def window(picture: Picture, passes: list[Pass]) -> tuple[Array, int]:
    """The pixels to which `narrow` confines them, and by how much those have been shrunk."""
    source, reduction = picture.source, 1
    if isinstance(source, Encoded):
        source, reduction = timed(DECODING, None, source.pixels, _needs(picture, passes))
    top, left, height, width = narrow(passes, picture.whole, reduction)
    if not isinstance(source, Image.Image):
        return source[top : top + height, left : left + width], reduction
    if (height, width) != picture.whole:
        source = source.crop((left, top, left + width, top + height))
    return np.atleast_3d(np.asarray(source)), 1


def pixels(picture: Picture, out: Array | None = None) -> Array:
    """H x W x C, before any floats. It may be the source itself, unless `out` is given."""
    source, reduction, passes = picture.source, 1, passes_of(picture)
    if isinstance(source, Encoded):
        source, reduction = timed(DECODING, None, source.pixels, _needs(picture, passes))
    elif isinstance(source, Image.Image):
        source, reduction = window(picture, passes)
    return through(passes, source, reduction, False, out)


def masks(picture: Picture) -> list[Array]:
    """New arrays, of H x W x C."""
    passes = _passes(picture.actions, picture.whole, True) if picture.masks else []
    return [through(passes, mask, 1, True) if passes else mask.copy() for mask in picture.masks]


def through(
    passes: Sequence[Pass],
    image: Array,
    reduction: int,
    of_mask: bool = False,
    out: Array | None = None,
) -> Array:
    image = source = np.ascontiguousarray(image)
    for number, (step, work) in enumerate(passes, 1):
        if isinstance(work, Cut):
            name, target = (
                " + ".join(dict.fromkeys(work.steps)),
                out if number == len(passes) else None,
            )
            image = timed(name, None, _cut, work, image, reduction, target)
        elif isinstance(work, Warp):
            image = timed(step, None, _warped, image, work, of_mask)
        else:
            image = timed(step, None, _changed, image.copy() if image is source else image, work)
        reduction = 1
    if out is None or image is out:
        return image
    out[...] = image
    return out


def _floated(image: Array) -> Array:
    """Kernels that compute take uint8 or float32."""
    return image if image.dtype == np.uint8 else image.astype(np.float32, copy=False)


def _restored(image: Array, dtype: np.dtype[Any]) -> Array:
    if image.dtype != dtype and dtype.kind != "f":
        image = np.rint(image)
        # Bicubic overshoots.
        image = image if dtype.kind == "b" else image.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return image.astype(dtype, copy=False)


def _cut(cut: Cut, image: Array, reduction: int, out: Array | None) -> Array:
    if image.dtype == np.uint8 or not cut.blends:
        return cut(image, reduction, out)
    return _restored(cut(_floated(image), reduction, None), image.dtype)


def _warped(image: Array, action: Warp, of_mask: bool) -> Array:
    matrix, pillow = np.array(action.matrix, np.float64), action.pillow and not of_mask
    fill = np.empty(image.shape[2], image.dtype)
    fill[:] = action.fill.mask if of_mask else action.fill.image or 0
    if of_mask or action.filter.startswith("nearest"):
        out = np.empty_like(image)
        warp.nearest(image.view(np.uint8), matrix, pillow, fill.view(np.uint8), out.view(np.uint8))
        return out
    out, fades = np.empty_like(source := _floated(image)), not pillow and bool(action.fill.image)
    warp.smooth(source, matrix, action.filter == "bicubic", pillow, fades, fill.astype("f4"), out)
    return _restored(out, image.dtype)


def _changed(image: Array, action: Tone | Blur | Erase) -> Array:
    """It may work in place."""
    if isinstance(action, Erase):
        _erase(image.transpose(2, 0, 1), action)
        return image
    source, white = _floated(image), white_of(image.dtype)
    if isinstance(action, Blur):
        out, rows = np.empty_like(source), (len(image), -1)
        filters.blur(
            source.reshape(rows), image.shape[2], *action.radii, action.sigma, out.reshape(rows)
        )
        return _restored(out, image.dtype)
    if image.dtype == np.uint8:
        return toned(image, action)
    return _restored(toned(source / np.float32(white), action) * white, image.dtype)


def _erase(planes: Any, erase: Erase) -> None:
    top, left, height, width = erase.box
    values = torch.from_numpy(erase.values) if torch.is_tensor(planes) else erase.values
    planes[:, top : top + height, left : left + width] = values


def tensor(picture: Picture, channels_last: bool, final: bool) -> torch.Tensor:
    """C x H x W. With `final`, it goes into the batch that is being made, if there is one."""
    (height, width), channels, scale = picture.size, picture.channels, picture.scale
    shape = (height, width, channels) if channels_last else (channels, height, width)
    dtype = scale.dtype if scale else _torch_type(picture.dtype)
    out = output(shape, dtype, final)
    result = tensor_of(out.transpose(2, 0, 1) if channels_last else out, dtype)
    if scale is not None:
        # Memory that is not its own is a row of the batch.
        images, streams = pixels(picture)[None], not out.flags.owndata
        timed(picture.scaled_by, None, scale_into, images, scale, out[None], channels_last, streams)
        for erase in picture.erased:
            _erase(result, erase)
    elif channels_last or channels == 1:
        pixels(picture, out.reshape(height, width, channels))
    elif channels == 3 and dtype == torch.uint8:
        floats.planes(pixels(picture).reshape(-1), out.reshape(3, -1))
    else:
        out[...] = pixels(picture).transpose(2, 0, 1)
    return result


@cache
def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    """numpy takes microseconds to spell a name."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def scale_into(images: Array, scale: Scale, out: Array, channels_last: bool, streams: bool) -> None:
    """From N x H x W x C. `out` has that shape too, or N x C x H x W. See `floats`."""
    count, channels, source = len(images), images.shape[3], _floated(images)
    how = *affine(scale.mean, scale.std, white_of(images.dtype), channels), not scale.mean
    if scale.dtype == torch.bfloat16 and channels_last and images.dtype == np.uint8:
        floats.interleaved_bfloat16(source.reshape(-1), *how, out.reshape(-1))
    elif scale.dtype != torch.float32:
        _through_singles(images, scale, out, channels_last)
    elif channels_last or channels == 1:
        floats.interleaved(source.reshape(-1), _START, *how, streams, out.reshape(1, -1))
    else:
        floats.planar(source.reshape(count, -1), *how, streams, out.reshape(count, channels, -1))


def _through_singles(images: Array, scale: Scale, out: Array, channels_last: bool) -> None:
    """A few images at a time, so that their floats stay in the processor's cache."""
    step = max(1, _CACHED_VALUES // max(1, math.prod(out.shape[1:])))
    singles = np.empty((min(step, len(out)), *out.shape[1:]), np.float32)
    for first in range(0, len(out), step):
        part, exact = images[first : first + step], scale._replace(dtype=torch.float32)
        scale_into(part, exact, singles[: len(part)], channels_last, streams=False)
        target = tensor_of(out[first : first + step], scale.dtype)
        target.copy_(torch.from_numpy(singles[: len(part)]))


def scale_scattered(images: Scattered, scale: Scale, out: Array) -> None:
    """Into N x H x W x C of float32."""
    factors, offsets = affine(scale.mean, scale.std, 255, images.shape[2])
    starts, rows = images.offsets.astype(np.int64), out.reshape(len(out), -1)
    floats.interleaved(images.data, starts, factors, offsets, not scale.mean, True, rows)


@lru_cache(64)
def affine(
    mean: tuple[float, ...], std: tuple[float, ...], white: int, channels: int
) -> tuple[Array, Array]:
    """Each repeated over a run of pixels. With no mean, the factor is one to divide by."""
    both = np.empty((2, floats.RUN, channels), np.float32)
    both[0], both[1] = (1 / (white * np.array(std)), -np.array(mean) / std) if mean else (white, 0)
    return both[0].reshape(-1), both[1].reshape(-1)
