"""A library's transform, compiled: its known steps become operations, and the rest calls."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image

from fmtbench.images import jpeg
from fmtbench.images.encoded import Uses
from fmtbench.transforms import cpu
from fmtbench.transforms.batching import timed
from fmtbench.transforms.dice import PYTHON, TORCH, Dice
from fmtbench.transforms.libraries import timm, torchvision
from fmtbench.transforms.libraries.subject import Subject
from fmtbench.transforms.libraries.torchvision import UnfusedError, is_v2, require
from fmtbench.transforms.operations import colour, policies
from fmtbench.transforms.operations.base import Chain, OneOf, Operation
from fmtbench.transforms.picture import PILLOW, TENSOR, TV_IMAGE, Picture

_LIBRARIES = {"torchvision.transforms.": torchvision, "timm.data.": timm}
_CONTAINERS = ("Compose", "RandomApply", "RandomChoice")
UNKNOWN = "fmtbench does not know it"
AFTER_FLOATS = "it comes after the image has become floats"


def library_of(kind: type) -> Any:
    """For the library's own class alone. A subclass may do anything."""
    own = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    each = (module for name, module in _LIBRARIES.items() if kind.__module__.startswith(name))
    return next(each, None) if own else None


def name_of(step: object) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def _is_altered(step: Any) -> bool:
    hooked = getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None)
    return bool(hooked or vars(step).keys() & {"forward", "transform", "make_params", "get_params"})


@dataclass
class Opaque(Operation):
    """A step that runs unchanged. `function` is the step, with any programs within it fused."""

    function: Callable[..., Any]
    name: str
    reason: str
    only_draws = False

    def draw(self, subject: Subject, dice: Dice) -> None:
        subject.call(self.function, self.name, self.reason)


@dataclass
class Known(Operation):
    """A step that is fused whenever it is given a picture that its operation takes."""

    step: Any
    name: str
    # By the form of the picture: the operation, or why there is none.
    forms: dict[str, Operation | str]
    v2: bool
    cheap_forms: set[str] = field(init=False)

    def __post_init__(self) -> None:
        fused = {form: op for form, op in self.forms.items() if isinstance(op, Operation)}
        cpu.prepare(name for op in fused.values() for leaf in op.leaves() for name in leaf.kernels)
        jpeg.load_kernel()
        self.cheap_forms = {form for form, op in fused.items() if _is_cheap(op)}

    def draw(self, subject: Subject, dice: Dice) -> None:
        picture = subject.adopted()
        if picture is None:
            subject.call(self.step, self.name, "it is not given one image of 8 bits")
        elif reason := self.reason(picture) or (
            subject.kinds is not None and self._with_targets(picture, subject.kinds)
        ):
            subject.call(self.step, self.name, reason)
        elif not subject.changed and picture.form in self.cheap_forms and _is_object(picture):
            subject.call(self.step, self.name, None)
        else:
            operation, picture.step, subject.changed = self.forms[picture.form], self.name, True
            assert isinstance(operation, Operation)
            operation.draw(picture, dice)

    def reason(self, picture: Picture) -> str | None:
        """Why it must run unchanged on this picture."""
        operation = self.forms[picture.form]
        if isinstance(operation, str):
            return operation
        if picture.scale is None and isinstance(operation, colour.Normalize):
            return "it does not follow a step that scales to floats"
        if picture.scale is not None and not operation.takes_floats(picture):
            return AFTER_FLOATS
        return operation.obstacle(picture)

    def _with_targets(self, picture: Picture, kinds: set[type]) -> str | None:
        policy = isinstance(self.forms[picture.form], policies.RandAugment | policies.AutoAugment)
        fills = picture.masks and hasattr(self.step, "fill")
        try:
            require(self.v2, "it takes an image alone")
            require(not (kinds and policy), "it takes no masks or boxes")
            require(not kinds or self.name != "ToPureTensor", "it changes the targets' types")
            require(
                not (fills and isinstance(self.step.fill, list | tuple)), "it fills with colour"
            )
            require(not (fills and picture.mask_dtype), "it fills a mask whose dtype has changed")
            picture.mask_dtype = torchvision.mask_dtype(self.step, kinds) or picture.mask_dtype
        except UnfusedError as error:
            return str(error)
        return None


def _is_object(picture: Picture) -> bool:
    return picture.form != PILLOW or isinstance(picture.source, Image.Image)


def _is_cheap(operation: Operation) -> bool:
    if isinstance(operation, colour.Convert):
        return operation.dtype is None and operation.form is None
    return all(leaf.cheap for leaf in operation.leaves())


def _compiled(step: Any, fuse_within: Callable[[Any], Any]) -> Operation:
    library, name = library_of(type(step)), name_of(step)
    if library is None or _is_altered(step):
        inherited = next((k.__name__ for k in type(step).__mro__[1:] if library_of(k)), "Transform")
        subclass = UNKNOWN if inherited == "Transform" else f"it is a subclass of {inherited}"
        return Opaque(fuse_within(step), name, "it has hooks" if library else subclass)
    if library is torchvision and name in _CONTAINERS:
        inner = [_compiled(each, fuse_within) for each in step.transforms]
        if name == "RandomChoice":
            return OneOf(inner, step.p, None if is_v2(step) else PYTHON)
        return Chain(inner, step.p if name == "RandomApply" else None)
    forms: dict[str, Operation | str] = {}
    for form in (PILLOW, TENSOR, TV_IMAGE):
        try:
            forms[form] = library.operation_for(name, step, form) or UNKNOWN
        except UnfusedError as error:
            forms[form] = str(error)
        except (AttributeError, TypeError, ValueError):
            forms[form] = "its settings are not as fmtbench knows them"
    if UNKNOWN in forms.values():
        return Opaque(fuse_within(step), name, UNKNOWN)
    return Known(step, name, forms, is_v2(step))


def _settings_in(value: Any, depth: int = 0) -> Iterator[dict[Any, Any] | list[Any]]:
    """Every list and dict whose change could change the program."""
    value = vars(value) if library_of(type(value)) or type(value) is torch.nn.ModuleList else value
    if isinstance(value, dict | list) and depth < 24:
        yield value
    if isinstance(value, dict | list | tuple) and depth < 24:
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _settings_in(inner, depth + 1)


class Program:
    """It follows its transform, and compiles itself again whenever that has been changed."""

    def __init__(self, transform: Any, fuse_within: Callable[[Any], Any]) -> None:
        self._transform, self._fuse_within = transform, fuse_within
        self._uses: Uses | None = None
        self._compile()

    def _compile(self) -> None:
        live = [*_settings_in(self._transform)]
        self._state = (
            live,
            [each.copy() for each in live],
            _compiled(self._transform, self._fuse_within),
        )

    @property
    def operation(self) -> Operation:
        live, then, _ = self._state
        try:
            same = live == then
        except (RuntimeError, ValueError):  # An array was replaced, and has no single truth.
            same = False
        if not same:
            self._compile()
        return self._state[2]

    def __call__(self, *inputs: Any) -> Any:
        return timed("", None, self._run, inputs)

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        subject = Subject(inputs, self._uses)
        self.operation.draw(subject, TORCH)
        self._uses = subject.uses
        return subject.result()
