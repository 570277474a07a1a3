"""Reading a foreign dataset by its catalog."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, Columns, objects, stack, take
from fmtbench.core.errors import SourceError, UnsupportedError
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import Field
from fmtbench.formats import load
from fmtbench.formats.base import StreamReader
from fmtbench.formats.direct import DirectReader
from fmtbench.formats.discovery.assembly import Binding, Catalog
from fmtbench.formats.discovery.recognise import reading
from fmtbench.formats.scanning import Rows
from fmtbench.formats.survey import classified
from fmtbench.images.codec import encode
from fmtbench.images.headers import stored_size
from fmtbench.images.masks import turned_mask
from fmtbench.storage.base import Store


def _column(field: Field, binding: Binding, values: Sequence[Any] | Array) -> Array:
    """Parsed values, as a reader gives them."""
    layout = binding.layout
    if layout is None:
        return objects([*values])
    if field.dense and isinstance(values, np.ndarray) and values.dtype != object:
        return layout.applied(values.astype(layout.dtype, copy=False))
    arrays = [classified(value)[1].astype(layout.dtype, copy=False) for value in values]
    if field.dense:
        return layout.applied(np.stack(arrays).reshape(len(arrays), *layout.shape))
    return objects([encode(layout.applied(array[None])[0], "raw") for array in arrays])


def _in_files(catalog: Catalog) -> Manifest:
    fields = {name: field for name, field in catalog.manifest.fields.items() if not field.listed}
    return replace(catalog.manifest, fields=fields)


def _with_targets(catalog: Catalog, indices: Array, columns: Columns) -> Columns:
    """Its masks and its boxes, as they lie on the upright images."""
    fields = catalog.manifest.fields
    is_file = "image" in fields and fields["image"].encoding == "original"
    for name in (name for name, field in fields.items() if field.kind == "mask" and is_file):
        masks = [*columns[name]]
        for row, (image, index) in enumerate(zip(columns["image"], indices, strict=True)):
            where = f"The {name} of {catalog.keys[index]!r} in {catalog.root}"
            if (ids := turned_mask(masks[row], image, catalog.drawn_on, where)) is not None:
                masks[row] = ids if fields[name].dense else encode(ids, "raw")
        columns[name] = stack(masks, len(masks)) if fields[name].dense else objects(masks)
    if catalog.boxes is None:
        return columns
    placed = []
    for image, index in zip(columns["image"], indices.tolist(), strict=True):
        where = f"{catalog.keys[index]!r} in {catalog.root}"
        try:
            size = stored_size(bytes(image) if isinstance(image, memoryview) else image)
            placed.append(catalog.boxes.placed(index, size, catalog.drawn_on, where))
        except (OSError, ValueError) as error:
            raise SourceError(
                f"Cannot place the boxes of {where}: {error}. Convert the dataset with --on-error "
                "skip to go on without it."
            ) from error
    each = zip(("boxes", "labels"), zip(*placed, strict=True), strict=True)
    return columns | {n: objects([v.tobytes() for v in own]) for n, own in each if n in fields}


class ForeignDirectReader(DirectReader):
    def __init__(self, catalog: Catalog, store: Store) -> None:
        manifest, self._catalog, self._bindings = _in_files(catalog), catalog, catalog.bindings
        layouts = {n: each.layout for n, each in self._bindings.items() if each.layout}
        super().__init__(store, manifest, catalog.index, layouts)
        self._scanner = load(manifest.format).scanner
        self.unmovable = manifest.settings["unmovable"]
        self.holds_gil = any(each.piece is not None for each in self._bindings.values())

    def read(self, indices: Array) -> Columns:
        return _with_targets(self._catalog, indices, super().read(indices))

    def borrow(self, indices: Array) -> Columns:
        return _with_targets(self._catalog, indices, super().borrow(indices))

    def _values(self, field: Field, ranges: Array) -> Array:
        binding, manifest = self._bindings[field.name], self._catalog.manifest
        if binding.piece is None:
            return super()._values(field, ranges)
        pieces = self._files.read_bytes(ranges)
        with reading(self._catalog.root, manifest.format):
            values = [self._scanner.parse(binding.piece, data)[binding.theirs] for data in pieces]
            return _column(field, binding, values)


class ForeignLibraryReader(StreamReader[Rows]):
    """Without `library` it stands in for the direct reader, and needs no framework."""

    def __init__(self, catalog: Catalog, store: Store, library: bool) -> None:
        settings = catalog.manifest.settings
        if library and (reason := settings["beyond_library"]):
            raise UnsupportedError(f"In {catalog.root}, {reason}. Use the direct reader.")
        super().__init__(store, _in_files(catalog), use_framework=library)
        self._catalog, self.unmovable = catalog, settings["unmovable"]
        self._scanner, self._library = load(catalog.manifest.format).scanner, library
        self._scanner.asked, self._scanner.in_order = settings["asked"], settings["in_order"]
        self.fast_decoding = not library
        self.streams = self.streams if self._scanner.streams else None
        self._inline = {n: c for n, c in catalog.index.items() if is_inline(self.fields[n])}
        self._bindings = {n: b for n, b in catalog.bindings.items() if n not in self._inline}

    def read(self, indices: Array) -> Columns:
        columns = take(self._inline, indices) | (super().read(indices) if self._bindings else {})
        return _with_targets(self._catalog, indices, {name: columns[name] for name in self.fields})

    def open(self, part: str) -> Rows:
        beside, format = (
            self._catalog.manifest.settings["beside"].get(part, {}),
            self.manifest.format,
        )
        wanted = defaultdict[str, dict[str, str]](dict)
        homes = {b.theirs: beside.get(b.theirs, (part, b.theirs)) for b in self._bindings.values()}
        for binding in self._bindings.values():
            file, name = homes[binding.theirs]
            wanted[file][name] = binding.layout.dtype if binding.layout else ""
        with reading(self.path(part), format):
            opened = {f: self._scanner.open(self.path(f), wanted[f], self._library) for f in wanted}

        def values(rows: Array) -> dict[str, Any]:
            read = {file: each(rows) for file, each in opened.items()}
            return {ours: read[file][name] for ours, (file, name) in homes.items()}

        return values

    def read_part(self, handle: Rows, rows: Array) -> Columns:
        values = handle(rows)
        return {n: _column(self.fields[n], b, values[b.theirs]) for n, b in self._bindings.items()}
