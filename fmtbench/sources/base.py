"""The contract of a source, and its fields from a look at some of its samples."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fmtbench.core.columns import Array, spread
from fmtbench.core.errors import Error, SourceError, StorageError, UsageError, require_choice
from fmtbench.core.origins import Origins
from fmtbench.core.schema import (
    BANDS,
    EVERY_MODE,
    LISTED,
    LOSSLESS,
    MODES,
    Field,
    Fields,
    Resize,
    listed_field,
    name_of,
)
from fmtbench.core.strings import Strings
from fmtbench.images.codec import encode, numbers_of
from fmtbench.images.geometry import fitted
from fmtbench.images.headers import mode_of, size_of
from fmtbench.images.masks import turned_mask
from fmtbench.images.orientation import OrientationError
from fmtbench.sources.bands import check_arrays, probes_of, unusual_fields
from fmtbench.sources.headings import Headings
from fmtbench.sources.roles import names_coordinates, unmoved

PEEKED = 1024


class Source(ABC):
    """Samples that can be read in any order. A source can be pickled."""

    # For messages.
    name: str
    keys: Strings
    origins: Origins
    headings: Headings
    classes: list[str]
    # The `Field.kind` of each field.
    kinds: dict[str, str]
    # Files that were found and not taken, counted by reason.
    left_out: Counter[str]
    thread_safe = True
    # Whether a process on another machine could read it.
    portable = True
    # The mode and the `Field.rule` of image fields, where a look at its samples need not tell.
    modes: Mapping[str, tuple[str, str]] = {}
    # What its masks and boxes were drawn on, if that is known.
    drawn_on: str | None = None
    # The fields that `sample` gives as H x W x C arrays of bands.
    bands: frozenset[str] = frozenset()

    # The fields that are plain numbers by the user's word, whatever their names.
    plain: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def forkable(self) -> bool:
        return True

    def make_ready(self) -> None:  # noqa: B027
        """Called once before samples are read in a random order."""

    def require_sound(self) -> None:  # noqa: B027
        """Reports at once a sample that is known to be bad without a look at its image."""

    def blames_sample(self, error: Error) -> bool:
        """Whether this error in reading is one sample's own, so that it may be skipped."""
        return not isinstance(error, StorageError | OrientationError)

    def aligned(self, index: int, sample: dict[str, Any]) -> dict[str, Any]:
        """With a .npy file in place of each mask that must be turned to fit its image."""
        for name in (name for name, kind in self.kinds.items() if kind == "mask"):
            image, where = sample.get(image_name(self.kinds)), self.where(name, index)
            if (ids := turned_mask(sample[name], image, self.drawn_on, where)) is not None:
                sample = sample | {name: encode(ids, "raw")}
        return sample

    def check_masks(self, index: int, sample: dict[str, Any]) -> None:
        """Resizing would hide a mask that belongs to another image, or lies on its side."""
        check_arrays(self, index, sample)
        masks = [name for name, kind in self.kinds.items() if kind == "mask"]
        image = next((name for name, kind in self.kinds.items() if kind == "image"), None)
        for name in masks if image else ():
            ours, theirs = (_size(sample[each], each) for each in (name, image or name))
            if ours != theirs:
                raise SourceError(
                    f"{self.where(name, index)} is {ours}, and its image is {theirs}."
                )

    @abstractmethod
    def number_by(self, classes: list[str]) -> None:
        """`classes` hold all of its own. If it has none, they name its labels."""

    @abstractmethod
    def match_columns(self, headings: Headings) -> None:
        """Puts its columns where the samples that it is to join have those of the same headings."""

    def name_numerals(self, classes: Sequence[str]) -> None:  # noqa: B027
        """Beside classes that are named 1, 2 and 10, a list's label 1 is a name too."""

    @abstractmethod
    def in_files(self, name: str) -> bool:
        """Whether `sample` gives this field as the bytes of a file."""

    @abstractmethod
    def sample(self, index: int) -> dict[str, Any]:
        """For each field, the bytes of a file, an array or text."""

    @abstractmethod
    def peek(self, name: str, indices: Array) -> list[tuple[tuple[int, ...], str]]:
        """The shape and dtype of a field in these samples, less any that cannot be read."""

    @abstractmethod
    def where(self, name: str, index: int) -> str:
        """Where a value comes from, for messages."""

    @abstractmethod
    def take(self, indices: Array) -> Self: ...

    @abstractmethod
    def stamp(self) -> str:
        """A digest that changes when the source does."""


def image_name(kinds: dict[str, str]) -> str:
    """The field that masks and boxes are drawn on. A volume is an array named `image`."""
    return next((name for name, kind in kinds.items() if kind == "image"), "image")


def fields_of(source: Source, mode: str | None, resize: Resize | None) -> Fields:
    """Fields as the source holds them. A shape here is a good guess: few samples were seen."""
    if mode is not None:
        require_choice("mode", mode, EVERY_MODE)
    probes, kinds = probes_of(source), source.kinds
    own = {
        name: source.modes.get(name) or (usual_mode([s[name] for _, s in probes]), LOSSLESS)
        for name in kinds
        if kinds[name] == "image" and mode is None
    }
    modes = dict.fromkeys(kinds, mode or "rgb") | {name: own[name][0] for name in own}
    unusual = unusual_fields(source, probes, {n for n in kinds if modes[n] == BANDS}, resize)
    fields = {n: unusual.get(n) or field_of(source, n, kinds[n], modes[n], resize) for n in kinds}
    fields |= {name: replace(fields[name], rule=own[name][1]) for name in own}
    fields |= masks_on_image(fields)
    if resize is not None:
        require_pictures(source, fields, "resized")
        _refuse_coordinates(source, probes, resize)
    return fields


def usual_mode(pictures: Sequence[Any]) -> str:
    """The mode that keeps the depth of most. A stray that it does not suit is refused by name."""
    modes = Counter[str]()
    for picture in pictures:
        with suppress(Exception):  # Decoding reports it, with the cause.
            modes[mode_of(picture)] += 1
    return max(("rgb", "gray16", BANDS), key=lambda m: (modes[m], m != "rgb" and modes[m] > 0))


def masks_on_image(fields: Fields) -> Fields:
    """A mask's file may lie on its side, so its size is known only from its image."""
    image = fields.get(name_of("image", fields) or "")
    return {
        name: replace(mask, shape=image.shape and image.shape[:2] + mask.shape[2:])
        for name, mask in fields.items()
        if image and mask.kind == "mask" and mask.shape
    }


def _refuse_coordinates(source: Source, probes: list[tuple[int, Any]], resize: Resize) -> None:
    """Resizing would leave them behind. Shares of an image stay true unless it is cut or padded."""
    most = 1.01 if resize.fit in ("stretch", "shorter") else -np.inf
    for name in (n for n, kind in source.kinds.items() if kind == "array" and names_coordinates(n)):
        own = (sample[name] for _, sample in probes)
        values = (numbers_of(value, name) if isinstance(value, bytes) else value for value in own)
        if name not in source.plain and any((np.asarray(value) > most).any() for value in values):
            raise unmoved(name, source.name)


def has_more_targets(source: Source, fields: Fields) -> bool:
    """Whether it has boxes or masks that a dataset with these fields took for plain columns."""
    targets = ((name, kind) for name, kind in source.kinds.items() if kind in ("boxes", "mask"))
    return any(name not in fields or fields[name].kind != kind for name, kind in targets)


def require_pictures(source: Source, fields: Fields, to_be: str) -> None:
    if not any(field.picture for field in fields.values()):
        raise UsageError(
            f"There are only arrays in {source.name}, and they cannot be {to_be}. Leave that "
            "option out, give images, or pass --mode bands to take H x W x C arrays as images."
        )


def field_of(source: Source, name: str, kind: str, mode: str, resize: Resize | None) -> Field:
    if kind in LISTED:
        return listed_field(name, kind)
    fixed = resize is not None and resize.fit != "shorter"
    seen = [] if kind == "image" and fixed else source.peek(name, spread(len(source), PEEKED))
    shapes = {shape if kind == "array" else shape[:2] for shape, _ in seen}
    if resize is not None and kind != "array":
        fits = {fitted(resize, *shape).size for shape in shapes}
        shapes = {(resize.height, resize.width)} if fixed else {*fits}
    # Empty arrays have no bytes to store densely.
    shape = shapes.pop() if len(shapes) == 1 and all(min(shapes)) else None
    encoding = "original" if source.in_files(name) else "raw"
    dtypes = sorted({dtype for _, dtype in seen})
    if kind == "array":
        if len(dtypes) != 1:
            found = f"mix {' and '.join(dtypes)}" if dtypes else "cannot be read as numbers"
            raise SourceError(
                f"The arrays of {name!r} in {source.name}, such as {source.where(name, 0)}, "
                f"{found}. Save them all with one numeric dtype."
            )
        return Field(name, kind, dtypes[0], shape, encoding)
    if kind == "mask":
        return Field(
            name, kind, np.result_type("uint8", *dtypes).name, shape, encoding, None, resize
        )
    mode = "rgb" if mode == BANDS else mode  # None of the samples that were seen can be read.
    dtype, channels = MODES[mode]
    return Field(name, kind, dtype, shape and (*shape, channels), encoding, mode, resize)


def _size(picture: Any, name: str) -> str:
    size = size_of(picture, name) if isinstance(picture, bytes) else picture.shape[:2]
    return "x".join(map(str, size))
