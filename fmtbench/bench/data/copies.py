"""The copies of the data that a run measures."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError
from fmtbench.core.schema import Fields
from fmtbench.core.urls import Place, Url
from fmtbench.dataset.converted import ConvertedDataset
from fmtbench.dataset.foreign import ForeignDataset
from fmtbench.dataset.stored import FolderDataset, StoredDataset
from fmtbench.foreign.catalog import Catalog
from fmtbench.sources.table import Table
from fmtbench.storage.bucket import Bucket
from fmtbench.storage.pagecache import files_under


@dataclass(frozen=True)
class Subject:
    format: str
    encoding: str
    # Within the data folder of each storage.
    folder: str
    # What each sample must look like when it is delivered.
    checksums: Array
    bytes_on_disk: int
    # The mean size of a sample's values.
    sample_bytes: float
    conversion_seconds: float | None = None
    # For loose files.
    table: Table | None = None
    fields: Fields | None = None
    # For a control, the step on the way from the source to a dataset that it stands for.
    control: str | None = None
    # Whether it is in an encoding that the run tries of its own accord.
    extra: bool = False
    # Of a dataset that the run did not make.
    path: str | None = None
    # Of a dataset that another tool wrote.
    catalog: Catalog | None = None

    def open(
        self, data: Place, reader: str, options: dict[str, Any], strictly: bool = True
    ) -> StoredDataset:
        """`strictly` refuses to let one reader stand in for the other."""
        place = data / self.folder
        dataset: StoredDataset
        if self.table is not None and self.fields is not None:
            root, disk = (Path(), Bucket(place)) if isinstance(place, Url) else (place, None)
            return FolderDataset(replace(self.table, root=root), self.fields, reader, disk)
        if self.catalog is None:
            dataset = ConvertedDataset(place, reader, options)
        else:
            dataset = ForeignDataset(replace(self.catalog, root=Path(place)), reader)
        if strictly and dataset.reader != reader:
            raise UnsupportedError("its samples have no byte ranges for the direct reader")
        return dataset

    def files(self, data: Path) -> Iterator[str]:
        if self.catalog is None:
            return files_under(data / self.folder)
        return (str(data / file.name) for file in self.catalog.manifest.files)

    def describe(self) -> dict[str, Any]:
        kept = ("format", "encoding", "control", "bytes_on_disk", "sample_bytes")
        return {name: getattr(self, name) for name in (*kept, "conversion_seconds", "path")}


@dataclass(frozen=True)
class Data:
    folder: Path
    subjects: list[Subject]
    count: int
    # In the whole source, of which `count` were taken.
    source_count: int
    classes: int
    # Of one sample as it is delivered.
    decoded_bytes: int
    shape: tuple[int, ...] | None
    # The size that images are brought to, if they are.
    size: str | None = None
    # What the loader must resize to, where the datasets do not settle it.
    loader_size: str | None = None
    notes: tuple[str, ...] = ()
