"""Samples packed into the files of some format, by `convert` or by another tool."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fmtbench import formats
from fmtbench.core.coco import CategoryIds
from fmtbench.core.columns import Array, Columns, checksum, objects, offsets_of, take
from fmtbench.core.errors import DatasetError, Error, SourceError, UsageError
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import MANIFEST, Manifest, damaged
from fmtbench.core.origins import Origins
from fmtbench.core.schema import Field
from fmtbench.core.text import pattern_for
from fmtbench.core.urls import Place
from fmtbench.dataset.base import Traits, no_labels, unless_ascending
from fmtbench.dataset.spot_checks import SpotChecks
from fmtbench.dataset.stored import StoredDataset
from fmtbench.formats.direct import DirectReader
from fmtbench.formats.discovery.catalog import Catalog
from fmtbench.formats.discovery.readers import ForeignDirectReader, ForeignLibraryReader
from fmtbench.sources.samples.headings import Headings
from fmtbench.storage.base import Store
from fmtbench.storage.pagecache import cached_share
from fmtbench.storage.stores import store_at

# The direct reader never touches the pages that only a format's library needs.
_NEARLY_ALL = 0.97


class ContainerDataset(StoredDataset):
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

    @abstractmethod
    def _inline(self, name: str) -> Array:
        """The values of a field that the index holds whole."""

    @cached_property
    def labels(self) -> Array:
        if "label" not in self.fields or not is_inline(self.fields["label"]):
            raise no_labels(self)
        return self._inline("label")

    def _values(self, field: Field) -> Array:
        return self._inline(field.name) if is_inline(field) else super()._values(field)

    def borrow(self, indices: Array) -> Columns:
        return self._reader.borrow(indices)

    def _stored_bytes(self) -> float:
        return self.manifest.payload / len(self)


class ConvertedDataset(ContainerDataset):
    """What `convert` wrote, on a disk or in a bucket."""

    # An earlier release may have stored a TIFF of several pages, to be read as its first.
    _strict = False

    def __init__(
        self, place: Place, reader: str = "direct", options: Mapping[str, Any] = {}
    ) -> None:
        while True:
            store = store_at(place)
            try:
                return self._open(store, reader, options)
            except Error:
                if not store.was_rewritten():
                    raise

    def _open(self, store: Store, reader: str, options: Mapping[str, Any]) -> None:
        self.path, (manifest, self._index) = store.place, store.open_dataset()
        if manifest.format not in formats.EVERY_FORMAT:
            raise damaged(self.path / MANIFEST, f"it names an unknown format, {manifest.format!r}")
        self._describe(manifest, reader)
        container = formats.load(self.format)
        kind = DirectReader if self.reader == "direct" else container.reader
        unknown = options.keys() - {name for variant in kind.variants for name in variant}
        if unknown:
            raise UsageError(f"This {reader} reader has no option {min(unknown)!r}.")
        if self.reader == "direct":
            index = self._index.columns(manifest, list(self.fields))
            self._reader = DirectReader(store, manifest, index, container.layouts(self.fields))
        else:
            self._reader = container.reader(store, manifest, **options)
        self._checks = SpotChecks(store, manifest, self._index)
        self._order = unless_ascending(self._index.order(manifest.count))

    def read(self, indices: Array) -> Columns:
        return self._checked(indices, self._reader.read)

    def borrow(self, indices: Array) -> Columns:
        return self._checked(indices, self._reader.borrow)

    def in_place(self, indices: Array) -> Columns:
        return self._checked(indices, self._reader.in_place)

    def lengths(self, indices: Array) -> Columns:
        reader, rows = self._reader, self.traits.rows_of(indices)
        return reader.lengths(rows) if isinstance(reader, DirectReader) else {}

    def in_memory(self) -> bool:
        folder = self._reader.store.folder
        if folder is None or not (self.traits.local and isinstance(self._reader, DirectReader)):
            return False
        paths = [str(folder / file.name) for file in self.manifest.files[:-1]]
        try:
            # The first file alone tells quickly that a large dataset is cold.
            shares = (cached_share(some, roughly=True) for some in (paths[:1], paths))
            return all((share or 0) > _NEARLY_ALL for share in shares)
        except OSError:  # Reading it will say what is wrong.
            return False

    def _checked(self, indices: Array, read: Callable[[Array], Columns]) -> Columns:
        rows = self.traits.rows_of(indices)
        columns = read(rows)
        if (wrong := self._checks.wrong_one(rows, columns)) is None:
            return columns
        key = self.keys[indices[wrong]]  # It fails if the whole dataset was replaced.
        # A value that does not even decode has a more exact cause.
        self.decode(indices[[wrong]], take(columns, slice(wrong, wrong + 1)))
        raise damaged(
            self._checks.file_of(rows[wrong]),
            f"{key!r} is not as it was written, so the file was changed, or swapped with another",
        )

    def close(self) -> None:
        super().close()
        self._checks.restart()

    @cached_property
    def traits(self) -> Traits:
        traits = replace(super().traits, order=self._order)
        if traits.block_bytes <= Traits.block_bytes:
            return traits
        # Few long blocks fit in a ring, but those of shuffled samples are each a mix already.
        settings = self.manifest.settings
        shuffled = not (settings.get("keep_order", True) or "appends" in settings)
        least = 12 if shuffled else Traits.least_blocks
        files = offsets_of([part.count for part in self.manifest.parts])
        return replace(traits, least_blocks=least, files=files)

    @property
    def _rows(self) -> Array:
        return self.traits.rows_of(np.arange(len(self)))

    @cached_property
    def keys(self) -> Sequence[str]:
        stored = self._index.keys()
        return stored if self._order is None else stored.take(self._rows)

    @property
    def origins(self) -> Origins:
        return self._index.origins(self.manifest).take(self._rows)

    @property
    def headings(self) -> Headings:
        return self.manifest.headings

    def _varying_sizes(self, field: Field, indices: Array) -> Array:
        """Only for what an earlier release stored must the files' headers be read."""
        sizes = self._index.sizes(self.manifest)[self.traits.rows_of(indices)]
        unknown = ~sizes.all(1)
        sizes[unknown] = super()._varying_sizes(field, indices[unknown])
        return sizes

    def ids_of_classes(self) -> CategoryIds:
        return self.manifest.category_ids

    def _table_headings(self) -> list[str]:
        return self.manifest.columns

    def _table_column(self, name: str) -> Array:
        column: Array = self._index.table(self.manifest, [name])[name][self._rows]
        return column

    def _inline(self, name: str) -> Array:
        column: Array = self._index.columns(self.manifest, [name])[name][self._rows]
        return column

    def _undecodable(self, name: str, index: int, reason: str) -> DatasetError:
        return damaged(self.path, f"the {name} of {self.keys[index]!r} does not decode ({reason})")


class ForeignDataset(ContainerDataset):
    def __init__(self, catalog: Catalog, reader: str = "direct") -> None:
        self.catalog, parts = catalog, catalog.manifest.parts
        self.path = catalog.root / pattern_for([part.name for part in parts])
        self._describe(catalog.manifest, reader)
        self.notes, store = [*self.notes, *catalog.notes], store_at(catalog.root)
        store.watch(self.manifest.files)
        in_files = {name: f for name, f in self.fields.items() if name not in catalog.texts}
        catalog = replace(catalog, manifest=replace(self.manifest, fields=in_files))
        if self.reader == "direct":
            self._reader = ForeignDirectReader(catalog, store)
        else:
            self._reader = ForeignLibraryReader(catalog, store, library=reader == "library")

    @property
    def keys(self) -> Sequence[str]:
        return self.catalog.keys

    def _inline(self, name: str) -> Array:
        return self.catalog.index[name]

    def read(self, indices: Array) -> Columns:
        return super().read(indices) | self._texts(indices)

    def borrow(self, indices: Array) -> Columns:
        return super().borrow(indices) | self._texts(indices)

    def _texts(self, indices: Array) -> Columns:
        texts = self.catalog.texts.items()
        return {n: objects([text.encode() for text in each.take(indices)]) for n, each in texts}

    def snapshot(self) -> object:
        # `labels` hands out the very array that is read.
        return super().snapshot(), "label" in self.fields and checksum(self.catalog.index["label"])

    def version(self) -> str:
        return f"{super().version()} {self.manifest.settings['stamp']} {self.fields}"

    def _undecodable(self, name: str, index: int, reason: str) -> SourceError:
        return SourceError(
            f"Cannot decode the {name} of {self.keys[index]!r} in {self.path}: {reason}. Convert "
            "the dataset with --on-error skip to go on without it."
        )
