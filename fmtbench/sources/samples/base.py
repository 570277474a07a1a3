"""The contract of a source."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

from fmtbench.core.columns import Array
from fmtbench.core.errors import Error, SourceError, StorageError
from fmtbench.core.origins import Origins
from fmtbench.core.strings import Strings
from fmtbench.images.codec import encode
from fmtbench.images.headers import size_of
from fmtbench.images.masks import turned_mask
from fmtbench.images.orientation import OrientationError
from fmtbench.sources.samples.containers import check_arrays
from fmtbench.sources.samples.headings import Headings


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
        check_arrays(sample, lambda name: self.where(name, index))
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


def _size(picture: Any, name: str) -> str:
    size = size_of(picture, name) if isinstance(picture, bytes) else picture.shape[:2]
    return "x".join(map(str, size))
