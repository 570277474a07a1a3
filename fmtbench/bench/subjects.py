"""The copies of the data that a run measures."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fmtbench.core.columns import Array
from fmtbench.core.schema import Fields
from fmtbench.dataset.stored import ConvertedDataset, FolderDataset, StoredDataset
from fmtbench.sources.table import Table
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

    def open(self, data: Path, reader: str, options: dict[str, Any]) -> StoredDataset:
        if self.table is None or self.fields is None:
            return ConvertedDataset(data / self.folder, reader, options)
        return FolderDataset(replace(self.table, root=data / self.folder), self.fields, reader)

    def files(self, data: Path) -> Iterator[str]:
        return files_under(data / self.folder)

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
