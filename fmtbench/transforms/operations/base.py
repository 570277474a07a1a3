"""The contract of an operation, and the operations that choose among others."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fmtbench.transforms.dice import Dice
from fmtbench.transforms.picture import Picture


class Operation(ABC):
    # The modules of the CPU back end whose kernels its actions need.
    kernels: ClassVar[tuple[str, ...]] = ()
    # Whether it gives the same before scaling to floats as after it.
    linear: bool = False
    # Whether a library does it so quickly that it does not repay copying an image's pixels.
    cheap: ClassVar[bool] = False
    # False for one that calls other code, and so needs the pixels there and then.
    only_draws: ClassVar[bool] = True

    @abstractmethod
    def draw(self, picture: Any, dice: Dice) -> None:
        """Those that only choose among others pass on whatever they are given for a picture."""

    def obstacle(self, picture: Picture) -> str | None:
        """Why it cannot take this picture."""
        return None

    def takes_floats(self, picture: Picture) -> bool:
        """Whether it can still join a picture that is to be scaled to floats."""
        return self.linear and not picture.erased

    def leaves(self) -> Iterator["Operation"]:
        yield self


@dataclass
class _Several(Operation):
    operations: Sequence[Operation]

    def obstacle(self, picture: Picture) -> str | None:
        for operation in self.operations:
            if found := operation.obstacle(picture):
                return found
        return None

    def takes_floats(self, picture: Picture) -> bool:
        return all(operation.takes_floats(picture) for operation in self.operations)

    def leaves(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield from operation.leaves()


@dataclass
class Chain(_Several):
    # With a probability, it draws whether to run at all.
    p: float | None = None

    def draw(self, picture: Any, dice: Dice) -> None:
        if self.p is None or dice.random() < self.p:
            for operation in self.operations:
                operation.draw(picture, dice)


@dataclass
class OneOf(_Several):
    weights: Sequence[float] | None = None
    # Where its library draws this choice from another generator than the rest.
    dice: Dice | None = None

    def draw(self, picture: Any, dice: Dice) -> None:
        chosen = (self.dice or dice).weighted(self.weights, len(self.operations))
        self.operations[chosen].draw(picture, dice)
