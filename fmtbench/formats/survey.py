"""What a scan finds in a file: for each name, what its values are and where they lie."""

from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.index import INLINE_BYTES, ranges_of
from fmtbench.core.schema import BANDS
from fmtbench.core.strings import Strings, StringsBuilder
from fmtbench.images import codec
from fmtbench.images.headers import mode_of, size_of

NUMBERS, PICTURES, TEXT, BYTES, OTHER = "numbers", "image files", "text", "bytes", "other values"
# TEXT could be a label or a key. This is too long for that, or has line breaks or the like.
FREE_TEXT = "free text"
_LONGEST_TEXT, _LONGEST_FREE_TEXT = 1024, 16 << 20
# Pictures' sizes only tell whether samples will batch, so after the first few they are spot checks.
_SIZED_FIRST, _SIZED_EVERY = 256, 16

# A side that differs between samples is -1. None is for shapes with nothing in common.
Shape = tuple[int, ...] | None


class Piece(NamedTuple):
    """Bytes that parse by themselves, and their place. A compressed file has no places."""

    name: str
    data: bytes
    file: int = 0
    offset: int | None = None


@dataclass(frozen=True)
class Column:
    holds: str
    # In each file.
    counts: tuple[int, ...]
    nbytes: int = 0
    # Image files have one only if most are deeper than 8 bits, or have more pages or bands.
    dtype: str = ""
    shape: Shape = None
    # Small numbers and text are kept whole.
    values: Array | None = None
    texts: Strings | None = None
    # Of the values, if they lie in the files as they are, and of the pieces that they parse from.
    ranges: Array | None = None
    piece: str | None = None
    piece_ranges: Array | None = None
    # Of image files, the mode that keeps the depth of most. None if most are no single picture.
    mode: str | None = None

    def __str__(self) -> str:
        sides = "x".join("?" if side < 0 else str(side) for side in self.shape or ())
        return f"{np.dtype(self.dtype).name} {sides}".strip() if self.dtype else self.holds


@dataclass
class ScanResult:
    columns: dict[str, Column]
    # None where a file has no samples of its own, only arrays that each have a length.
    count: int | None = None
    # The names of the classes that a column counts.
    classes: dict[str, list[str]] = field(default_factory=dict)
    # How its pictures are stored, if their shape need not be asked.
    planes: str | None = None
    # The names of the members, keys or arrays that are in no column.
    strays: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Whether each entry is a sample, in the file's order, so that reading need not gather them.
    in_order: bool = False
    # Why the format's own library would not give these samples, if it would not.
    beyond_library: str | None = None


def as_file(value: Any) -> Any:
    """An image file is often kept as an array of its bytes. Any other value stays as it is."""
    if isinstance(value, np.void) and value.dtype.names is None:
        return value.tobytes()
    flat = isinstance(value, np.ndarray) and value.ndim and value.shape[1:] in ((), (1,))
    if flat and value.dtype.itemsize == 1 and codec.is_picture(value[:32].tobytes()):
        return value.tobytes()
    return value


def classified(value: Any) -> tuple[str, Any]:
    """What a parsed value holds, and the value as an array, the bytes of a file, or text."""
    if isinstance(value, bytes):
        if codec.is_picture(value):
            return PICTURES, value
        if codec.is_array(value):
            return NUMBERS, codec.load_array(value)
        with suppress(UnicodeDecodeError):
            if len(value) <= _LONGEST_TEXT and (text := value.decode()).strip().isprintable():
                return TEXT, text
        return BYTES, value
    if isinstance(value, str):
        return TEXT, value.encode(errors="replace").decode()
    with suppress(ValueError):  # Lists of unequal lengths.
        numbers = np.asarray(value)
        if numbers.dtype.kind in "biuf":
            return NUMBERS, numbers
    return OTHER, None


def common_shape(first: Shape, second: Shape) -> Shape:
    if first == second:
        return first
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else -1 for a, b in zip(first, second, strict=True))


class ColumnBuilder:
    """Makes a column from its values, one at a time."""

    def __init__(self) -> None:
        self._count = self._nbytes = self._last_offset = 0
        self._holds: Counter[str] = Counter()
        self._dtypes: set[np.dtype[Any]] = set()
        self._shape: list[Shape] = []
        self._small: list[Array] = []
        # The modes of the pictures that were sized, and the shapes and dtypes of those of bands.
        self._modes: Counter[str | None] = Counter()
        self._bands: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        # None once a value has been anything but UTF-8.
        self._texts: StringsBuilder | None = StringsBuilder()
        self._places, self._piece_places = array("q"), array("q")
        self._pieces: set[str] = set()

    def add(self, value: Any, piece: Piece | None = None, parses: bool = True) -> None:
        """`parses` is false for a piece that holds many samples, and so gives no one of them."""
        holds, plain = classified(value)
        self._holds[holds] += 1
        content = value if isinstance(value, bytes) else b""
        if holds == NUMBERS:
            content = plain.tobytes()
            self._dtypes.add(plain.dtype)
            self._see(plain.shape)
            self._small += [plain.copy()] if len(content) <= INLINE_BYTES else []
        elif holds == PICTURES and (self._count < _SIZED_FIRST or self._count % _SIZED_EVERY == 0):
            with suppress(Exception):  # Decoding reports a bad picture, with the cause.
                self._see(size_of(content))
                self._see_mode(content)
        if self._texts is not None:
            self._add_text(self._texts, plain if holds == TEXT else value)
        if piece is not None and piece.offset is not None:
            # What is small is kept whole, and needs no range.
            if holds != NUMBERS or len(content) > INLINE_BYTES:
                self._locate(content, piece, piece.offset)
            if parses:
                self._pieces.add(piece.name)
                self._piece_places.extend((piece.file, piece.offset, len(piece.data)))
        self._count += 1
        self._nbytes += len(content)

    def _see_mode(self, picture: bytes) -> None:
        mode = mode_of(picture)
        self._modes[None if codec.is_beyond_pillow(picture) else mode] += 1
        if mode == BANDS:
            self._bands.append(codec.layout_of(picture, "image"))

    def _add_text(self, texts: StringsBuilder, value: Any) -> None:
        self._texts = None
        if isinstance(value, str | bytes) and len(value) <= _LONGEST_FREE_TEXT:
            with suppress(UnicodeError):
                texts.append(value if isinstance(value, str) else value.decode())
                self._texts = texts

    def _see(self, shape: Shape) -> None:
        self._shape = [common_shape(self._shape[0], shape) if self._shape else shape]

    def _locate(self, content: bytes, piece: Piece, offset: int) -> None:
        """By content, which serves any kind of file: equal bytes are as good as its own."""
        if not content or len(self._places) < 3 * self._count:
            return
        found = piece.data.find(content[:32], max(0, self._last_offset - offset))
        if found < 0 or not piece.data.startswith(content, found):
            found = piece.data.find(content)
        if found >= 0:
            self._places.extend((piece.file, offset + found, len(content)))
            self._last_offset = offset + found + len(content)

    def column(self) -> Column:
        (holds, most), count = self._holds.most_common(1)[0], self._count
        # A few damaged pictures are reported when they are read, by name.
        damaged = holds == PICTURES and 3 * most > 2 * count and self._holds.keys() <= _IN_FILES
        texts = self._texts.build() if self._texts else None
        if texts and self._holds[TEXT] < count and holds != PICTURES:
            return Column(FREE_TEXT, (count,), len(texts.text), texts=texts)
        if most < count and not damaged:
            return Column(" and ".join(sorted(self._holds)), (count,))
        shape = self._shape[0] if self._shape else None
        mode = next(iter(self._modes.most_common(1)), ("rgb",))[0]
        if holds == PICTURES and mode == "gray16":
            self._dtypes = {np.dtype("uint16")}
        elif holds == PICTURES and mode != "rgb":
            shapes, dtypes = zip(*self._bands, strict=True)
            shape, self._dtypes = reduce(common_shape, shapes), {np.result_type(*{*dtypes})}
        uniform = len(self._small) == count and shape is not None and -1 not in shape
        own, pieces = (
            ranges_of(*np.reshape(places, (-1, 3)).T) if len(places) == 3 * count else None
            for places in (self._places, self._piece_places)
        )
        return Column(
            holds,
            (count,),
            self._nbytes,
            _common_dtype(self._dtypes),
            shape,
            np.array(self._small) if uniform else None,
            texts if holds == TEXT else None,
            own if len(self._dtypes) <= 1 else None,
            min(self._pieces, default=None),
            pieces if len(self._pieces) == 1 else None,
            mode,
        )


_IN_FILES = {PICTURES, TEXT, BYTES}


def _common_dtype(dtypes: set[np.dtype[Any]]) -> str:
    if len(dtypes) > 1:
        return np.result_type(*dtypes).str
    return next((dtype.str for dtype in dtypes), "")


def joined(columns: Sequence[Column | None]) -> Column:
    """One column from that of each file, where None is a file that lacks it."""
    counts = tuple(column.counts[0] if column else 0 for column in columns)
    found = [column for column in columns if column]
    kinds = sorted({column.holds for column in found})
    kinds = [FREE_TEXT] if kinds == [FREE_TEXT, TEXT] else kinds
    if len(kinds) > 1:
        return Column(" and ".join(kinds), counts)
    dtypes, shape = {np.dtype(c.dtype) for c in found if c.dtype}, found[0].shape
    for column in found:
        shape = common_shape(shape, column.shape)
    pieces = {column.piece for column in found}

    def whole(name: str, possible: bool) -> Array | None:
        parts = [getattr(column, name) for column in found]
        return np.concatenate(parts) if possible and all(p is not None for p in parts) else None

    texts = chain.from_iterable(column.texts or () for column in found)
    return Column(
        kinds[0],
        counts,
        sum(column.nbytes for column in found),
        _common_dtype(dtypes),
        shape,
        whole("values", shape is not None and -1 not in shape),
        Strings.of(texts) if kinds[0] in (TEXT, FREE_TEXT) else None,
        whole("ranges", len(dtypes) <= 1),
        found[0].piece,
        whole("piece_ranges", len(pieces) == 1),
        # The deepest, since the dtype is that of the deepest too.
        max((column.mode for column in found), key=["rgb", "gray16", BANDS, None].index),
    )
