"""Checking what fmtbench's own steps are given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fmtbench.core import schema
from fmtbench.core.errors import UsageError, require_choice
from fmtbench.core.schema import Size
from fmtbench.transforms.actions import Fill
from fmtbench.transforms.operations.geometry import Range

Amount = float | Sequence[float] | None


def size_of(size: Size) -> tuple[int, int]:
    target = schema.Resize.of(size)
    return target.height, target.width


def probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise UsageError(f"p is a probability, from 0 to 1, and not {p}.")
    return p


def range_of(name: str, amount: Any, neutral: float, least: float, most: float) -> Range:
    """From a pair, or from a number that says how far either way of `neutral`."""
    ends = np.asarray(amount or 0, float)
    if ends.ndim == 0:
        ends = np.array([max(neutral - ends, 0 if neutral else -np.inf), neutral + ends])
    if ends.shape != (2,) or not least <= ends[0] <= ends[1] <= most:
        raise UsageError(
            f"{name} is a number of 0 or more, or a pair (least, most), that keeps within {least} "
            f"to {most}. It cannot be {amount!r}."
        )
    return float(ends[0]), float(ends[1])


def filter_of(interpolation: str, warps: bool = False) -> str:
    more = () if warps else ("bicubic", "lanczos")
    require_choice("interpolation", interpolation, ("nearest", "bilinear", *more))
    return "nearest-exact" if interpolation == "nearest" else interpolation


def fill_of(fill: float | Sequence[float], mask_fill: int) -> Fill:
    return Fill(tuple(np.ravel(fill).tolist()), mask_fill)
