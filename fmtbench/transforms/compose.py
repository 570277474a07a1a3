"""Putting transforms together, and fitting in other people's functions."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fmtbench.core.errors import UsageError
from fmtbench.dataset.base import Sample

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


@dataclass(frozen=True)
class Apply:
    """Applies a function of one value, such as a torchvision transform, to one field.

    Args:
        function: It takes the field's value and returns the new one.
        field: The name of the field.
    """

    function: Callable[[Any], Any]
    field: str = "image"

    def __call__(self, sample: Sample, context: object = None) -> Sample:
        return sample | {self.field: self.function(sample[self.field])}
