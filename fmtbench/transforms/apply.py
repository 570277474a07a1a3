"""`Apply`: other people's functions of an image, as steps of the Loader."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fmtbench.core.schema import Fields, name_of
from fmtbench.dataset.base import Sample
from fmtbench.transforms.base import Step
from fmtbench.transforms.dice import TORCH, Dice
from fmtbench.transforms.libraries import program
from fmtbench.transforms.libraries.fusing import Fused
from fmtbench.transforms.libraries.subject import picture_of
from fmtbench.transforms.libraries.torchvision import tv
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.picture import PILLOW, TENSOR, TV_IMAGE, Picture
from fmtbench.transforms.sample import SampleState
from fmtbench.transforms.targets import (
    require_no_stray_move,
    takes_targets,
    targets_of,
    with_targets,
)

_WANT_PILLOW = {"ToTensor", "PILToTensor", "MaybeToTensor", "MaybePILToTensor"}


class Apply(Step):
    """Applies a function of one value, such as a torchvision transform, to one field.

    An image is given as a tensor, or as a Pillow image if there is a step such as `ToTensor`. The
    steps of torchvision and timm are fused. A v2 transform of the image also moves its masks and
    boxes. Any other function is refused if it would move the image away from them.

    Args:
        function: It takes the field's value and returns the new one.
        field: The name of the field.
    """

    changes_size = True

    def __init__(self, function: Callable[[Any], Any], field: str = "image") -> None:
        self.function, self.field = function, field

    def compile(self, fields: Fields) -> "_Applied":
        fused = Fused(self.function)
        leaves = (leaf for each in fused.programs for leaf in each.operation.leaves())
        names = {getattr(leaf, "name", "") for leaf in leaves}
        pillow = bool(names & _WANT_PILLOW) and "ToPILImage" not in names
        return _Applied(fused, self.field, fields, pillow, takes_targets(fused.transform))

    def __call__(self, sample: Any, rng: Any = None, fields: Fields | None = None) -> Any:
        if isinstance(sample, dict) and getattr(sample[self.field], "ndim", 0) == 4:
            return self.compile(fields or {}).on_batch(sample)
        return super().__call__(
            sample, rng if isinstance(rng, np.random.Generator) else None, fields
        )


@dataclass
class _Applied(Operation):
    function: Fused
    field: str
    fields: Fields
    pillow: bool
    takes_targets: bool
    # Whether it has been seen to leave the image where its targets are.
    passed: bool = False
    only_draws = False

    def draw(self, state: SampleState, dice: Dice) -> None:
        whole = self.function.program
        for each in state.each():
            targets = self._targets(each.values)
            subject = _Subject(each, self, targets)
            if self.pillow:
                subject.set_form(PILLOW)
            if whole is not None and (self.takes_targets or not targets):
                whole.operation.draw(subject, TORCH)
            else:
                subject.call(self.function, "", None)
            if self.pillow:
                subject.set_form(TENSOR)

    def leaves(self) -> Iterator[Operation]:
        whole = self.function.program
        return whole.operation.leaves() if whole else super().leaves()

    def _targets(self, values: Sample, batched: bool = False) -> dict[str, str]:
        drawn_on = self.field == (name_of("image", self.fields) or "image")
        return targets_of(values, self.fields, batched) if drawn_on else {}

    def on_batch(self, batch: Sample, info: object = None) -> Sample:
        return self.run(self.function, batch, batched=getattr(batch[self.field], "ndim", 0) == 4)

    def run(self, function: Callable[[Any], Any], sample: Sample, batched: bool = False) -> Sample:
        def alone(sample: Sample) -> Sample:
            return sample | {self.field: function(sample[self.field])}

        if self._targets(sample, batched):
            if self.takes_targets:
                return with_targets(function, sample, self.field, self.fields, batched)
            name = program.name_of(self.function.transform)
            self.passed = self.passed or require_no_stray_move(
                alone, name, sample, self.fields, batched
            )
        return alone(sample)


class _Subject:
    """A field of a sample, as a library's steps see it."""

    changed = True

    def __init__(self, state: SampleState, applied: _Applied, targets: dict[str, str]) -> None:
        self._state, self._applied = state, applied
        self.kinds = {
            tv("Mask" if kind == "mask" else "BoundingBoxes") for kind in targets.values()
        } or None

    def _picture(self) -> Picture | None:
        state, name = self._state, self._applied.field
        if isinstance(value := state.values[name], Image.Image) and not state.is_pending:
            state.values = state.values | {name: picture_of(value) or value}
        picture = state.picture_of(name)
        usable = picture is not None and picture.dtype == np.uint8 and picture.channels in (1, 3)
        return picture if usable else None

    def adopted(self) -> Picture | None:
        picture = self._picture()
        if picture is not None and picture.form != PILLOW:
            picture.form = TV_IMAGE if self.kinds else TENSOR
        return picture

    def set_form(self, form: str) -> None:
        if (picture := self._picture()) is not None and picture.scale is None:
            picture.form = form

    def call(self, step: Callable[..., Any], name: str, reason: str | None) -> None:
        self._state.call(lambda sample, rng: self._applied.run(step, sample), name, reason)
