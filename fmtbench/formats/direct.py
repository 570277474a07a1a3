"""The direct reader: one for every format, since the index says where the bytes are."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from fmtbench.core.columns import Array, Columns, objects
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import Manifest
from fmtbench.core.ragged import Scattered
from fmtbench.core.schema import Field
from fmtbench.formats.base import Reader
from fmtbench.formats.layout import Layout
from fmtbench.storage.base import Store


class DirectReader(Reader):
    holds_gil = False
    fast_decoding = True

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        index: Columns,
        layouts: Mapping[str, Layout],
    ) -> None:
        """`layouts` are of the fields whose numbers are not stored as they are delivered."""
        self.store, self._index, files = store, index, manifest.files
        self._files = store.ranged([file.name for file in files], [file.size for file in files])
        self._ranged = [field for field in manifest.fields.values() if not is_inline(field)]
        self._layouts = layouts

    def read(self, indices: Array) -> Columns:
        return self._columns(indices, self._values)

    def lengths(self, indices: Array) -> Columns:
        names = (field.name for field in self._ranged if not field.dense)
        return {name: self._index[name]["length"][indices] for name in names}

    def borrow(self, indices: Array) -> Columns:
        return self._columns(indices, self._views)

    def in_place(self, indices: Array) -> Columns:
        return self._columns(indices, self._scattered)

    def _scattered(self, field: Field, ranges: Array) -> Any:
        plain = field.kind == "image" and field.dense and field.name not in self._layouts
        if plain and field.shape and (mapped := self._files.mapped(ranges)):
            return Scattered(*mapped, field.shape)
        return self._values(field, ranges)

    def _columns(self, indices: Array, values: Callable[[Field, Array], Array]) -> Columns:
        columns = {name: column.take(indices, 0) for name, column in self._index.items()}
        for field in self._ranged:
            columns[field.name] = values(field, columns[field.name])
        return columns

    def _views(self, field: Field, ranges: Array) -> Array:
        if not (field.picture and field.encoding == "raw") or field.name in self._layouts:
            return self._values(field, ranges)
        views = self._files.read_views(ranges)
        if field.shape is None:
            return objects(views)
        return objects([np.ndarray(field.shape, field.dtype, view) for view in views])

    def _values(self, field: Field, ranges: Array) -> Array:
        if not field.dense:
            return objects(self._files.read_bytes(ranges))
        rows = self._files.read_rows(ranges, field.nbytes)
        if layout := self._layouts.get(field.name):
            return layout.applied(rows.view(layout.dtype).reshape(len(rows), *layout.shape))
        return np.ndarray((len(rows), *(field.shape or ())), field.dtype, rows)

    def reading_ahead(self) -> Self:
        ahead = copy.copy(self)
        ahead._files = self._files.reading_ahead()
        return ahead

    def close(self) -> None:
        self._files.close()
