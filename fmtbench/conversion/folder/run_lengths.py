"""COCO's run-length masks. Runs go down the columns, and begin with the background."""

from typing import Any

import numpy as np

from fmtbench.conversion.folder.settings import UntrueError
from fmtbench.core.columns import Array
from fmtbench.images.geometry import View

# As text, a number takes five bits to a character. A sixth says that more follow.
_BITS, _MORE, _SIGN, _FIRST = 5, 0x20, 0x10, ord("0")


def resized(counts: Any, old: tuple[int, int], new: tuple[int, int]) -> tuple[Any, int, int]:
    """The counts in their own spelling, and the mask's area before and after."""
    runs = _parsed(counts) if isinstance(counts, str) else counts
    if not all(type(run) is int and run >= 0 for run in runs) or sum(runs) != old[0] * old[1]:
        raise UntrueError(f"the runs of a mask do not add up to {old[0]}x{old[1]} pixels")
    mask = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(old[::-1]).T
    pixels: Array = View(old, (0, 0, *old), new).apply(mask, nearest=True).T.ravel()
    edges = np.flatnonzero(np.diff(pixels, prepend=False))
    own = np.diff([0, *edges, len(pixels)]).tolist()
    return _spelled(own) if isinstance(counts, str) else own, sum(runs[1::2]), sum(own[1::2])


def _parsed(text: str) -> list[int]:
    runs, value, shift = list[int](), 0, 0
    for code in (ord(character) - _FIRST for character in text):
        value, shift = value | (code & _MORE - 1) << shift, shift + _BITS
        if shift > 64:
            raise UntrueError("the runs of a mask are not spelled as COCO's are")
        if not code & _MORE:
            value -= bool(code & _SIGN) << shift
            # From the fourth on, a run is given as its difference from the last of its kind.
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value, shift = 0, 0
    return runs


def _spelled(runs: list[int]) -> str:
    codes = bytearray()
    for place, run in enumerate(runs):
        value = run - (runs[place - 2] if place > 2 else 0)
        while not -_SIGN <= value < _SIGN:
            codes.append(_FIRST + (value & _MORE - 1 | _MORE))
            value >>= _BITS
        codes.append(_FIRST + (value & _MORE - 1))
    return codes.decode()
