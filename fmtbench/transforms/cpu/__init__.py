"""The CPU back end: kernels that numba compiles, and `render`, which runs a picture's actions.

Nothing imports it until there is work for it, since numba takes a while to load.
"""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from fmtbench.core import forks

if TYPE_CHECKING:
    from fmtbench.transforms.cpu import render as render


def __getattr__(name: str) -> Any:
    if name != "render":
        raise AttributeError(name)
    with forks.postponed():
        return import_module(f"{__name__}.render")


def prepare(modules: Iterable[str]) -> None:
    """Loads these modules' kernels for uint8, so that forked workers need not each do it."""
    for name in modules:
        _load(name)


@cache
def _load(module: str) -> None:
    __getattr__("render")
    for value in vars(import_module(f"{__name__}.{module}")).values():
        if type(value).__name__ == "Kernel":
            value.load(np.dtype(np.uint8))
