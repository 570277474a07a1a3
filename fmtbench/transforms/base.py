"""What all of fmtbench's own steps have in common, and how a list of steps becomes a program."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

from fmtbench.core.errors import UsageError
from fmtbench.core.randomness import rng_from_torch
from fmtbench.core.schema import Fields
from fmtbench.transforms import cpu
from fmtbench.transforms.dice import OwnDice
from fmtbench.transforms.libraries.fusing import Fused
from fmtbench.transforms.libraries.program import library_of, name_of
from fmtbench.transforms.libraries.subject import picture_of
from fmtbench.transforms.operations.base import Chain, Operation
from fmtbench.transforms.picture import TENSOR
from fmtbench.transforms.sample import Call, OnImages, SampleState
from fmtbench.transforms.targets import Watched

Transform = Callable[..., Any]


class Step(ABC):
    """It takes `(sample, rng)`. Given an image alone, it draws from torch and returns a tensor."""

    # The size of its result, if that is always the same. If not, whether it may change the size.
    size: tuple[int, int] | None = None
    changes_size: ClassVar[bool] = False

    @abstractmethod
    def compile(self, fields: Fields) -> Operation:
        """An operation on a `SampleState`."""

    @property
    def steps_within(self) -> list[Transform]:
        return []

    def __call__(
        self, sample: Any, rng: np.random.Generator | None = None, fields: Fields | None = None
    ) -> Any:
        named = isinstance(sample, dict)
        if not named and (picture := picture_of(sample)):
            sample, picture.form = picture, TENSOR
        fields = fields or getattr(sample, "fields", {})
        dice = OwnDice(rng or rng_from_torch())
        state = SampleState(sample if named else {"image": sample}, fields, dice)
        self.compile(fields).draw(state, dice)
        result = state.sample(final=not named, channels_last=named)
        return result if named else result["image"]

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"


class ImageStep(Step):
    """One operation on every image, whose masks and boxes follow."""

    @abstractmethod
    def operation(self) -> Operation:
        """From its attributes as they are now."""

    def compile(self, fields: Fields) -> Operation:
        operation = self.operation()
        cpu.prepare(name for leaf in operation.leaves() for name in leaf.kernels)
        return OnImages(operation, type(self).__name__)


def is_own(step: object) -> bool:
    """Whether it is one of fmtbench's steps, and not a subclass that may do anything."""
    return isinstance(step, Step) and type(step).__module__.startswith("fmtbench.")


def every_step(steps: Iterable[Transform]) -> Iterable[Transform]:
    for step in steps:
        yield step
        yield from every_step(step.steps_within) if isinstance(step, Step) else ()


def flattened(*steps: Transform | Iterable[Transform]) -> list[Transform]:
    found: list[Transform] = []
    for step in steps:
        if callable(step):
            found.append(step)
        elif isinstance(step, list | tuple):
            found += flattened(*step)
        else:
            raise UsageError(f"A transform must be a function or a list of them, not {step!r}.")
    return found


def compiled(steps: Iterable[Transform], fields: Fields, p: float | None = None) -> Chain:
    return Chain([_compiled(step, fields) for step in steps], p)


def _compiled(step: Transform, fields: Fields) -> Operation:
    if isinstance(step, Step) and is_own(step):
        return step.compile(fields)
    if takes_an_image(step):
        from fmtbench.transforms.apply import Apply

        return Apply(step).compile(fields)
    if isinstance(step, Step):
        return Call(
            lambda sample, rng: step(sample, rng, fields), name_of(step), "it is a subclass"
        )
    try:
        inspect.signature(getattr(step, "forward", step)).bind("sample", "rng")
    except TypeError:
        raise UsageError(
            f"A transform takes (sample, rng), and {step!r} does not. For a function of the image "
            "alone, use fmtbench.transforms.Apply(function)."
        ) from None
    except ValueError:  # It has no signature to go by.
        pass
    return Call(Watched(step, fields), name_of(step), "it is your own code")


def takes_an_image(step: object) -> bool:
    """Whether it is one of torchvision's or timm's, or what `fuse` returned."""
    return bool(library_of(type(step))) or isinstance(step, Fused)
