"""Datasets on storage: a reader for the bytes, and the rules that decode them."""

import copy
import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from fmtbench import formats
from fmtbench.core.columns import Array, Columns, build, checksum
from fmtbench.core.errors import Error, SourceError
from fmtbench.core.manifest import Manifest
from fmtbench.core.samples import is_builtin
from fmtbench.core.schema import Field, Fields
from fmtbench.core.urls import Place
from fmtbench.dataset.base import Dataset, Traits, close_listeners, no_labels
from fmtbench.formats.base import Reader
from fmtbench.formats.folder import FolderDirectReader, FolderLibraryReader
from fmtbench.images import codec, jpeg
from fmtbench.sources.table import Table
from fmtbench.storage.stores import store_at


class StoredDataset(Dataset):
    format: str
    path: Place
    # The one in use, which is "library" where samples have no byte ranges.
    reader: str
    # What its user should know.
    notes: Sequence[str] = ()
    _reader: Reader
    _closings = 0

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
        decoded = {}
        for name, field in self.fields.items():
            column = columns[name]
            if field.dense and (framings is None or not field.picture):
                decoded[name] = column
            elif framings is None and (alike := self._decode_alike(field, column)) is not None:
                decoded[name] = alike
            else:
                make = partial(self._decode, field, indices, column, framings)
                decoded[name] = build(make, len(column))
        return decoded

    def _decode(
        self,
        field: Field,
        indices: Array,
        column: Array,
        framings: Sequence[codec.Framing] | None,
        row: int,
        out: Array | None,
    ) -> Array:
        framing = framings[row] if framings else None
        if field.dense:
            return codec.frame(column[row], field, framing, out)
        try:
            return codec.decode(column[row], field, framing, self._reader.fast_decoding, out)
        except codec.DecodeError as error:
            raise self._undecodable(field.name, indices[row], str(error)) from error

    def _decode_alike(self, field: Field, column: Array) -> Array | None:
        if field.mode == "rgb" and field.shape and self._reader.fast_decoding:
            return jpeg.decode_alike(column, field.shape)
        return None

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


class ContainerDataset(StoredDataset):
    """Samples packed into the files of some format."""

    def _describe(self, manifest: Manifest, reader: str) -> None:
        self.manifest, self.reader = manifest, reader if manifest.ranged else "library"
        self.format, self.fields, self.classes = manifest.format, manifest.fields, manifest.classes
        if not manifest.ranged:
            self.notes = [
                "Its samples are compressed or spelled out and have no byte ranges, so it is read "
                "as the library reads it. Convert it for the direct reader's speed and a global "
                "shuffle."
            ]

    def __len__(self) -> int:
        return self.manifest.count

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    def borrow(self, indices: Array) -> Columns:
        return self._reader.borrow(indices)

    def _stored_bytes(self) -> float:
        return self.manifest.payload / len(self)


class FolderDataset(StoredDataset):
    """Files as they are, unconverted."""

    format = formats.FOLDER

    def __init__(
        self, table: Table, fields: Fields, reader: str, place: Place | None = None
    ) -> None:
        """`place` has a copy of the table's files, to read in place of its own."""
        store = store_at(place or table.root)
        self.table = replace(table, root=store.folder or Path()) if place else table
        self.path, self.reader = self.table.root, reader
        self.fields, self.classes = fields, table.classes
        kind = FolderDirectReader if reader == "direct" else FolderLibraryReader
        self._reader = kind(table, store)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def keys(self) -> Sequence[str]:
        return self.table.keys

    @property
    def labels(self) -> Array:
        if "label" not in self.table.values:
            raise no_labels(self)
        return self.table.values["label"]

    @cached_property
    def fingerprint(self) -> str:
        # Names and a few sizes: enough to tell datasets apart without a look at every file.
        known = f"{self.table.listing()} {self.table.stored_bytes()} {self.fields}"
        return hashlib.sha256(known.encode()).hexdigest()

    def read(self, indices: Array) -> Columns:
        columns = super().read(indices)
        if "mask" in self.table.kinds.values():
            for index, *values in zip(indices, *columns.values(), strict=True):
                # A file that does not even open is reported by decoding, with the cause.
                with suppress(OSError, ValueError):
                    self.table.check_masks(index, dict(zip(columns, values, strict=True)))
        return columns

    def snapshot(self) -> object:
        # `labels` hands out the very array that is read.
        return super().snapshot(), [*map(checksum, self.table.values.values())]

    def version(self) -> str:
        return f"{self.fingerprint} {self.table.stamp()} {str(self.path)!a}"

    def _stored_bytes(self) -> float:
        return self.table.stored_bytes()

    def _undecodable(self, name: str, index: int, reason: str) -> SourceError:
        where = self.table.where(name, index)
        return SourceError(f"Cannot decode {where}: {reason}. Repair or remove the file.")
