"""`fmtbench.fuse`: finding the transforms within people's own objects.

A twin of an object is of a subclass of its class, and shares its attributes. So the user's code
runs as ever, keeps its state in the one place, and sees every later change. Only where it reaches
for a transform does it get that transform's twin, which runs as a program.
"""

import copy
import operator
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from fmtbench.core.samples import is_torchvision_folder
from fmtbench.images import jpeg
from fmtbench.transforms.batching import timed
from fmtbench.transforms.lazy import imread, reads_as_imread
from fmtbench.transforms.libraries.explaining import explained
from fmtbench.transforms.libraries.program import UNKNOWN, Opaque, Program, library_of, name_of
from fmtbench.transforms.libraries.torchvision import is_v2

# A longer list holds samples, and not steps.
_MOST_ITEMS, _MOST_DEPTH = 64, 8
_TWIN = "_fmtbench_twin"
# Their classes keep no record of their subclasses.
_HARMLESS = ("builtins", "typing", "torchvision.")


def twin(value: Any, within: tuple[int, ...] = ()) -> Any:
    """The value itself, if it holds nothing to fuse."""
    if id(value) in within or len(within) > _MOST_DEPTH:
        return value
    inner = partial(twin, within=(*within, id(value)))
    if isinstance(value, list | tuple | dict):
        return _twin_container(value, inner)
    if not _may_hold_steps(value):
        return value
    kind: Any = type(value)
    try:
        if library_of(kind):
            program = Program(value, lambda step: step if step is value else inner(step))
            if not isinstance(program.operation, Opaque):
                return _made(value, _program_class(kind), program)
        pairs = {name: (own, inner(own)) for name, own in _attributes(value)}
        found = {
            n: (*each, _within(each[0])) for n, each in pairs.items() if each[0] is not each[1]
        }
        if is_torchvision_folder(value) and _reads_with_pillow(value):
            found["loader"] = value.loader, imread, [value.loader]
            jpeg.load_kernel()
        return _made(value, _wrapper_class(kind, tuple(found)), found) if found else value
    except Exception:  # Its class cannot be subclassed, or has rules of its own for that.
        return value


def _reads_with_pillow(folder: Any) -> bool:
    """Whether torchvision's folder reads its files as `imread` does, and in its own code."""
    theirs = sys.modules["torchvision.datasets.folder"].DatasetFolder.__getitem__
    usual = reads_as_imread(folder.loader) and type(folder).__getitem__ is theirs
    return bool(usual and folder.transform)


def _twin_container(value: Any, inner: Callable[[Any], Any]) -> Any:
    if len(value) > _MOST_ITEMS or not (isinstance(value, dict) or type(value) in (list, tuple)):
        return value
    # The twin is a copy, so a number or a text that the user's code keeps there would be lost.
    if type(value) is not tuple and any(isinstance(v, int | float | str) for v in _items(value)):
        return value
    twins = [*map(inner, _items(value))]
    if all(map(operator.is_, twins, _items(value))):
        return value
    if not isinstance(value, dict):
        return type(value)(twins)
    other = copy.copy(value)
    other.update(zip(value, twins, strict=True))
    return other


def _items(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | dict) or len(value) > _MOST_ITEMS:
        return [value]
    return [*(value.values() if isinstance(value, dict) else value)]


def _within(value: Any, depth: int = 0) -> list[Any]:
    """All that lies in nested containers, for telling whether they have changed."""
    items = _items(value)
    nested = (item for item in items if item is not value and isinstance(item, list | tuple | dict))
    return items + [v for item in nested if depth < _MOST_DEPTH for v in _within(item, depth + 1)]


def _may_hold_steps(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, type | FunctionType | MethodType | ModuleType | partial | torch.Tensor):
        return False
    ours = any(base.__module__.startswith("fmtbench.") for base in kind.__mro__)
    # A twin shares no slots, and a class that watches for subclasses would see the twin's.
    others = (vars(base) for base in kind.__mro__ if not base.__module__.startswith(_HARMLESS))
    closed = any(own.get("__slots__") or "__init_subclass__" in own for own in others)
    acts = callable(value) or hasattr(kind, "__getitem__")
    return (
        acts
        and hasattr(value, "__dict__")
        and not (ours or closed or isinstance(value, dict | list))
    )


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    """A module keeps the modules that are its attributes in a dict of their own."""
    for name, own in (*vars(value).items(), *vars(value).get("_modules", {}).items()):
        if isinstance(name, str) and not hasattr(getattr(type(value), name, None), "__set__"):
            yield name, own


def _made(value: Any, kind: type, state: object) -> Any:
    made: Any = object.__new__(kind)
    object.__setattr__(made, "__dict__", vars(value))
    object.__setattr__(made, _TWIN, (value, state))
    return made


def _subclass(kind: type, members: dict[str, Any]) -> type:
    def reduced(self: Any, protocol: int) -> Any:
        """A copy is one of the original."""
        return getattr(self, _TWIN)[0].__reduce_ex__(protocol)

    members |= {"__slots__": (_TWIN,), "__module__": kind.__module__, "__reduce_ex__": reduced}
    members |= {"__qualname__": kind.__qualname__, "__class__": property(lambda self: kind)}
    if not any("__eq__" in vars(base) for base in kind.__mro__[:-1]):
        members["__eq__"] = lambda self, other: original_of(self) is original_of(other)
        members["__hash__"] = lambda self: hash(original_of(self))
    if hasattr(kind, "__del__"):
        members["__del__"] = lambda self: None  # What it would close is the original's too.
    made: type = type(kind)(kind.__name__, (kind,), members)
    return made


@cache
def _program_class(kind: type) -> type:
    def call(self: Any, *inputs: Any, **named: Any) -> Any:
        original, program = getattr(self, _TWIN)
        usual = not named and (len(inputs) == 1 or (inputs and is_v2(original)))
        return program(*inputs) if usual else original(*inputs, **named)

    return _subclass(kind, {"__call__": call})


@cache
def _wrapper_class(kind: type, names: tuple[str, ...]) -> type:
    return _subclass(kind, {name: _twinned_attribute(name) for name in names})


def _twinned_attribute(name: str) -> property:
    def get(self: Any) -> Any:
        original, found = getattr(self, _TWIN)
        own, (then, fused, items) = getattr(original, name), found[name]
        now = _within(own)
        if own is not then or len(now) != len(items) or not all(map(operator.is_, now, items)):
            fused = twin(own, (id(original),))
            found[name] = own, fused, now
        return fused

    def put(self: Any, value: Any) -> None:
        setattr(getattr(self, _TWIN)[0], name, original_of(value))

    return property(get, put)


def original_of(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(original_of, value))
    return getattr(value, _TWIN)[0] if _TWIN in vars(type(value)) else value


def programs_in(value: Any) -> Iterator[Program]:
    """Those of a twin, outermost only."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from programs_in(item)
    elif _TWIN in vars(type(value)):
        state = getattr(value, _TWIN)[1]
        each = [] if isinstance(state, Program) else [getattr(value, name) for name in state]
        yield from [state] if isinstance(state, Program) else programs_in(each)


class Fused:
    """A transform that runs the steps that fmtbench knows with its compiled kernels."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        transform = transform.transform if isinstance(transform, Fused) else transform
        self.transform: Callable[..., Any] = transform
        self._twin = twin(transform)

    @property
    def programs(self) -> list[Program]:
        return [*programs_in(self._twin)]

    @property
    def program(self) -> Program | None:
        """Where the whole transform is one."""
        state = getattr(self._twin, _TWIN)[1] if self._twin is not self.transform else None
        return state if isinstance(state, Program) else None

    @property
    def takes_pictures(self) -> bool:
        return self.program is not None and is_v2(self.transform)

    @property
    def takes_lazy_images(self) -> bool:
        """Code with nothing to fuse gains nothing from one, and gets a real image."""
        return self._twin is not self.transform or hasattr(self.transform, "steps_within")

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if self.program is not None:
            return self._twin(*inputs, **named)
        own = type(self.transform).__module__.startswith("fmtbench.")
        reason = None if own else UNKNOWN if self._twin is self.transform else "it is your own code"
        return timed(name_of(self.transform), reason, partial(self._twin, **named), *inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.transform,)

    def __repr__(self) -> str:
        return "\n".join(explained(self.transform, self._twin, programs_in))


def fuse(transform: Callable[..., Any]) -> Fused:
    """The same transform, with torchvision's and timm's steps run by fmtbench's kernels.

    Those steps are found within a `Compose`, and among the attributes, lists and dicts of your own
    objects. All other code runs unchanged, and one seed gives the same random draws as before.
    `print` the result to see what is fused, and why the rest is not.

    Args:
        transform: Any callable. It is not changed, and your later changes to it take effect.
    """
    return Fused(transform)
