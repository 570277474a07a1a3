"""While a loader fetches, any `Compose` runs as its program, and `convert("RGB")` is `imread`.

This reaches the transforms in globals and closures, which no twin of a dataset does. Both changes
are to classes, and do nothing in a thread that is not fetching.
"""

import gc
import io
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, wraps
from typing import Any
from weakref import WeakKeyDictionary

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from fmtbench.compat.delegating import Unfused
from fmtbench.compat.items import FolderItems
from fmtbench.transforms.batching import Batching
from fmtbench.transforms.lazy import lazy_image
from fmtbench.transforms.libraries.fusing import Fused, programs_in
from fmtbench.transforms.libraries.program import Known, Opaque, Program

_MODULES = ("torchvision.transforms", "torchvision.transforms.v2")
# Compiling takes about as long as a sample, so one that is built for each sample is left alone.
_CALLS_UNFUSED = 12
_MOST_PROGRAMS, _MOST_SHOWN = 256, 4
_DATA = "_fmtbench_data"

_local = threading.local()
_calls: "WeakKeyDictionary[Any, int]" = WeakKeyDictionary()
# By loader: the first programs that have run for it.
_used = defaultdict[str | None, dict[Program, None]](dict)


@contextmanager
def fusing(name: str | None, unfused: Unfused) -> Iterator[None]:
    """It adds the time of the steps that ran unchanged to `unfused`."""
    before, _local.used = getattr(_local, "used", None), _used[name]
    _hook_all()  # A dataset may import torchvision only when it needs it.
    try:
        with Batching() as made:
            yield
    finally:
        _local.used = before
    unfused |= {step: made.seconds[step[0]] for step in made.reasons.items()}


@cache
def prepare(name: str | None) -> None:
    """Compiles every `Compose` that there is, so that forked workers need not load its kernels."""
    kinds = _hook_all()
    for found in gc.get_referrers(*kinds) if kinds else ():
        if type(found) in kinds and hasattr(found, "transforms"):
            _calls[found] = _CALLS_UNFUSED
            _program(found)


def _hook_all() -> list[type]:
    _hook_pillow()
    kinds = [getattr(sys.modules.get(module), "Compose", None) for module in _MODULES]
    return [_hook_compose(kind) for kind in kinds if kind is not None]


@lru_cache(_MOST_PROGRAMS)
def _program(compose: Any) -> Program | None:
    return Fused(compose).program


@cache
def _hook_compose(kind: Any) -> type:
    usual, several = kind.__call__, ".v2" in kind.__module__

    @wraps(usual)
    def call(compose: Any, *inputs: Any, **named: Any) -> Any:
        used = getattr(_local, "used", None)
        plain = type(compose) is kind and not named and (len(inputs) == 1 or (several and inputs))
        if used is None or not plain:
            return usual(compose, *inputs, **named)
        if (calls := _calls.get(compose, 0)) < _CALLS_UNFUSED:
            _calls[compose] = calls + 1
            return usual(compose, *inputs)
        program = _program(compose)
        if program is None or isinstance(operation := program.operation, Opaque):
            return usual(compose, *inputs)
        if len(used) < _MOST_SHOWN:
            used[program] = None
        # A script often converts only the images that are not RGB already.
        first = inputs[0]
        if type(first) is JpegImageFile and first.mode == "RGB":
            known = isinstance(next(iter(operation.leaves()), None), Known)
            inputs = (known and _lazily(first)) or first, *inputs[1:]
        return program(*inputs)

    kind.__call__ = call
    return kind  # type: ignore[no-any-return]


@cache
def _hook_pillow() -> None:
    usual_convert, usual_load = JpegImageFile.convert, JpegImageFile.load

    @wraps(usual_convert)
    def convert(image: Any, mode: str | None = None, *more: Any, **named: Any) -> Any:
        fetching = getattr(_local, "used", None) is not None
        if fetching and mode == "RGB" and not (more or named) and (lazy := _lazily(image)):
            return lazy
        return usual_convert(image, mode, *more, **named)

    @wraps(usual_load)
    def load(image: Any) -> Any:
        # Pillow would have loaded it by now, and so it stays usable after its file has closed.
        if (data := vars(image).pop(_DATA, None)) is not None and image._im is None:
            image.fp = io.BytesIO(data)
        return usual_load(image)

    JpegImageFile.convert, JpegImageFile.load = convert, load  # type: ignore[assignment, method-assign]


def _lazily(image: Any) -> Image.Image | None:
    """A JPEG that has only been opened, as `imread` gives it."""
    untouched = type(image) is JpegImageFile and image._im is None and not image.decoderconfig
    if not (untouched and image.tile):
        return None
    if (data := vars(image).get(_DATA)) is None:
        if image.fp is None:
            return None
        image.fp.seek(0)
        data = vars(image)[_DATA] = image.fp.read()
        if image._exclusive_fp:
            image.fp.close()
        image.fp = io.BytesIO(data)
    if (lazy := lazy_image(data)) is not None:
        lazy.info = image.info.copy()
    return lazy


def steps_of(name: str | None, dataset: Any) -> list[str]:
    """What is fused of each transform that a dataset holds or has called."""
    programs = {id(program._transform): program for program in (*_held(dataset), *_used[name])}
    return [*map(_explained, [*programs.values()][:_MOST_SHOWN])]


def _held(dataset: Any) -> list[Program]:
    if not isinstance(dataset, FolderItems):
        return [*programs_in(dataset)]
    return dataset._compiled[1].programs if dataset._compiled else []


@lru_cache(_MOST_PROGRAMS)
def _explained(program: Program) -> str:
    return repr(Fused(program._transform))
