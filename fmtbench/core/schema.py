"""What a sample is: a set of named, typed fields."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fmtbench.core.errors import UsageError, require_choice

ENCODINGS = ("raw", "original", "jpeg", "png")
FITS = ("stretch", "crop", "pad", "shorter")
# The dtype and the number of channels that each colour mode delivers.
MODES = {"rgb": ("uint8", 3), "gray": ("uint8", 1), "gray16": ("uint16", 1)}
# The mode of a picture whose channels and dtype are its file's own, whatever those are.
BANDS = "bands"
EVERY_MODE = (*MODES, BANDS)
MAX_SIDE = 13_000

Size = int | str | Sequence[int]


@dataclass(frozen=True)
class Resize:
    """A target size, and how an image of other proportions is fitted to it."""

    height: int
    width: int
    fit: str = "stretch"

    def __post_init__(self) -> None:
        require_choice("fit", self.fit, FITS)
        if not (1 <= self.height <= MAX_SIDE and 1 <= self.width <= MAX_SIDE):
            raise UsageError(
                f"The size {self.height}x{self.width} is out of range. "
                f"Each side must be 1 to {MAX_SIDE:,} pixels."
            )
        if self.fit == "shorter" and self.height != self.width:
            raise UsageError("The fit 'shorter' sets one side, so give the size as one number.")

    @classmethod
    def of(cls, size: Size, fit: str = "stretch") -> "Resize":
        """From 64, "64", "48x64" or (48, 64): the height comes first."""
        text = size if isinstance(size, str) else "x".join(map(str, np.ravel(size)))
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX\u00d7]\s*(\d{1,9}))?\s*", text)
        if not match:
            raise UsageError(f"Cannot read the size {size!r}. Give 64, or HEIGHTxWIDTH as 48x64.")
        return cls(int(match[1]), int(match[2] or match[1]), fit)

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"


@dataclass(frozen=True)
class Field:
    """One named value of every sample.

    `kind` is "image", "mask" or "array" (numbers are arrays of shape ()). `shape` is that of the
    decoded value as it is stored, H x W x C for an image, or None where samples differ.
    An image is brought to its colour `mode` when it is decoded, and any picture to its `resize`.
    A picture that has a mode is delivered channels first. A mask has one if it has several pages.
    """

    name: str
    kind: str
    dtype: str
    shape: tuple[int, ...] | None
    encoding: str = "raw"
    mode: str | None = None
    resize: Resize | None = None

    def __post_init__(self) -> None:
        # Names become file names, tar suffixes and LMDB keys.
        if not re.fullmatch(r"[^\W_][\w-]{0,63}", self.name) or self.name == "index":
            raise UsageError(
                f"{self.name!r} cannot name a field. Use up to 64 letters, digits, _ and -, "
                "and not 'index', which batches use for positions."
            )
        require_choice("kind of field", self.kind, ("image", "mask", "array"))
        require_choice("encoding", self.encoding, ENCODINGS)
        if self.kind == "image":
            require_choice("mode", self.mode, EVERY_MODE)
        if np.dtype(self.dtype).kind not in "biuf":
            raise UsageError(f"The field {self.name!r} must hold numbers, not {self.dtype}.")

    @property
    def picture(self) -> bool:
        return self.kind != "array"

    @property
    def channels(self) -> tuple[int, ...]:
        """What follows the height and the width in a picture's shape, where that is known."""
        if self.mode == BANDS:
            return (self.shape or ())[2:]
        return (MODES[self.mode][1],) if self.mode else ()

    @property
    def dense(self) -> bool:
        """Whether values are stored as bare numbers. Otherwise each is the bytes of a file."""
        return self.encoding == "raw" and self.shape is not None

    @property
    def nbytes(self) -> int:
        """The size of one decoded value, or 0 where samples differ."""
        return 0 if self.shape is None else math.prod(self.shape) * np.dtype(self.dtype).itemsize


Fields = dict[str, Field]
