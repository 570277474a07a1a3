"""What `convert` wrote, on a disk or in a bucket."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fmtbench import formats
from fmtbench.core.columns import Array, offsets_of
from fmtbench.core.errors import DatasetError, UnsupportedError, UsageError
from fmtbench.core.index import INDEX, IndexFile, is_inline
from fmtbench.core.manifest import MANIFEST, Manifest, damaged
from fmtbench.core.urls import WRITABLE, Place, Url
from fmtbench.dataset.base import Traits, no_labels
from fmtbench.dataset.stored import ContainerDataset
from fmtbench.formats.direct import DirectReader
from fmtbench.storage import engine
from fmtbench.storage.bucket import Bucket, NoSuchObjectError
from fmtbench.storage.files import Disk, check_size


class ConvertedDataset(ContainerDataset):
    def __init__(self, place: Place, reader: str, options: dict[str, Any]) -> None:
        self.path = place if isinstance(place, Url) else place.absolute()
        # In a bucket, names start from its URL.
        folder = self.path if isinstance(self.path, Path) else Path()
        manifest, self._index, disk = (
            _in_bucket(place) if isinstance(place, Url) else _on_disk(folder)
        )
        if manifest.format not in formats.EVERY_FORMAT:
            raise damaged(place / MANIFEST, f"it names an unknown format, {manifest.format!r}")
        self._describe(manifest, reader)
        container = formats.load(self.format)
        kind = DirectReader if self.reader == "direct" else container.reader
        unknown = options.keys() - {name for variant in kind.variants for name in variant}
        if unknown:
            raise UsageError(f"This {reader} reader has no option {min(unknown)!r}.")
        if self.reader == "direct":
            paths = [str(folder / file.name) for file in manifest.files]
            files = disk.ranged(paths, [file.size for file in manifest.files])
            index = self._index.columns(manifest, list(self.fields))
            self._reader = DirectReader(
                self.fields, index, files, container.arrangements(self.fields)
            )
        elif isinstance(place, Url) and not container.reader.reads_buckets:
            raise UnsupportedError(
                f"The library of {self.format} cannot read from a bucket. Use the direct reader."
            )
        else:
            self._reader = container.reader(folder, manifest, disk, **options)

    @cached_property
    def traits(self) -> Traits:
        if not isinstance(self.path, Url):
            return super().traits
        # A bucket needs long blocks, and those of shuffled samples are each a mix already.
        least = Traits.least_blocks if self.manifest.settings.get("keep_order", True) else 12
        files = offsets_of([part.count for part in self.manifest.parts])
        return replace(super().traits, least_blocks=least, files=files)

    @cached_property
    def keys(self) -> Sequence[str]:
        return self._index.keys()

    @cached_property
    def labels(self) -> Array:
        if "label" not in self.fields or not is_inline(self.fields["label"]):
            raise no_labels(self)
        return self._index.columns(self.manifest, ["label"])["label"]

    def _undecodable(self, name: str, index: int, reason: str) -> DatasetError:
        return damaged(self.path, f"the {name} of {self.keys[index]!r} does not decode ({reason})")


def _on_disk(folder: Path) -> tuple[Manifest, IndexFile, Disk]:
    manifest = Manifest.read(folder)
    disk = Disk(folder, witness=folder / MANIFEST)
    disk.each(lambda file: check_size(str(folder / file.name), file.size), manifest.files)
    return manifest, IndexFile(folder / INDEX), disk


def _in_bucket(url: Url) -> tuple[Manifest, IndexFile, Disk]:
    bucket = Bucket(url)
    manifest, index, bucket.tags = engine.aside(_fetch_beginning, bucket)
    return manifest, IndexFile(url / INDEX, index), bucket


def manifest_in(bucket: Bucket) -> Manifest:
    try:
        return Manifest.parse(bucket.read(MANIFEST), bucket.url / MANIFEST)
    except NoSuchObjectError:
        raise DatasetError(
            f"There is no {bucket.url / MANIFEST}. Give the folder of one format that `fmtbench "
            f"convert` has finished, such as {bucket.url / 'hdf5'}."
        ) from None


def _fetch_beginning(bucket: Bucket) -> tuple[Manifest, bytes, dict[str, str | None]]:
    manifest = manifest_in(bucket)
    index = bucket.read(INDEX)
    if hashlib.sha256(index).hexdigest() not in (
        f.sha256 for f in manifest.files if f.name == INDEX
    ):
        raise damaged(bucket.url / INDEX, "it is not the manifest's, or is being replaced")
    # A web server has no listing, so there each answer is checked instead.
    if bucket.url.scheme not in WRITABLE:
        return manifest, index, {}
    listing = bucket.listing()
    for file in manifest.files:
        if listing.get(file.name, [None])[0] != file.size:
            raise damaged(bucket.url / file.name, "it is missing, or has been truncated or changed")
    return manifest, index, {name: tag for name, (_, tag) in listing.items()}
