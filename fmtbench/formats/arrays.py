"""What HDF5 and Zarr share: a file of named arrays, each with a row for every sample."""

import math
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fmtbench.core.columns import Array, Columns, objects, offsets_of, runs
from fmtbench.core.index import INLINE_BYTES, is_inline, ranges_of
from fmtbench.core.schema import Field, Fields
from fmtbench.core.units import show_bytes
from fmtbench.formats.array_samples import (
    CONVENTIONS,
    EDGES,
    Arrays,
    Samples,
    are_batches,
    samples_in,
)
from fmtbench.formats.base import LibraryReader, Writer
from fmtbench.formats.scanning import Refusal, Rows, Scanner, Wanted, by_name
from fmtbench.formats.survey import NUMBERS, OTHER, Column, ColumnBuilder, ScanResult
from fmtbench.sources.roles import role_of
from fmtbench.storage.files import MAX_FILE_BYTES
from fmtbench.storage.handles import Handles

SLAB_BYTES = 16 << 20
MOST_ROWS = 100_000_000
# A chunk of this many rows or more is kept once it is decoded, since its next rows come soon.
_KEPT_ROWS, _KEPT_BYTES = 32, 64 << 20
_SCANNED_ROWS = 256


class Spool:
    """The values of one field, end to end in a file that has no name."""

    def __init__(self, folder: Path, field: Field) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.dtype = np.dtype(field.dtype if field.dense else np.uint8)
        # A row is a sample of a dense field, and a byte of any other.
        self.row_shape = (field.shape or ()) if field.dense else ()
        self.row_bytes = field.nbytes if field.dense else 1
        self._lengths: list[Array] = []

    def append(self, column: Array) -> None:
        if column.dtype == object:
            self.file.writelines(column)
            self._lengths.append(np.fromiter(map(len, column), np.int64))
        else:
            self.file.write(np.ascontiguousarray(column).data)
            self._lengths.append(np.ones(len(column), np.int64))

    @property
    def lengths(self) -> Array:
        """Of each sample, in rows."""
        return np.concatenate(self._lengths)

    def read(self, start: int, stop: int) -> Array:
        rows = np.empty((stop - start, *self.row_shape), self.dtype)
        self.file.seek(start * self.row_bytes)
        self.file.readinto(rows.data)
        return rows

    def slabs(self) -> Iterator[tuple[slice, Array]]:
        total, step = int(self.lengths.sum()), max(1, SLAB_BYTES // self.row_bytes)
        for start in range(0, total, step):
            stop = min(start + step, total)
            yield slice(start, stop), self.read(start, stop)


class SpooledWriter(Writer):
    """For a library that must know an array's length before it can lay the array out."""

    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self.spools = {name: Spool(folder, field) for name, field in fields.items()}

    def append(self, columns: Columns) -> None:
        for name, spool in self.spools.items():
            spool.append(columns[name])

    def close(self) -> None:
        for spool in self.spools.values():
            spool.file.close()


class _Packed:
    """Files end to end in one array of bytes, with where each starts and stops in another."""

    dtype, chunks = np.dtype(object), None

    def __init__(self, flat: Any, edges: Array) -> None:
        self._flat = flat
        self._spans = edges if edges.ndim == 2 else np.stack([edges[:-1], edges[1:]], 1)
        self.shape = (len(self._spans),)

    def __getitem__(self, rows: slice | Array) -> Array:
        spans, values = self._spans[rows], []
        # Each call to a library is dear, so there is one for each run of values that touch.
        for run in np.split(spans, np.flatnonzero(spans[1:, 0] != spans[:-1, 1]) + 1):
            flat = self._flat[int(run[0, 0]) : int(run[-1, 1])]
            values += [flat[start:stop].tobytes() for start, stop in (run - run[0, 0]).tolist()]
        return objects(values)


class _Joined:
    """The rows of several arrays in turn, or one named part of each row of a table of records."""

    chunks = None

    def __init__(self, arrays: list[Any], part: str | None = None) -> None:
        self.arrays, self.part = arrays, part
        self._starts = offsets_of([array.shape[0] for array in arrays])
        dtype = arrays[0].dtype if part is None else arrays[0].dtype[part]
        self.dtype = dtype.base
        self.shape = (int(self._starts[-1]), *arrays[0].shape[1:], *dtype.shape)

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        first, last = np.searchsorted(self._starts, [start, stop - 1], "right") - 1
        pieces = [
            self.arrays[number][max(0, start - at) : stop - at]
            for number, at in enumerate(self._starts[first : last + 1].tolist(), first)
        ]
        return np.concatenate([each if self.part is None else each[self.part] for each in pieces])

    def take(self, rows: Array) -> Array:
        return np.concatenate([self[int(rows[a]) : int(rows[b - 1]) + 1] for a, b in runs(rows)])


class ArrayReader(LibraryReader[dict[str, Any]]):
    needs_paths = False
    # Ends the name of the array that says where the values of a packed one lie.
    edges: ClassVar[str]

    @abstractmethod
    def arrays(self, part: str) -> Callable[[str, str], Any]:
        """Opens an array of the part, by the name of its field and a suffix."""

    @staticmethod
    @abstractmethod
    def take(array: Any, rows: Array) -> Array:
        """In the way that is quickest for this library."""

    def open(self, part: str) -> dict[str, Any]:
        named, arrays = self.arrays(part), {}
        for name, field in self.fields.items():
            arrays[name] = named(name, "")[:] if is_inline(field) else named(name, "")
            if not field.dense:
                arrays[name] = _Packed(arrays[name], named(name, self.edges)[:])
        return arrays

    def read_part(self, handle: dict[str, Any], rows: Array) -> Columns:
        return {
            name: array[rows] if isinstance(array, np.ndarray | _Packed) else self.take(array, rows)
            for name, array in handle.items()
        }


class ArrayScanner(Scanner):
    streams, takes_patterns = False, True
    reader: ClassVar[type[ArrayReader]]

    @abstractmethod
    def arrays(self, path: Path) -> Arrays: ...

    @abstractmethod
    def locate(self, path: Path, array: Any, numbers: Mapping[Path, int]) -> Array | None:
        """The range of each row, if each lies in a file as it is."""

    def chunks(self, path: Path) -> str | None:
        # A file may have an array for each sample.
        array = max(islice(self.arrays(path).values(), 64), key=lambda array: array.nbytes)
        if array.chunks is None:
            return None
        chunk, size = array.chunks, math.prod(array.chunks) * array.dtype.itemsize
        text = f"{'x'.join(map(str, chunk))} ({show_bytes(size)})"
        shard = getattr(array, "shards", None)
        return f"{text}, {math.prod(shard) // math.prod(chunk)} to a file" if shard else text

    def offset_of(self, array: Any) -> int | None:
        """Where a whole array lies in the file as it is, if it does."""
        return None

    def attributes(self, arrays: Arrays, name: str) -> Mapping[str, Any]:
        """Of the array or the group of this name."""
        return dict(arrays[name].attrs) if name in arrays else {}

    def unread(self, arrays: Arrays) -> list[str]:
        """What the file has that is no array of its own."""
        return []

    def repeated(self, arrays: Arrays) -> list[str]:
        """The names that are only another for some array."""
        return []

    def _contents(self, path: Path) -> tuple[Samples | dict[str, Any], ScanResult]:
        """Its samples or else its columns, and what there is to say of them."""
        arrays = self.arrays(path)
        names, result = [*arrays], ScanResult({}, strays=self.unread(arrays))
        grouping = samples_in(arrays, self.asked, path.name)
        if grouping and not are_batches(grouping, arrays):
            return Samples(arrays, grouping, partial(self.attributes, arrays)), result
        columns: dict[str, Any] = {}
        if grouping:
            result.strays += grouping.strays(names)
            result.notes.append(f"Each {min(grouping.families)} was read as a batch of samples.")
            for pattern, own in grouping.families.items():
                batches = [arrays[names[own[key]]] for key in grouping.keys if key in own]
                columns[pattern] = _of_batches(pattern, batches, columns)
            return columns, result
        repeated = {*self.repeated(arrays)}
        for name in ("", *names):
            held = (each for each in self.attributes(arrays, name) if each not in CONVENTIONS)
            result.strays += [f"{name}@{each}" for each in held if role_of(each) == "label"]
        for name, array in arrays.items():
            if name in repeated or not (array.shape and array.shape[0]):
                result.strays.append(name)
            elif parts := array.dtype.names:
                columns |= {f"{name}/{part}": _Joined([array], part) for part in parts}
            else:
                columns[name] = array
        for name in [name for name in columns if name.endswith(EDGES)]:
            if (flat := name.rpartition(".")[0]) in columns and columns[flat].dtype == np.uint8:
                columns[flat] = _Packed(columns[flat], columns.pop(name)[:])
        return columns, result

    def scan(self, path: Path, numbers: Mapping[Path, int]) -> ScanResult:
        contents, result = self._contents(path)
        if isinstance(contents, Samples):
            found = contents.scan(numbers.get(path, 0), self.offset_of)
            return replace(found, strays=found.strays + result.strays)
        result.columns = {n: self._column(path, n, array, numbers) for n, array in contents.items()}
        return result

    def _column(self, path: Path, name: str, array: Any, numbers: Mapping[Path, int]) -> Column:
        count, shape, dtype = array.shape[0], tuple(array.shape[1:]), np.dtype(array.dtype)
        size = math.prod(shape) * dtype.itemsize
        if count > MOST_ROWS or size > MAX_FILE_BYTES:
            raise Refusal(
                f"its {name} is past the limits of {MOST_ROWS:,} rows and 1 GiB a row",
                "Cut it into smaller arrays.",
            )
        if dtype.kind in "OSUT" and shape in ((), (1,)):
            builder = ColumnBuilder()
            for first in range(0, count, _SCANNED_ROWS):
                for value in _objects(array[first : first + _SCANNED_ROWS]):
                    builder.add(value)
            return builder.column()
        if dtype.kind not in "biuf" or not size:
            return Column(OTHER, (count,))
        if size <= INLINE_BYTES:
            return Column(NUMBERS, (count,), count * size, dtype.str, shape, np.asarray(array[:]))
        pieces = array.arrays if isinstance(array, _Joined) else [array]
        places = [None if a.dtype.names else self.locate(path, a, numbers) for a in pieces]
        known = [each for each in places if each is not None]
        ranges = np.concatenate(known) if len(known) == len(places) else None
        return Column(NUMBERS, (count,), count * size, dtype.str, shape, ranges=ranges)

    def open(self, path: Path, wanted: Wanted, library: bool) -> Rows:
        arrays, _ = self._contents(path)
        if isinstance(arrays, Samples):
            return lambda rows: by_name(
                [{n: v for n, v, _ in arrays.values(row, wanted)} for row in rows.tolist()], wanted
            )
        takers = {name: self._taker(arrays[name]) for name in wanted}
        return lambda rows: {name: take(rows) for name, take in takers.items()}

    def _taker(self, array: Any) -> Any:
        if isinstance(array, _Packed):
            return array.__getitem__
        take = array.take if isinstance(array, _Joined) else partial(self.reader.take, array)
        if np.dtype(array.dtype).kind not in "biuf":
            return lambda rows: _objects(take(rows))
        chunk = array.chunks[0] if array.chunks else 1
        size = chunk * math.prod(array.shape[1:]) * array.dtype.itemsize
        if chunk < _KEPT_ROWS or size > 4 * _KEPT_BYTES:
            return take
        kept: Handles[Array] = Handles(max(1, _KEPT_BYTES // size))

        def slab(number: int) -> Array:
            return kept.get(number, lambda: array[number * chunk : (number + 1) * chunk])

        return lambda rows: np.concatenate(
            [slab(n)[rows[rows // chunk == n] % chunk] for n in np.unique(rows // chunk).tolist()]
        )


def _of_batches(pattern: str, batches: list[Any], others: Mapping[str, _Joined]) -> _Joined:
    lengths = {
        tuple((a.shape or ())[:1] for a in each)
        for each in (batches, *(o.arrays for o in others.values()))
    }
    if len(lengths) > 1 or len({((a.shape or ())[1:], a.dtype) for a in batches}) > 1:
        raise Refusal(
            f"its batches {pattern} differ in shape or type, or have not the rows of the others",
            "Name the arrays of one batch with --fields, or save all the rows in one array.",
        )
    return _Joined(batches)


def _objects(values: Array) -> list[Any]:
    """An image file may be kept as an array of uint8 with a length of its own."""
    return [
        v.tobytes() if getattr(v, "dtype", None) == np.uint8 else v for v in values.ravel().tolist()
    ]


def chunk_ranges(array: Any, rows: int, places: Mapping[int, tuple[int, int]]) -> Array | None:
    """From the file and the offset of each chunk of `rows` whole rows, if none is left out."""
    count, size = array.shape[0], math.prod(array.shape[1:]) * array.dtype.itemsize
    if len(places) < (chunks := -(-count // rows)):
        return None
    files, offsets = np.array([places[number] for number in range(chunks)], np.int64).T
    number, within = np.divmod(np.arange(count), rows)
    return ranges_of(files[number], offsets[number] + within * size, size)
