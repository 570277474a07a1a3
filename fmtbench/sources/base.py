"""The contract of a source."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, Self

from fmtbench.core.columns import Array
from fmtbench.core.errors import Error, SourceError, StorageError
from fmtbench.core.strings import Strings
from fmtbench.images.codec import size_of


class Source(ABC):
    """Samples that can be read in any order. A source can be pickled."""

    # For messages.
    name: str
    keys: Strings
    classes: list[str]
    # "image", "mask" or "array" for each field.
    kinds: dict[str, str]
    # Files that were found and not taken, counted by reason.
    left_out: Counter[str]
    thread_safe = True
    # Whether a process on another machine could read it.
    portable = True
    # The colour mode to convert to, unless another is asked for.
    mode = "rgb"

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def forkable(self) -> bool:
        return True

    def make_ready(self) -> None:  # noqa: B027
        """Called once before samples are read in a random order."""

    def blames_sample(self, error: Error) -> bool:
        """Whether this error in reading is one sample's own, so that it may be skipped."""
        return not isinstance(error, StorageError)

    def check_masks(self, index: int, sample: dict[str, Any]) -> None:
        """Resizing would hide a mask that belongs to another image, or lies on its side."""
        masks = [name for name, kind in self.kinds.items() if kind == "mask"]
        image = next((name for name, kind in self.kinds.items() if kind == "image"), None)
        for name in masks if image else ():
            ours, theirs = (_size(sample[each or name]) for each in (name, image))
            if ours != theirs:
                raise SourceError(
                    f"{self.where(name, index)} is {ours}, and its image is {theirs}."
                )

    @abstractmethod
    def in_files(self, name: str) -> bool:
        """Whether `sample` gives this field as the bytes of a file."""

    @abstractmethod
    def sample(self, index: int) -> dict[str, Any]:
        """For each field, the bytes of a file or an array."""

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


def _size(picture: Any) -> str:
    return "x".join(map(str, size_of(picture) if isinstance(picture, bytes) else picture.shape[:2]))
