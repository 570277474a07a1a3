"""Datasets on storage: a reader for the bytes, and the rules that decode them."""

import copy
import hashlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from fmtbench import formats
from fmtbench.core import listed
from fmtbench.core.coco import CategoryIds
from fmtbench.core.columns import Array, Columns, build, checksum, merge, objects, spread, take
from fmtbench.core.errors import Error, SourceError, UsageError, blame_machine, cause
from fmtbench.core.origins import Origins
from fmtbench.core.samples import is_builtin
from fmtbench.core.schema import MODES, PILLOW, Field, Fields, name_of
from fmtbench.core.tables import as_column
from fmtbench.core.urls import Place
from fmtbench.dataset.base import Dataset, Traits, close_listeners, no_labels
from fmtbench.dataset.framing import with_boxes
from fmtbench.formats.base import Reader
from fmtbench.images import codec, jpeg
from fmtbench.images.boxes import stored_values
from fmtbench.images.encoded import Encoded, File
from fmtbench.images.geometry import TooLargeError, fitted
from fmtbench.images.headers import size_in_file, size_of
from fmtbench.sources.roles import unmoved
from fmtbench.sources.samples.headings import Headings
from fmtbench.sources.samples.table import Table
from fmtbench.storage.base import Store
from fmtbench.storage.stores import store_at
from fmtbench.storage.unpacked import as_given

# Of a folder's files, this many tell what storage it is on.
SAMPLED_FILES = 64
_READ_AT_ONCE = 64
# Stands for the cause in an error that is worded before it is known. No path holds it.
_CAUSE = "\0"


class StoredDataset(Dataset):
    format: str
    path: Place
    # The one in use, which is "library" where samples have no byte ranges.
    reader: str
    # What its user should know.
    notes: Sequence[str] = ()
    _reader: Reader
    _closings = 0
    _strict = True

    @abstractmethod
    def _stored_bytes(self) -> float: ...

    @abstractmethod
    def _undecodable(self, name: str, index: int, reason: str) -> Error: ...

    @cached_property
    def traits(self) -> Traits:
        reader = self._reader
        return Traits(
            self._stored_bytes(),
            reader.contiguous,
            reader.streams,
            reader.holds_gil,
            reader.store.local,
            block_bytes=reader.store.block_bytes,
        )

    @property
    def cached(self) -> bool:
        return self._reader.store.warm and not self._reader.holds_gil

    @property
    def forkable(self) -> bool:
        return self._reader.forkable

    @property
    def builtin(self) -> bool:
        return is_builtin(self)

    def snapshot(self) -> object:
        return self._closings, repr(self.fields), self._reader.store.modified()

    def read(self, indices: Array) -> Columns:
        return self._reader.read(indices)

    def decode(
        self, indices: Array, columns: Columns, framings: Sequence[codec.Framing] | None = None
    ) -> Columns:
        def cut(framings: Sequence[codec.Framing] | None) -> Columns:
            fields = self._fields_in(columns).items()
            return {n: self._decode(field, indices, columns[n], framings) for n, field in fields}

        if framings is None:
            return cut(None)
        self.require_movable()
        return with_boxes(cut, self.fields, framings)

    def _fields_in(self, columns: Columns) -> Fields:
        """A concatenation leaves out those that its other members lack."""
        return {name: field for name, field in self.fields.items() if name in columns}

    def sizes_at(self, indices: Array) -> Array:
        if (name := name_of("image", self.fields) or name_of("mask", self.fields)) is None:
            raise UsageError(f"{self} holds arrays and no images, so it has no sizes.")
        field = self.fields[name]
        if field.shape and (field.dense or (field.resize and field.resize.fit != "shorter")):
            return np.tile(field.shape[:2], (len(indices), 1))
        return self._varying_sizes(field, indices)

    def _varying_sizes(self, field: Field, indices: Array) -> Array:
        sizes = np.empty((len(indices), 2), np.int64)
        for places, stored in self._in_stored_order(field.name, indices):
            for place, data in zip(places, stored, strict=True):
                sizes[place] = self._size(
                    field, indices[place], partial(size_of, bytes(data), field.name)
                )
        return sizes

    def _size(self, field: Field, index: int, find: Callable[[], Sequence[int]]) -> Sequence[int]:
        try:
            size = find()
        except Exception as error:  # Parsers raise nearly anything on damaged input.
            blame_machine(error, f"read {self.keys[index]!r} of {self.path}")
            raise self._undecodable(field.name, index, cause(error)) from error
        view = field.resize and fitted(field.resize, *size)
        return view.canvas or view.size if view else size

    def _in_stored_order(self, name: str, indices: Array) -> Iterator[tuple[Array, Array]]:
        """A field's stored values, a few at a time, with their places among `indices`."""
        order = np.argsort(self.traits.rows_of(indices), kind="stable")
        for first in range(0, len(order), _READ_AT_ONCE):
            places = order[first : first + _READ_AT_ONCE]
            yield places, self.read(indices[places])[name]

    def _table_headings(self) -> list[str]:
        """Of the list file that it came from."""
        return []

    def _table_column(self, name: str) -> Array:
        raise KeyError(name)

    def _parts_of_fields(self) -> dict[str, tuple[str, Any]]:
        """For each column that a field holds: that field, and its place in the field's vector."""
        plain = (f for f in self.fields.values() if f.kind == "text" or f.shape == ())
        parts: dict[str, tuple[str, Any]] = {field.name: (field.name, ...) for field in plain}
        for name, own in self.headings.items():
            vector = name in self.fields and self.fields[name].shape == (len(own),)
            for place, heading in enumerate(own if vector or name in parts else ()):
                parts.setdefault(heading, (name, place if vector else ...))
        return parts

    def column_headings(self) -> list[str]:
        return [*dict.fromkeys([*self._table_headings(), *self._parts_of_fields()])]

    def column(self, name: str) -> Array:
        if name in self._table_headings():
            return self._table_column(name)
        field, place = self._parts_of_fields()[name]
        column: Array = self._values(self.fields[field])[:, place]
        return column

    def _values(self, field: Field) -> Array:
        """All of a field. Subclasses know the usual ones without reading."""
        indices = np.arange(len(self))
        pieces = self._in_stored_order(field.name, indices)
        decoded = ((at, {field.name: self._decode(field, at, own, None)}) for at, own in pieces)
        return merge(len(self), decoded)[field.name]

    def require_movable(self) -> None:
        if self._reader.unmovable:
            raise unmoved(self._reader.unmovable[0], self.path)

    def decode_lazily(self, indices: Array, columns: Columns) -> Columns:
        decoded = {}
        for name, field in self._fields_in(columns).items():
            if field.kind == "image" and not field.dense:
                each = zip(indices.tolist(), columns[name], strict=True)
                decoded[name] = objects([self._lazily(field, *one) for one in each])
            else:
                decoded[name] = self._decode(field, indices, columns[name], None)
        return decoded

    def _lazily(self, field: Field, index: int, data: bytes) -> Array | Encoded:
        size = codec.jpeg_size(data, field) if field.dtype == "uint8" and not field.resize else None
        if size is None or field.mode not in MODES:
            return self._decoded(field, index, data, None, None)
        shape = (*size, MODES[field.mode][1])
        return Encoded(
            shape,
            lambda part: self._decoded(field, index, data, lambda *_: part, None),
            partial(self._file, field, index, data),
        )

    def _file(self, field: Field, index: int, data: bytes) -> File | None:
        if not codec.is_plain_jpeg(data, field):
            return None
        return File(data, partial(_decoded_or, self._undecodable(field.name, index, _CAUSE), field))

    def _decode(
        self, field: Field, indices: Array, column: Array, framings: Sequence[codec.Framing] | None
    ) -> Array:
        fast = self._reader.fast_decoding
        if field.dense and (framings is None or not field.picture):
            return column
        if field.listed:
            return objects(
                [self._unpack(field, *each) for each in zip(indices, column, strict=True)]
            )
        shape = field.shape if framings is None and field.mode == "rgb" and fast else None
        if shape and (alike := jpeg.decode_alike(column, shape)) is not None:
            return alike

        def one(row: int, out: Array | None) -> Array:
            return self._decoded(field, indices[row], column[row], framings and framings[row], out)

        return build(one, len(column))

    def _decoded(
        self, field: Field, index: int, data: Any, framing: Any, out: Array | None
    ) -> Array:
        try:
            if field.dense:
                return codec.frame(data, field, framing, out)
            return codec.decode(data, field, framing, self._reader.fast_decoding, out, self._strict)
        except TooLargeError as error:
            raise TooLargeError(
                f"Cannot resize {self.keys[index]!r} of {self.path}: {error}. Leave it out, or "
                "choose another fit."
            ) from error
        except codec.DecodeError as error:
            blame_machine(error, f"decode {self.keys[index]!r} of {self.path}")
            raise self._undecodable(field.name, index, str(error)) from error

    def _unpack(self, field: Field, index: int, data: bytes) -> Any:
        try:
            return listed.unpack(data, field)
        except ValueError as error:
            raise self._undecodable(field.name, index, cause(error)) from error

    def reading_ahead(self) -> Self:
        ahead = copy.copy(self)
        ahead._reader = self._reader.reading_ahead()
        return ahead

    def close(self) -> None:
        self._reader.close()
        self._closings += 1
        for listener in list(close_listeners):
            listener.dataset_closed()

    def __repr__(self) -> str:
        return f"<{self.format} dataset of {len(self):,} samples at {self.path}>"


def _decoded_or(error: Error, field: Field, data: bytes) -> Array:
    """For where the dataset is not at hand, so its error has been worded beforehand."""
    try:
        return codec.decode(data, field)
    except codec.DecodeError as failure:
        raise type(error)(str(error).replace(_CAUSE, str(failure))) from failure


class _FolderReader(Reader):
    """`direct` opens many files at once. Otherwise they come in turn, as in a torch Dataset."""

    contiguous = False

    def __init__(self, table: Table, store: Store, direct: bool) -> None:
        self.store, self._table = store, table
        self.fast_decoding = self._direct = direct

    def read(self, indices: Array) -> Columns:
        columns = take(self._table.values, indices)
        for name, paths in self._table.paths.items():
            columns[name] = objects(self._files([paths[index] for index in indices.tolist()]))
        return columns

    def _files(self, paths: list[str]) -> list[bytes]:
        if not self._direct:
            return [*map(self.store.read, paths)]
        with self.store.watching():
            return self.store.each(self.store.read, paths)


class FolderDataset(StoredDataset):
    """Files as they are, unconverted."""

    format = formats.FOLDER

    def __init__(
        self, table: Table, fields: Fields, reader: str, place: Place | None = None
    ) -> None:
        """`place` has a copy of the table's files, to read in place of its own."""
        table.require_sound()
        store = store_at(place or table.root)
        self.table = replace(table, root=store.folder or Path()) if place else table
        self.path, self.reader = Path(as_given(str(self.table.root))), reader
        self.fields, self.classes, self.notes = fields, table.classes, table.notes
        # Its files may be links to other storage, or be listed by their whole paths.
        some = spread(len(table), SAMPLED_FILES).tolist()
        store.locate([paths[index] for paths in table.paths.values() for index in some])
        self._reader = _FolderReader(table, store, direct=reader == "direct")

    def __len__(self) -> int:
        return len(self.table)

    @property
    def keys(self) -> Sequence[str]:
        return self.table.keys

    @property
    def origins(self) -> Origins:
        return self.table.origins

    @property
    def headings(self) -> Headings:
        return self.table.headings

    @property
    def labels(self) -> Array:
        if "label" not in self.table.values:
            raise no_labels(self)
        return self.table.values["label"]

    def _varying_sizes(self, field: Field, indices: Array) -> Array:
        def size(index: int) -> Sequence[int]:
            path = self.table.path(field.name, index)
            return self._size(field, index, partial(size_in_file, path, field.rule != PILLOW))

        return np.array(self._reader.store.each(size, indices.tolist()), np.int64).reshape(-1, 2)

    def _table_headings(self) -> list[str]:
        return [*self.table.columns]

    def _table_column(self, name: str) -> Array:
        return as_column(self.table.columns[name])

    def ids_of_classes(self) -> CategoryIds:
        return self.table.boxes.category_ids if self.table.boxes else {}

    def _values(self, field: Field) -> Array:
        known = (self.table.values | self.table.texts).get(field.name)
        return super()._values(field) if known is None else as_column(known)

    @cached_property
    def fingerprint(self) -> str:
        # Names and a few sizes: enough to tell datasets apart without a look at every file.
        known = f"{self.table.listing()} {self.table.stored_bytes()} {self.fields}"
        return hashlib.sha256(known.encode()).hexdigest()

    def read(self, indices: Array) -> Columns:
        columns = super().read(indices)
        if "mask" in self.table.kinds.values() or self.table.keys[0].endswith(".npz"):
            self._lay_masks(indices, columns)
        if any(field.listed for field in self.fields.values()):
            columns |= self._annotations(indices, columns)
        return columns

    def _lay_masks(self, indices: Array, columns: Columns) -> None:
        for row, index in enumerate(indices.tolist()):
            files = {name: columns[name][row] for name in self.table.paths}
            files = self.table.aligned(index, files)
            # A file that does not even open is reported by decoding, with the cause.
            with suppress(OSError, ValueError, codec.DecodeError):
                self.table.check_masks(index, files)
            for name, data in files.items():
                columns[name][row] = data

    def _annotations(self, indices: Array, columns: Columns) -> Columns:
        """As a conversion would store them."""
        rows = []
        for row, index in enumerate(indices.tolist()):
            files = {name: columns[name][row] for name in self.table.paths}
            rows.append(stored_values(files | self.table.annotations(index, files), self.fields))
        return {name: objects([row[name] for row in rows]) for name in rows[0]}

    def snapshot(self) -> object:
        # `labels` hands out the very array that is read.
        return super().snapshot(), [*map(checksum, self.table.values.values())]

    def version(self) -> str:
        rules = self.table.drawn_on, [field.rule for field in self.fields.values()]
        return f"{self.fingerprint} {self.table.stamp()} {str(self.path)!a} {rules}"

    def _stored_bytes(self) -> float:
        return self.table.stored_bytes()

    def _undecodable(self, name: str, index: int, reason: str) -> SourceError:
        where = self.table.where(name, index)
        return SourceError(f"Cannot decode {where}: {reason}. Repair or remove the file.")
