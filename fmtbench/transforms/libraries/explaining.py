"""Saying which steps of a transform are fused, and why the others are not."""

from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from fmtbench.transforms.actions import Scale
from fmtbench.transforms.libraries.program import (
    AFTER_FLOATS,
    UNKNOWN,
    Known,
    Opaque,
    Program,
    library_of,
    name_of,
)
from fmtbench.transforms.operations import colour
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.picture import PILLOW, Picture

_FIRST, _LATER = "fused with decoding", "fused, if it is given 8-bit pixels"
Finder = Callable[[Any], Iterator[Program]]


def explained(original: Any, twin: Any, programs_in: Finder) -> list[str]:
    if type(original).__module__.startswith("fmtbench."):
        return [f"{name_of(original)}: fused"]
    programs = [*dict.fromkeys(programs_in(twin))]
    if len(programs) == 1 and library_of(type(original)):
        return _lines(programs[0].operation, programs_in)
    return _opaque(Opaque(twin, name_of(original), UNKNOWN), programs_in)


def _opaque(step: Opaque, programs_in: Finder) -> list[str]:
    inner = {tuple(_lines(each.operation, programs_in)): 0 for each in programs_in(step.function)}
    if not inner:
        return [f"{step.name}: unchanged, since {step.reason}"]
    lines = (f"  {line}" for each in inner for line in each)
    return [f"{step.name}: its own code runs unchanged, and within it:", *lines]


def _lines(operation: Operation, programs_in: Finder) -> list[str]:
    lines = []
    for verdict, alike in groupby(_verdicts(operation, programs_in), itemgetter(1)):
        names = [name for name, _ in alike]
        lines += [f"{', '.join(names)}: {verdict}"] if verdict else names
    return lines


def _verdicts(operation: Operation, programs_in: Finder) -> Iterator[tuple[str, str]]:
    """By following a large colour photograph through the steps, with nothing drawn."""
    picture, fused = Picture(np.broadcast_to(np.uint8(0), (1 << 15, 1 << 15, 3)), PILLOW), _FIRST
    made = False  # Whether its floats have been made, so that no later step can join them.
    for leaf in operation.leaves():
        if isinstance(leaf, Opaque):
            yield from ((line, "") for line in _opaque(leaf, programs_in))
            fused = _LATER
        elif isinstance(leaf, Known) and (reason := AFTER_FLOATS if made else leaf.reason(picture)):
            yield leaf.name, f"unchanged, since {reason}"
            fused = _LATER
        elif isinstance(leaf, Known):
            own = leaf.forms[picture.form]
            assert isinstance(own, Operation)
            fused = "fused" if fused == _FIRST and "resample" not in own.kernels else fused
            yield leaf.name, fused
            for part in own.leaves():
                if isinstance(part, colour.Convert):
                    picture.form = part.form or picture.form
                    picture.scale = (
                        Scale(part.dtype)
                        if part.dtype and part.dtype.is_floating_point
                        else picture.scale
                    )
            continue
        made = picture.scale is not None
