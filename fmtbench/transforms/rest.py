"""Where a picture's program is cut: what a worker does now, and the rest, for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from fmtbench.core.columns import Array
from fmtbench.images.encoded import Encoded
from fmtbench.transforms import cpu
from fmtbench.transforms.actions import Crop, Erase, Scale
from fmtbench.transforms.batching import Deferral, output
from fmtbench.transforms.cuda import layout
from fmtbench.transforms.picture import TENSOR, Picture

if TYPE_CHECKING:
    from fmtbench.transforms.cpu.render import Pass

# A JPEG of more pixels is decoded by the CPU, which can do so at a smaller scale.
HUGE = 16 << 20
# A worker makes the first pass over more decoded bytes than this, and sends what that leaves.
_MOST_SENT = 2 << 20
# For a pass's tables and numbers, and for rounding up what it is given.
_OVERHEAD = 8 << 10


@dataclass(slots=True)
class Rest:
    """What is still to be done to one image."""

    # The first pass reads the `window` of a file's pixels. An array is cut to it already.
    source: Array | Encoded
    window: Crop
    reduction: int
    passes: Sequence["Pass"]
    scale: Scale | None
    erased: Sequence[Erase]
    # At most this much of an arena is needed.
    need: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.scale.dtype if self.scale else torch.uint8

    def on_the_cpu(self, channels_last: bool) -> torch.Tensor:
        source, (top, left, height, width) = self.source, self.window
        if isinstance(source, Encoded):
            source = source.whole()[top : top + height, left : left + width]
        picture = Picture(cpu.render.through(self.passes, source, self.reduction), TENSOR)
        picture.scale, picture.erased = self.scale, [*self.erased]
        return cpu.render.tensor(picture, channels_last, final=False)


def rest_of(picture: Picture, deferral: Deferral) -> Rest | None:
    """None leaves all of it to the CPU."""
    if picture.dtype != np.uint8:
        return None
    if not deferral.pixels:
        return picture.scale and _after_all_passes(picture, final=True)
    dtype = picture.scale.dtype if picture.scale else torch.uint8
    if picture.channels not in (1, 3) or dtype not in layout.TYPES:
        return None
    most = layout.ARENA_BYTES - layout.ARENA_BYTES // 16
    rest = _with_need(_before_the_passes(picture, deferral))
    if rest.need > most:
        rest = _with_need(_after_all_passes(picture, final=False))
    return rest if rest.need <= most else None


def _after_all_passes(picture: Picture, final: bool) -> Rest:
    pixels = cpu.render.pixels(
        picture, output((*picture.size, picture.channels), torch.uint8, final)
    )
    return Rest(pixels, Crop(0, 0, *picture.size), 1, (), picture.scale, picture.erased)


def _before_the_passes(picture: Picture, deferral: Deferral) -> Rest:
    source, passes = picture.source, cpu.render.passes_of(picture)
    takes = deferral.decoding and isinstance(source, Encoded) and math.prod(picture.whole) <= HUGE
    if takes and isinstance(source, Encoded) and source.file is not None:
        window = cpu.render.narrow(passes, picture.whole, 1)
        return Rest(source, window, 1, passes, picture.scale, picture.erased)
    pixels, reduction = cpu.render.window(picture, passes)
    if deferral.resident is None or not np.may_share_memory(pixels, deferral.resident):
        # A copy of its own, since the source is large, or may be changed before the batch is made.
        first = passes[: pixels.nbytes > _MOST_SENT]
        if first:
            pixels, reduction = cpu.render.through(first, pixels, reduction), 1
        pixels, passes = pixels if first else pixels.copy(), passes[len(first) :]
    return Rest(
        pixels, Crop(0, 0, *pixels.shape[:2]), reduction, passes, picture.scale, picture.erased
    )


def _with_need(rest: Rest) -> Rest:
    need, size = math.prod(rest.source.shape) + _OVERHEAD, rest.window[2:]
    for _, work in rest.passes:
        size = getattr(work, "shape", size)
        # A blur takes three images' room, and what erases, one of floats and a copy.
        images = 5 if type(work) is Erase else 3
        need += images * 3 * math.prod(size) + 4 * sum(size) + _OVERHEAD
    rest.need = need + sum(4 * erase.values.size + _OVERHEAD for erase in rest.erased)
    return rest
