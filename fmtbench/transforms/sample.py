"""One of the Loader's samples on its way through a program."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fmtbench.core.columns import Array, plain
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import PER_OBJECT, Fields, name_of, object_names
from fmtbench.dataset.base import Sample
from fmtbench.dataset.framing import as_tensor, is_view, kinds_of, pictures_of
from fmtbench.images.boxes import SLIVER
from fmtbench.images.encoded import Encoded
from fmtbench.transforms import cpu, pending
from fmtbench.transforms.batching import timed
from fmtbench.transforms.dice import Dice, OwnDice
from fmtbench.transforms.lazy import pillow_image
from fmtbench.transforms.operations.base import Operation
from fmtbench.transforms.picture import PILLOW, TENSOR, Boxes, Picture


@dataclass
class _Member:
    """A picture, and the names of the values that it stands for."""

    picture: Picture
    # None for a mask that has no image of its size.
    image: str | None
    masks: list[str]
    boxes: str | None = None


class SampleState:
    """Between fmtbench's steps its images stay pictures, whose pixels are made only at the end."""

    def __init__(
        self, values: Sample, fields: Fields, dice: OwnDice, kinds: dict[str, str] | None = None
    ) -> None:
        """An image among `values` may be a `Picture`. `kinds` saves asking which are images."""
        self.values, self.fields, self.dice, self._kinds = values, fields, dice, kinds
        self._members: list[_Member] | None = None
        self._views: list[SampleState] = []

    def each(self) -> list["SampleState"]:
        """Itself, or once its image has become a list of views, each of those."""
        if not self._views and self._members is None and type(self.values.get("image")) is list:
            count, lists = len(self.values["image"]), self._of_views()
            each = ({name: self.values[name][at] for name in lists} for at in range(count))
            self._views = [SampleState(self.values | own, self.fields, self.dice) for own in each]
        return self._views or [self]

    def _of_views(self) -> list[str]:
        drawn = ("mask", *PER_OBJECT)
        kinds = {n: self.fields[n].kind if n in self.fields else n for n in self.values}
        return [name for name, kind in kinds.items() if name == "image" or kind in drawn]

    def members(self) -> list[_Member]:
        if self._members is None:
            kinds = self._kinds or pictures_of(self.values, self.fields)
            self._members = [
                _Member(self._picture(name), name, []) for name in kinds if kinds[name] == "image"
            ]
            for name in (name for name in kinds if kinds[name] == "mask"):
                self._add_mask(self._members, name)
            if (boxes := name_of("boxes", self.fields)) in self.values:
                first = self._members[0]
                first.boxes, first.picture.boxes = boxes, [Boxes(np.asarray(self.values[boxes]))]
        return self._members

    @property
    def is_pending(self) -> bool:
        """Whether `values` are out of date, and stand for pictures that are still to be made."""
        return self._members is not None

    def _usable_members(self) -> list[_Member]:
        """None, if it has no images, or some that steps do not take as they are."""
        if self._members is None and self._kinds is None:
            kinds = kinds_of(self.values, self.fields)
            if not (kinds and all(_is_pixels(self.values[name]) for name in kinds)):
                return []
        return self.members()

    def pictures(self) -> list[Picture]:
        return [member.picture for member in self._usable_members() if member.image]

    def picture_of(self, name: str) -> Picture | None:
        return next((each.picture for each in self._usable_members() if each.image == name), None)

    def _picture(self, name: str) -> Picture:
        value = self.values[name]
        return value if type(value) is Picture else Picture(_array(name, value, "image"), TENSOR)

    def _add_mask(self, members: list[_Member], name: str) -> None:
        mask = _array(name, self.values[name], "mask")
        member = next((each for each in members if each.picture.size == mask.shape[:2]), None)
        if member is None or (member.image and is_view(member.image, self.fields)):
            nothing = np.broadcast_to(np.uint8(0), (*mask.shape[:2], 3))
            members.append(member := _Member(Picture(nothing, TENSOR), None, []))
        member.masks.append(name)
        member.picture.masks.append(mask)

    def apply(self, operation: Operation, step: str) -> None:
        members = self.members()
        for member in members:
            if member.picture.scale and not operation.takes_floats(member.picture):
                self.values = self.sample(final=False)
                members = self.members()
                break
        if len(members) > 1:
            members = sorted(members, key=lambda each: is_view(each.image or "", self.fields))
        for number, member in enumerate(members):
            if obstacle := operation.obstacle(picture := member.picture):
                raise UsageError(f"{step} cannot take this {member.image or 'mask'}: {obstacle}.")
            self.dice.restart(repeat=number > 0 and not is_view(member.image or "", self.fields))
            picture.step = step
            operation.draw(picture, self.dice)

    def call(self, step: Callable[[Sample, Any], Any], name: str, reason: str | None) -> None:
        """For a function of the whole sample, which gets tensors."""
        self.values = timed(name, reason, step, self.sample(final=False), self.dice.rng)
        if not isinstance(self.values, dict):
            found = type(self.values).__name__
            raise UsageError(f"transform(sample, rng) must return a dict, not {found}.")

    def branch(self, operations: list[Operation]) -> None:
        """Makes a view with each of these."""
        members = [member for member in self.members() if member.image in ("image", None)]
        if self._views or not any(member.image for member in members):
            raise UsageError("Views needs one value named 'image', which is not a list already.")
        source = members[0].picture.source
        encoded = source if isinstance(source, Encoded) else None
        # A view that calls other code is decoded at once, before it is known what the next needs.
        early = not all(leaf.only_draws for each in operations for leaf in each.leaves())
        if encoded and early:
            encoded.expect(encoded.all_of_it())
        views = [copy.copy(self) for _ in operations]
        for view, operation in zip(views, operations, strict=True):
            view.values = {name: self.values[name] for name in self._of_views()}
            view._members = [_Member(m.picture.view(), m.image, m.masks, m.boxes) for m in members]
            view._views = []
            operation.draw(view, self.dice)
        self._members = [member for member in self.members() if member.image not in ("image", None)]
        self._views = views

    def sample(self, final: bool, channels_last: bool = True) -> Sample:
        """With `final`, its images go into the batch that is being made."""
        if not (self._views or self._members) and Picture in map(type, self.values.values()):
            self.members()
        values = copy.copy(self.values)
        for member in self._members or ():
            values.update(self._rendered(member, final, channels_last))
        if self._views:
            for view in self._views:
                for member in view._members or ():
                    cpu.render.announce(member.picture)
            views = [view.sample(final, channels_last) for view in self._views]
            values.update({name: [view[name] for view in views] for name in self._of_views()})
        self._members, self._kinds, self._views = None, None, []
        return values

    def _rendered(self, member: _Member, final: bool, channels_last: bool) -> Sample:
        picture = member.picture
        values: Sample = {}
        if member.image is not None and picture.form == PILLOW and not final:
            values[member.image] = pillow_image(cpu.render.pixels(picture))
        elif member.image is not None:
            image = pending.tensor(picture, channels_last, final)
            flat = getattr(self.values[member.image], "ndim", 3) == 2
            values[member.image] = image[0] if flat and len(image) == 1 else image
        if member.masks and (picture.moves or picture.mask_dtype):
            for name, mask in zip(member.masks, cpu.render.masks(picture), strict=True):
                flat = getattr(self.values[name], "ndim", 2) == 2 and mask.shape[2] == 1
                values[name] = torch.from_numpy(mask[..., 0] if flat else mask.transpose(2, 0, 1))
                values[name] = values[name].to(picture.mask_dtype or values[name].dtype)
        if member.boxes is not None:
            corners = picture.boxes[0].corners.astype(np.float32)
            values |= objects_left(self.values | {member.boxes: corners}, self.fields)
        return values


def objects_left(sample: Sample, fields: Fields) -> Sample:
    """Its boxes and what else it has of each object, less those that have been cut away."""
    columns = {name: np.asarray(sample[name]) for name in object_names(fields) if name in sample}
    corners = next(iter(columns.values()))
    for name in (name for name, column in columns.items() if len(column) != len(corners)):
        raise UsageError(
            f"A transform left a sample unequal numbers of boxes and {name}. Drop the same rows "
            f"from each, or take {name!r} out of the sample."
        )
    kept = (corners[:, 2:] - corners[:, :2] > SLIVER).all(1)
    return {name: torch.from_numpy(column[kept]) for name, column in columns.items()}


def _is_pixels(value: Any) -> bool:
    plain = torch.is_tensor(value) and value.ndim in (2, 3) and value.dtype != torch.bfloat16
    return plain or type(value) is Picture


def _array(name: str, value: Any, kind: str) -> Array:
    """H x W x C."""
    pixels = as_tensor(name, value, kind).detach().numpy()
    return plain(pixels[..., None] if pixels.ndim == 2 else pixels.transpose(1, 2, 0))


@dataclass
class OnImages(Operation):
    """An operation on every image of a sample, with its masks and boxes."""

    operation: Operation
    step: str

    def draw(self, state: SampleState, dice: Dice) -> None:
        for each in state.each():
            each.apply(self.operation, self.step)


@dataclass
class Call(Operation):
    function: Callable[[Sample, Any], Any]
    step: str
    reason: str | None
    only_draws = False

    def draw(self, state: SampleState, dice: Dice) -> None:
        state.call(self.function, self.step, self.reason)
