"""Putting transforms together, and fitting in other people's functions."""

import copy
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields, name_of
from fmtbench.dataset.base import Sample
from fmtbench.transforms.targets import (
    require_no_stray_move,
    takes_targets,
    targets_of,
    with_targets,
)

Transform = Callable[[Any, Any], Any]


class Compose:
    """Several transforms, or several batch transforms, one after another.

    Args:
        steps: The transforms, or lists of them.
    """

    def __init__(self, *steps: Transform | Iterable[Transform]) -> None:
        self.steps: list[Transform] = []
        for step in steps:
            if isinstance(step, Compose):
                self.steps += step.steps
            elif callable(step):
                self.steps.append(step)
            elif isinstance(step, list | tuple):
                self.steps += Compose(*step).steps
            else:
                raise UsageError(f"A transform must be a function or a list of them, not {step!r}.")

    def __call__(self, value: Any, context: Any) -> Any:
        for step in self.steps:
            value = step(value, context)
        return value


def checked(step: Transform) -> Transform:
    try:
        inspect.signature(getattr(step, "forward", step)).bind("sample", "rng")
    except TypeError:
        raise UsageError(
            f"A transform takes (sample, rng), and {step!r} does not. For a function of the image "
            "alone, use fmtbench.transforms.Apply(function)."
        ) from None
    except ValueError:  # It has no signature to go by.
        pass
    return step


class Watched:
    """A step of the user's, which is refused if it moves an image away from its mask or boxes."""

    def __init__(self, step: Transform, fields: Fields) -> None:
        self._step, self._fields, self._passed = step, fields, False

    def __call__(self, value: Any, context: Any) -> Any:
        if not self._passed and isinstance(value, dict):
            batched = not isinstance(context, np.random.Generator)
            trying = copy.deepcopy(context)
            name = str(getattr(self._step, "__name__", type(self._step).__name__))
            self._passed = require_no_stray_move(
                lambda sample: self._step(sample, trying), name, value, self._fields, batched
            )
        return self._step(value, context)


@dataclass(eq=False)
class Apply:
    """Applies a function of one value, such as a torchvision transform, to one field.

    A torchvision v2 transform of the image also moves its masks and boxes. Any other function is
    refused if it would move the image away from them.

    Args:
        function: It takes the field's value and returns the new one.
        field: The name of the field.
    """

    function: Callable[[Any], Any]
    field: str = "image"

    def __post_init__(self) -> None:
        self._passed = False

    def __call__(
        self, sample: Sample, context: object = None, fields: Fields | None = None
    ) -> Sample:
        fields = fields or getattr(sample, "fields", {})
        batched = getattr(sample[self.field], "ndim", 0) == 4
        if self.field == (name_of("image", fields) or "image"):
            if takes_targets(self.function) and targets_of(sample, fields, batched):
                return with_targets(self.function, sample, self.field, fields, batched)
            name = str(getattr(self.function, "__name__", type(self.function).__name__))
            self._passed = self._passed or require_no_stray_move(
                self._alone, name, sample, fields, batched
            )
        return self._alone(sample)

    def _alone(self, sample: Sample) -> Sample:
        return sample | {self.field: self.function(sample[self.field])}
