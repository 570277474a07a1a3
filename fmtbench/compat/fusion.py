"""A torchvision transform, run on a whole batch with its known steps fused."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from fmtbench.compat.recognition import stages_of
from fmtbench.compat.stages import (
    PILLOW,
    Conversion,
    Geometry,
    Pixels,
    Scaling,
    Stage,
    Step,
    as_object,
    in_form,
)
from fmtbench.core import buffers
from fmtbench.core.columns import Array, stack
from fmtbench.core.errors import Error
from fmtbench.core.randomness import rng_from_torch
from fmtbench.images.codec import Framing
from fmtbench.transforms.geometric import framings

# Gives the batch's images as H x W x C arrays, each cut and resized by its framing.
Decode = Callable[[Sequence[Framing] | None], Array]
# For a transform with nothing random in it, which must leave torch's generator alone.
_UNUSED = np.random.default_rng(0)


class Fused:
    """Made anew for each batch, so that a change to the transform takes effect as it would."""

    def __init__(self, transform: Step | None, fuse: bool) -> None:
        self._transform = transform
        whole = [] if transform is None else [Stage([transform], ())]
        self._stages = stages_of(transform) if fuse else whole
        leading = [*takewhile(lambda stage: isinstance(stage, Geometry | Conversion), self._stages)]
        self._with_decoding = [stage for stage in leading if isinstance(stage, Geometry)]
        self._later = [s for s in self._stages if not any(s is g for g in self._with_decoding)]

    def __call__(self, decode: Decode, count: int, memory: buffers.Pool) -> tuple[list[Any], Any]:
        """The transformed images, and if they are the rows of one tensor, that tensor."""
        rng, parts = self._rng(), [part for stage in self._with_decoding for part in stage.parts]
        try:
            column = decode(framings(parts, count, rng) if parts else None)
        except Error:
            if not parts:
                raise
            # The file may be sound and the crop impossible. torchvision says that best.
            return Fused(self._transform, fuse=False)(decode, count, memory)
        last = self._later[-1] if self._later else None
        scaling = last if isinstance(last, Scaling) and count > 1 else None
        before = self._later[:-1] if scaling else self._later
        values = [_through(before, Pixels(row, PILLOW), rng) for row in column]
        if scaling is None:
            return [*map(as_object, values)], None
        alike = all(isinstance(value, Pixels) for value in values) and scaling.takes(values[0])
        if not alike or len({(value.array.shape, value.form) for value in values}) > 1:
            return [scaling(value, rng) for value in values], None
        if column.dtype == object or not all(isinstance(stage, Conversion) for stage in before):
            column = stack((value.array for value in values), count)
        stacked = scaling.batch(column, memory)
        return [in_form(row, values[0].form) for row in stacked], stacked

    def _rng(self) -> np.random.Generator:
        geometries = (stage for stage in self._stages if isinstance(stage, Geometry))
        draws = any(part.draws for stage in geometries for part in stage.parts)
        if draws or any(stage.random for stage in self._stages):
            return rng_from_torch()
        return _UNUSED

    def __str__(self) -> str:
        lines, after_fused = [], True
        for stage in self._stages:
            if any(stage is each for each in self._with_decoding):
                how = "fused with decoding"
            elif not stage.forms or not (after_fused or stage.repays_conversion):
                how = "unchanged"
            else:
                how = "fused" if after_fused else "fused, if it is given 8-bit pixels"
            after_fused = how != "unchanged" and not isinstance(stage, Scaling)
            names = (getattr(step, "__name__", type(step).__name__) for step in stage.steps)
            lines.append(f"{', '.join(names)}: {how}")
        return "\n".join(lines) or "There is no transform."


def _through(stages: Sequence[Stage], value: Any, rng: np.random.Generator) -> Any:
    for stage in stages:
        value = stage(value, rng)
    return value
