"""The copies of the data that a run measures."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.bench.results.file import CopyInfo, VariantInfo
from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import Fields
from fmtbench.core.urls import Place
from fmtbench.dataset.converted import ConvertedDataset, ForeignDataset
from fmtbench.dataset.stored import FolderDataset, StoredDataset
from fmtbench.formats import load
from fmtbench.formats.discovery.catalog import Catalog
from fmtbench.sources.samples.table import Table
from fmtbench.storage.pagecache import files_under


@dataclass
class Copy(CopyInfo):
    """The samples in one format and one encoding."""

    # Within the data folder of each storage.
    folder: str = ""
    # What each sample must look like when it is delivered.
    checksums: Array = field(default_factory=lambda: np.empty(0, np.uint32))
    # The samples whose checksums are known, if not all are.
    checked: Array | None = None
    # For loose files.
    table: Table | None = None
    fields: Fields | None = None
    # Whether it is in an encoding that the run tries of its own accord.
    extra: bool = False
    # Of a dataset that another tool wrote.
    catalog: Catalog | None = None

    def open(
        self, data: Place, reader: str, options: dict[str, Any], strictly: bool = True
    ) -> StoredDataset:
        """`strictly` refuses to let one reader stand in for the other."""
        place = data / self.folder
        dataset: StoredDataset
        if self.table is not None and self.fields is not None:
            return FolderDataset(self.table, self.fields, reader, place)
        if self.catalog is None:
            dataset = ConvertedDataset(place, reader, options)
        else:
            dataset = ForeignDataset(replace(self.catalog, root=Path(place)), reader)
        if strictly and dataset.reader != reader:
            raise UnsupportedError("its samples have no byte ranges for the direct reader")
        return dataset

    def source_in(self, data: Path) -> Path:
        """What the user's own code is given in place of the source."""
        return data / self.folder / self.places.get("source", "")

    def files(self, data: Path) -> Iterator[str]:
        if self.catalog is None:
            return files_under(data / self.folder)
        return (str(data / file.name) for file in self.catalog.manifest.files)

    def describe(self) -> CopyInfo:
        return CopyInfo(**{name: getattr(self, name) for name in CopyInfo.__dataclass_fields__})


def size_of(copies: Iterable[Copy]) -> int:
    return sum(copy.bytes_on_disk for copy in copies)


def stored_copy(manifest: Manifest, data: Path, folder: str) -> Copy:
    """With no checksums yet."""
    name, encoding = manifest.format, next(iter(manifest.fields.values())).encoding
    sample_bytes = manifest.payload / manifest.count
    chunks = load(name).chunked and load(name).scanner.chunks(
        data / folder / manifest.parts[0].name
    )
    return Copy(
        name,
        encoding,
        None,
        manifest.size,
        sample_bytes,
        None,
        chunks=chunks or None,
        folder=folder,
    )


@dataclass(frozen=True)
class Data:
    folder: Path
    copies: list[Copy]
    count: int
    # In the whole source, of which `count` were taken.
    source_count: int
    classes: int
    # Of one sample as it is delivered, or under a transform, as it is given to that.
    decoded_bytes: int
    shape: tuple[int, ...] | None
    # The size that images are brought to, if they are.
    size: str | None = None
    # What the loader must resize to, where the datasets do not settle it.
    loader_size: str | None = None
    notes: tuple[str, ...] = ()
    # Where what each copy loses was learnt in making it.
    variants: list[VariantInfo] = field(default_factory=list)

    def files(self) -> Iterator[str]:
        return (file for copy in self.copies for file in copy.files(self.folder))
