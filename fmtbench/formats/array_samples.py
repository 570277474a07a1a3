"""Files of arrays in which an array is one sample's value, and not a row for every sample."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from fmtbench.formats.grouping import EVERY, Grouping, grouped, require_one_split
from fmtbench.formats.scanning import KEY, Refusal
from fmtbench.formats.survey import ColumnBuilder, Piece, ScanResult, as_file
from fmtbench.images import codec
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.roles import role_of
from fmtbench.sources.splits import split_of
from fmtbench.storage.files import MAX_FILE_BYTES

Arrays = Mapping[str, Any]
# More arrays than this, all alike, are not the columns of a table.
_MOST_COLUMNS = 16
_CHANNELS = (1, 3, 4)
# Attributes that HDF5's own conventions for images and dimensions, and PyTables, put on arrays.
CONVENTIONS = {"CLASS", "DIMENSION_LIST", "REFERENCE_LIST"}
# These end the name of an array that says where the files in a packed one lie.
EDGES = (".offsets", ".spans")


def value_of(array: Any) -> Any:
    if array.shape is None:
        return None
    if math.prod(array.shape) * array.dtype.itemsize > MAX_FILE_BYTES:
        raise Refusal(
            f"its {array.name} is past the limit of 1 GiB a sample", "Cut it into pieces."
        )
    return _plain(array[()])


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSUTV" and value.size == 1:
        value = value.reshape(())[()]
    return bytes(value) if isinstance(value, np.bytes_) else as_file(value)


def _is_file(array: Any) -> bool:
    """Whether it is the bytes of one image file."""
    small = array.shape is not None and math.prod(array.shape) * array.dtype.itemsize < 64 << 20
    flat = small and array.shape[1:] in ((), (1,))
    if not flat or (array.shape[:1] not in ((), (1,)) and array.dtype.itemsize > 1):
        return False
    return isinstance(value := value_of(array), bytes) and codec.is_picture(value)


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and (shape[0] in _CHANNELS or shape[2] in _CHANNELS))


def samples_in(arrays: Arrays, asked: Mapping[str, str], file: str) -> Grouping | None:
    """None if each array has a row for every sample."""
    names = [*arrays]

    def sort(number: int) -> Hashable:
        array = arrays[names[number]]
        # Gray pictures lie among coloured ones.
        return "file" if _is_file(array) else (array.dtype.kind, min(len(array.shape or ()), 2))

    if any(EVERY in name for name in asked.values()):
        return grouped(names, sort, asked)
    if not names or any(name.endswith(EDGES) for name in names):
        return None
    if _is_one_sample(arrays):
        return Grouping([file], {name: {file: at} for at, name in enumerate(names)})
    grouping = grouped(names, sort, {})
    named = {*asked.values()} & {*names}
    if (named and not named <= {*grouping.strays(names)}) or asked.get("image") in named:
        return None
    if not _are_samples(grouping, names, arrays):
        return None
    require_one_split(grouping)
    return grouping


def _is_one_sample(arrays: Arrays) -> bool:
    """As in a folder with a file for each slice of a scan, which has an `image` and a `label`."""
    if len(arrays) > _MOST_COLUMNS or not (
        name := next((n for n in ("image", "img") if n in arrays), "")
    ):
        return False
    shape = tuple(arrays[name].shape or ())
    labels = [arrays[n].shape or () for n in arrays if role_of(n) in ("label", "mask")]
    if _is_file(arrays[name]):
        # Beside any list of numbers, it may be many files end to end.
        others = (arrays[n].shape or () for n in arrays if n != name)
        return shape[:1] != (1,) and all(len(each) != 1 or each == (1,) for each in others)
    if not _is_picture(shape) or any(each[:1] == shape[:1] and len(each) < 2 for each in labels):
        return False
    sides = shape[:2] if len(shape) == 2 or shape[2] in _CHANNELS else shape[1:]
    return sides in labels or () in labels or (1,) in labels or shape[2:] == (3,)


def _are_samples(grouping: Grouping, names: list[str], arrays: Arrays) -> bool:
    keys = grouping.keys
    if 2 * len(keys) * len(grouping.families) <= len(names):
        return False
    own = [arrays[names[n]] for key in keys[: _MOST_COLUMNS + 1] for _, n in grouping.entries(key)]
    if EVERY in grouping.families:
        labels = (arrays[name].shape or () for name in names if role_of(name) == "label")
        return len(keys) > 1 and _are_pictures(keys, own, {shape[:1] for shape in labels})
    return _are_fields(grouping, names, arrays, own)


def _are_numbered(keys: list[str]) -> bool:
    return all(re.search(r"\d", key) for key in keys)


def _are_fields(grouping: Grouping, names: list[str], arrays: Arrays, own: list[Any]) -> bool:
    """`train/images` and `test/images` are not two samples, nor are `x1`, `x2`, `y1` and `y2`."""
    keys, shapes = grouping.keys, [array.shape or () for array in own]
    one_length, deep = len({shape[:1] for shape in shapes}) == 1, max(map(len, shapes))
    if all(split_of(key) and "/" not in key for key in keys) and len(keys) <= 4:
        return False
    if _in_step(grouping, names, arrays):
        if deep == 2 and len(keys) > 2 and _are_numbered(keys):
            pattern = max(grouping.families, key=lambda pattern: role_of(pattern) == "image")
            first = pattern.replace(EVERY, keys[0])
            raise Refusal(
                f"its {first} could be one sample, or have a row for each",
                f"Say which, with --fields 'image={pattern}' or --fields 'image={first}'.",
            )
        return deep > 2 and _are_numbered(keys) and (len(keys) > 2 or not one_length)
    if len(keys) > _MOST_COLUMNS or any(map(_is_file, own)) or (() in shapes and deep > 1):
        return True
    if len(keys) == 1:
        return False
    return deep > 1 if _are_numbered(keys) else _is_picture(max(shapes, key=len))


def _are_pictures(keys: list[str], own: list[Any], labelled: set[tuple[int, ...]]) -> bool:
    """`labelled` has the lengths of the file's arrays of labels."""
    if 2 * sum(map(_is_file, own)) > len(own):
        return True
    shapes = [array.shape or () for array in own]
    lengths = {shape[:1] for shape in shapes}
    # A label for each of their rows makes them columns, and so does a name like `images`.
    if len(lengths) == 1 and lengths <= labelled - {(len(keys),)}:
        return False
    if any(role_of(key) and not _are_numbered([key]) for key in keys[:_MOST_COLUMNS]):
        return False
    if len(keys) > _MOST_COLUMNS:
        return min(map(len, shapes)) > 1
    if not all(map(_is_picture, shapes)):
        return False
    if any("/" in key or named_as_file(key) or key.isdecimal() for key in keys):
        return _are_numbered(keys) or all(map(named_as_file, keys)) or len(keys) > 4
    pixels = all(array.dtype == np.uint8 for array in own)
    named = role_of(re.sub(r"\d+", EVERY, keys[0], count=1)) == "image"
    likely = (named or pixels) if _are_numbered(keys) else pixels and min(map(len, shapes)) == 3
    return len(keys) > 2 and likely


def _in_step(grouping: Grouping, names: list[str], arrays: Arrays) -> bool:
    """Whether the arrays of each key are of one length, and one has a number for each row."""
    for key in grouping.keys[:_MOST_COLUMNS]:
        shapes = {p: arrays[names[n]].shape or () for p, n in grouping.entries(key)}
        if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
            return False
        if not any(s[1:] in ((), (1,)) for s in shapes.values()):
            return False
        # Three labels beside three planes are a coincidence.
        if any(len(shape) == 3 and _is_picture(shape) for shape in shapes.values()):
            return False
    return True


def are_batches(grouping: Grouping, arrays: Arrays) -> bool:
    """Whether each key has a batch of samples, as `data_0` with a vector `label_0` has."""
    names, families = [*arrays], grouping.families
    if not any(role_of(pattern) == "label" for pattern in families) or len(families) < 2:
        return False
    deep = any(len(arrays[names[min(own.values())]].shape or ()) > 2 for own in families.values())
    return deep and _in_step(grouping, names, arrays)


def _rows_of(keys: list[str], columns: Arrays) -> list[int]:
    """Each sample's row in arrays that have one for each: by name, or else by number, if at all."""
    for array in (array for array in columns.values() if array.dtype.kind in "OSUT"):
        texts = [
            each.decode(errors="replace") if isinstance(each, bytes) else str(each)
            for each in array[:].ravel().tolist()
        ]
        for spelled in (str, posixpath.basename, lambda name: PurePosixPath(name).stem):
            rows = {spelled(text): row for row, text in enumerate(texts)}
            if len(rows) == len(keys) and rows.keys() == {*map(spelled, keys)}:
                return [rows[spelled(key)] for key in keys]
    numbers = [int(number) for key in keys for number in re.findall(r"\d{1,18}", key)[-1:]]
    counted = numbers in ([*range(len(keys))], [*range(1, len(keys) + 1)])
    return [*range(len(keys))] if counted else []


class Samples:
    """Their values by pattern. An attribute is named as its array is, with `@` and its own name."""

    def __init__(
        self, arrays: Arrays, grouping: Grouping, attributes: Callable[[str], Mapping[str, Any]]
    ) -> None:
        self._arrays, self._names, self._attributes = arrays, [*arrays], attributes
        self.grouping, keys = grouping, grouping.keys
        strays = grouping.strays(self._names)
        few = strays if len(strays) <= _MOST_COLUMNS else []
        columns = {n: arrays[n] for n in few if (arrays[n].shape or ())[:1] == (len(keys),)}
        self._rows = _rows_of(keys, columns) if columns else []
        self._columns = columns if self._rows else {}
        self.strays = [name for name in strays if name not in self._columns]
        # A group's attributes are a sample's, unless several samples all lie in that one group.
        self._own_groups = len(keys) == 1 or self._group(keys[0]) != self._group(keys[-1])

    def _group(self, key: str) -> str:
        return posixpath.dirname(self._names[self.grouping.entries(key)[0][1]])

    def values(
        self, row: int, wanted: Collection[str] | None = None
    ) -> Iterator[tuple[str, Any, Any]]:
        """The column and the value of each, and its array if it is the whole of one."""
        key = self.grouping.keys[row]
        holders = {EVERY: [self._group(key)] if self._own_groups else []}
        for pattern, number in self.grouping.entries(key):
            holders.setdefault(pattern, []).append(name := self._names[number])
            if wanted is None or pattern in wanted:
                yield pattern, value_of(array := self._arrays[name]), array
        for name, array in self._columns.items():
            if wanted is None or name in wanted:
                yield name, _plain(array[self._rows[row]]), None
        for pattern, names in holders.items():
            if wanted is None or any(name.startswith(f"{pattern}@") for name in wanted):
                held = [*map(self._attributes, names)]
                found = {n: each[n] for each in held for n in each if n not in CONVENTIONS}
                yield from ((f"{pattern}@{n}", _plain(value), None) for n, value in found.items())

    def scan(self, file: int, offset_of: Callable[[Any], int | None]) -> ScanResult:
        builders, keys = defaultdict[str, ColumnBuilder](ColumnBuilder), self.grouping.keys
        for row, key in enumerate(keys):
            builders[KEY].add(key)
            for name, value, array in self.values(row):
                piece = None
                if array is not None and (offset := offset_of(array)) is not None:
                    data = value if isinstance(value, bytes) else np.asarray(value).tobytes()
                    piece = Piece("", data, file, offset)
                builders[name].add(value, piece, parses=False)
        columns = {name: builder.column() for name, builder in builders.items()}
        notes = ["Each of its arrays was read as the value of one sample, and not as many rows."]
        return ScanResult(columns, len(keys), strays=self.strays, notes=notes + self.grouping.notes)
