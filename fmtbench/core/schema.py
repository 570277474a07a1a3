"""What a sample is: a set of named, typed fields."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fmtbench.core.errors import UsageError, require_choice

ENCODINGS = ("raw", "original", "jpeg", "png")
FITS = ("stretch", "crop", "pad", "shorter")
# The dtype and the number of channels that each colour mode delivers.
MODES = {"rgb": ("uint8", 3), "gray": ("uint8", 1), "gray16": ("uint16", 1)}
# The mode of a picture whose channels and dtype are its file's own, whatever those are.
BANDS = "bands"
EVERY_MODE = (*MODES, BANDS)
# How an image is brought to its mode: in any case, only if that keeps its depth, or as
# Pillow's `convert` does, which neither turns it nor blends its alpha.
ASKED, LOSSLESS, PILLOW = "asked", "lossless", "pillow"
MAX_SIDE = 13_000
# The kinds of field whose values each have a length of their own, with their dtypes.
PER_OBJECT = {"boxes": "float32", "labels": "int64", "areas": "float32", "flags": "int64"}
LISTED = {"text": "str", "texts": "str"} | PER_OBJECT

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

    Attributes:
        name: Its key in a sample and in a batch.
        kind: "image", "mask", "array" (a number is one of shape ()), "text", "texts" (a list of
            them), or for the objects in an image, "boxes", "labels", "areas" and "flags".
        dtype: Of the decoded value, by numpy's name. That of text is "str".
        shape: Of the decoded value, H x W x C for an image, or None where samples differ.
        encoding: How it is stored: "raw", "original", "jpeg" or "png".
        mode: The colour mode that an image is brought to when it is decoded. A picture that has
            one is delivered channels first. A mask has one if it has several pages.
        resize: The size that a picture is brought to when it is decoded.
        rule: How an image is brought to its mode: "asked", "lossless" or "pillow".
    """

    name: str
    kind: str
    dtype: str
    shape: tuple[int, ...] | None
    encoding: str = "raw"
    mode: str | None = None
    resize: Resize | None = None
    # Not in the repr, which is part of the fingerprint that saved loader state holds.
    rule: str = field(default=ASKED, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Names become file names, tar suffixes and LMDB keys.
        if not re.fullmatch(r"[^\W_][\w-]{0,63}", self.name) or self.name == "index":
            raise UsageError(
                f"{self.name!r} cannot name a field. Use up to 64 letters, digits, _ and -, "
                "and not 'index', which batches use for positions."
            )
        require_choice("kind of field", self.kind, ("image", "mask", "array", *LISTED))
        require_choice("encoding", self.encoding, ENCODINGS)
        if self.kind == "image":
            require_choice("mode", self.mode, EVERY_MODE)
        if self.listed:
            if (self.dtype, self.shape, self.encoding) != (LISTED[self.kind], None, "raw"):
                raise UsageError(f"The field {self.name!r} is not laid out as {self.kind}.")
        elif np.dtype(self.dtype).kind not in "biuf":
            raise UsageError(f"The field {self.name!r} must hold numbers, not {self.dtype}.")

    @property
    def picture(self) -> bool:
        return self.kind in ("image", "mask")

    @property
    def listed(self) -> bool:
        """Whether a batch has a list of its values, and not one tensor."""
        return self.kind in LISTED

    @property
    def per_object(self) -> bool:
        """Whether it has a row for each box, which goes when that box is cut away."""
        return self.kind in PER_OBJECT

    @property
    def channels(self) -> tuple[int, ...]:
        """What follows the height and the width in a picture's shape, where that is known."""
        if self.mode == BANDS:
            return (self.shape or ())[2:]
        return (MODES[self.mode][1],) if self.mode else ()

    @property
    def dense(self) -> bool:
        """Whether values are stored as bare numbers. Otherwise each is a string of bytes."""
        return self.encoding == "raw" and self.shape is not None

    @property
    def nbytes(self) -> int:
        """The size of one decoded value, or 0 where samples differ."""
        return 0 if self.shape is None else math.prod(self.shape) * np.dtype(self.dtype).itemsize


Fields = dict[str, Field]


def listed_field(name: str, kind: str) -> Field:
    return Field(name, kind, LISTED[kind], None)


def object_names(fields: Fields) -> list[str]:
    """Of the fields that have a row for each box, with the boxes first."""
    names = [name for name, field in fields.items() if field.per_object]
    return sorted(names, key=lambda name: fields[name].kind != "boxes")


def name_of(kind: str, fields: Fields) -> str | None:
    """Of the first field of this kind."""
    return next((name for name, field in fields.items() if field.kind == kind), None)
