"""What another tool wrote, as a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fmtbench.core.columns import Array, checksum
from fmtbench.core.errors import SourceError, UsageError, require_choice
from fmtbench.core.index import is_inline
from fmtbench.core.schema import MODES, Field
from fmtbench.core.text import pattern_for
from fmtbench.dataset.base import no_labels
from fmtbench.dataset.stored import ContainerDataset
from fmtbench.formats.discovery.catalog import Catalog, catalog_of, with_classes
from fmtbench.formats.discovery.find import ForeignFiles
from fmtbench.formats.discovery.readers import ForeignDirectReader, ForeignLibraryReader
from fmtbench.sources.classes import class_names
from fmtbench.sources.resolve import SourceOptions
from fmtbench.storage.stores import store_at


def catalogs_of(
    splits: Mapping[str, ForeignFiles], options: SourceOptions, mode: str | None
) -> dict[str, Catalog]:
    """For each split. All share one class mapping."""
    if options.columns or options.masks or options.root:
        raise UsageError(
            f"--columns, --masks and --root describe image files, and this is a dataset in "
            f"{next(iter(splits.values())).format}. Name its fields with --fields."
        )
    catalogs = {
        name: _in_mode(catalog_of(found, options.fields), mode) for name, found in splits.items()
    }
    named = {tuple(catalog.manifest.classes) for catalog in catalogs.values()} - {()}
    if options.classes is None and len(named) <= 1:
        return catalogs
    given = options.classes or sorted({name for classes in named for name in classes})
    classes = class_names(given, options.charset)
    # A test split often has no labels.
    labelled = [name for name, catalog in catalogs.items() if "label" in catalog.manifest.fields]
    return catalogs | {name: with_classes(catalogs[name], classes) for name in labelled or catalogs}


def _in_mode(catalog: Catalog, mode: str | None) -> Catalog:
    """Image files can be decoded to any mode. Raw pixels have theirs."""
    if mode is None:
        return catalog
    require_choice("mode", mode, MODES)

    def decoded(field: Field) -> Field:
        if field.kind != "image" or field.encoding == "raw":
            return field
        dtype, channels = MODES[mode]
        return replace(
            field, mode=mode, dtype=dtype, shape=field.shape and (*field.shape[:2], channels)
        )

    fields = {name: decoded(field) for name, field in catalog.manifest.fields.items()}
    return replace(catalog, manifest=replace(catalog.manifest, fields=fields))


class ForeignDataset(ContainerDataset):
    def __init__(self, catalog: Catalog, reader: str = "direct") -> None:
        self.catalog, parts = catalog, catalog.manifest.parts
        self.path = catalog.root / pattern_for([part.name for part in parts])
        self._describe(catalog.manifest, reader)
        self.notes, store = [*self.notes, *catalog.notes], store_at(catalog.root)
        if self.reader == "direct":
            self._reader = ForeignDirectReader(catalog, store)
        else:
            self._reader = ForeignLibraryReader(catalog, store, library=reader == "library")

    @property
    def keys(self) -> Sequence[str]:
        return self.catalog.keys

    @property
    def labels(self) -> Array:
        if "label" not in self.fields or not is_inline(self.fields["label"]):
            raise no_labels(self)
        return self.catalog.index["label"]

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
