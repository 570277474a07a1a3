"""fmtbench's steps that put others together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Fields
from fmtbench.transforms.arguments import probability
from fmtbench.transforms.base import Step, Transform, compiled, flattened
from fmtbench.transforms.dice import Dice
from fmtbench.transforms.operations.base import Chain, OneOf, Operation
from fmtbench.transforms.sample import SampleState

Steps = Transform | Iterable[Transform]


class _Container(Step):
    steps: list[Transform]

    @property
    def steps_within(self) -> list[Transform]:
        return self.steps


class Compose(_Container):
    """Several transforms, or several batch transforms, one after another.

    Args:
        steps: The transforms, or lists of them.
    """

    def __init__(self, *steps: Steps) -> None:
        each = (step.steps if type(step) is Compose else [step] for step in flattened(*steps))
        self.steps = [step for own in each for step in own]

    def compile(self, fields: Fields) -> Operation:
        return compiled(self.steps, fields)

    def __call__(self, sample: Any, rng: Any = None, fields: Fields | None = None) -> Any:
        if isinstance(rng, np.random.Generator) or not isinstance(sample, dict):
            return super().__call__(sample, rng, fields)
        for step in self.steps:  # These are batch transforms.
            sample = step(sample, rng)
        return sample


@dataclass
class _Choice(Operation):
    """A random choice among steps, which each view makes for itself."""

    choice: Chain | OneOf

    def draw(self, state: SampleState, dice: Dice) -> None:
        for each in state.each():
            each.dice.restart(repeat=False)
            self.choice.draw(each, dice)

    def leaves(self) -> Iterator[Operation]:
        return self.choice.leaves()


class RandomApply(_Container):
    """Runs some steps, or none of them.

    Args:
        steps: A transform, or a list of them.
        p: The probability of running them.
    """

    def __init__(self, steps: Steps, p: float = 0.5) -> None:
        self.steps, self.p = flattened(steps), probability(p)

    def compile(self, fields: Fields) -> Operation:
        return _Choice(compiled(self.steps, fields, self.p))


class RandomChoice(_Container):
    """Runs one of some steps.

    Args:
        steps: A list of transforms, or of lists of them.
        p: A weight for each. The default makes all alike.
    """

    def __init__(self, steps: Sequence[Steps], p: Sequence[float] | None = None) -> None:
        self.steps, self.p = [*map(Compose, steps)], None if p is None else [*p]
        weights = self.p or [1] * len(steps)
        if not steps or len(weights) != len(steps) or min(weights) < 0 or not sum(weights):
            raise UsageError("Give some steps, and for each a weight of 0 or more, not all 0.")

    def compile(self, fields: Fields) -> Operation:
        return _Choice(OneOf(compiled(self.steps, fields).operations, self.p))


@dataclass
class _Branches(Operation):
    operations: Sequence[Operation]

    def draw(self, state: SampleState, dice: Dice) -> None:
        state.branch([*self.operations])


class Views(_Container):
    """Makes several views of the image from one decoding, each with its own random draws.

    "image" becomes a list, as do any masks, boxes and their labels. Later steps act on each view.

    Args:
        views: For each view, a transform or a list of them.
    """

    changes_size = True

    def __init__(self, *views: Steps) -> None:
        if not views:
            raise UsageError("Give Views a transform for each view.")
        self.steps = [*map(Compose, views)]

    def compile(self, fields: Fields) -> Operation:
        return _Branches(compiled(self.steps, fields).operations)
