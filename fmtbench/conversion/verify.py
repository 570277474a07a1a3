"""Whether a dataset is still as it was written, and still says what its source does."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.conversion.dataset_source import source_of
from fmtbench.conversion.prepare import BadSampleError, prepare
from fmtbench.core.coco import extras_among, extras_of
from fmtbench.core.columns import Array, checksum
from fmtbench.core.errors import DatasetError, SourceError, cause
from fmtbench.core.manifest import MANIFEST, File, is_intact
from fmtbench.core.resources import usable_cores
from fmtbench.core.schema import Resize, name_of
from fmtbench.core.urls import Place
from fmtbench.dataset.converted import ConvertedDataset
from fmtbench.dataset.opening import read_source
from fmtbench.images import codec
from fmtbench.sources.options import PathLike, SourceOptions
from fmtbench.sources.samples.base import Source
from fmtbench.storage.base import STREAM_BUFFER, Store
from fmtbench.storage.bucket import NoSuchObjectError
from fmtbench.storage.stores import store_at

_READ_AT_ONCE = 64
_MISSING = "is missing"


def damage_in(folder: Place) -> list[str]:
    """A line for each file that is not as it was written."""
    store = store_at(folder)
    try:
        manifest = store.manifest()
    except DatasetError as error:
        return [str(error)]

    found = {} if is_intact(store.read(MANIFEST)) else {MANIFEST: "has been changed"}
    found |= damaged_files(store, manifest.files)
    # The list of skipped files is a note to people, which they may delete.
    found |= {n: why for n, why in damaged_files(store, manifest.notes).items() if why != _MISSING}
    if found and store.manifest() != manifest:
        return damage_in(folder)  # A writer replaced it meanwhile, which is no damage.
    return [f"{folder / name} {problem}" for name, problem in found.items()]


def damaged_files(store: Store, files: Sequence[File]) -> dict[str, str]:
    """What is wrong with each of these that is not as it was written."""

    def damage(file: File) -> str | None:
        try:
            return _difference(store, file)
        except (FileNotFoundError, NoSuchObjectError):
            return _MISSING
        except OSError as error:
            return f"cannot be read: {cause(error)}"

    with ThreadPoolExecutor(store.transfers or usable_cores()) as pool:
        found = zip(files, pool.map(damage, files), strict=True)
        return {file.name: problem for file, problem in found if problem}


def _difference(store: Store, file: File) -> str | None:
    digest, size = hashlib.sha256(), 0
    with store.open(file.name) as stream:
        while chunk := stream.read(STREAM_BUFFER):
            digest.update(chunk)
            size += len(chunk)
    if size != file.size:
        change = "truncated" if size < file.size else "longer than it was"
        return f"is {change}: it has {size:,} bytes, not {file.size:,}"
    return None if digest.hexdigest() == file.sha256 else "has changed: its SHA-256 differs"


def differences_from(folder: Place, paths: Sequence[PathLike], options: SourceOptions) -> list[str]:
    """As `differences`, for sources that are read as the dataset's own were."""
    manifest = store_at(folder).manifest()
    options = replace(
        options,
        classes=manifest.classes or None,
        captions="all" if name_of("texts", manifest.fields) else "each",
        plain_columns=name_of("boxes", manifest.fields) is None,
    )
    reading = read_source(paths, options, search=False)
    if reading.converted:
        raise SourceError(f"{paths[0]} is converted. Give the original files as --source.")
    split = "" if "" in reading.splits else Path(folder).absolute().parent.name
    if split not in reading.splits:
        raise SourceError(f"Which split is {folder}? Give that split's folder as --source.")
    with tempfile.TemporaryDirectory(prefix="fmtbench-") as room:
        source = source_of(reading, split, Path(room))
        source.make_ready()
        return differences(folder, source)


def differences(folder: Place, source: Source) -> list[str]:
    """A line for each sample on which a sound dataset and its source disagree."""
    with ConvertedDataset(folder) as dataset:
        if (
            (source.kinds.keys() ^ dataset.fields.keys())
            - extras_among(source.kinds)
            - extras_of(dataset.fields)
        ):
            return [
                f"{folder} has the fields {', '.join(dataset.fields)}, and the source "
                f"{', '.join(source.kinds)}. Give the options that it was converted with."
            ]
        source.match_columns(dataset.headings)
        names = [*dataset.origins.names(dataset.keys)]
        rows = np.arange(len(names))
        in_files = (names[index] for index in dataset.traits.indices_at(rows))
        stored: Counter[tuple[str, int | None]]
        stored = Counter(zip(in_files, stored_checksums(dataset, rows), strict=True))
        converted = source_checksums(dataset, source, range(len(source)))
        wanted = Counter(zip(source.origins.names(source.keys), converted, strict=True))
    extra, lacking = (
        {key for key, _ in one - other} for one, other in ((stored, wanted), (wanted, stored))
    )
    unreadable = {key for key, found in wanted if found is None}
    return [
        *(f"{key} differs from the source" for key in sorted(extra & lacking)),
        *(f"{key} is no longer in the source" for key in sorted(extra - lacking)),
        # What cannot be read was rightly skipped.
        *(f"{key} is only in the source" for key in sorted(lacking - extra - unreadable)),
    ]


def _checksum(dataset: ConvertedDataset, values: dict[str, Any]) -> int:
    """Of the pixels where we chose the encoder, since another version may write other bytes."""
    compared = (
        values[name]
        if field.encoding == "original" or field.listed or not isinstance(values[name], bytes)
        else codec.decode(values[name], field)
        for name, field in dataset.fields.items()
    )
    return checksum(*compared)


def stored_checksums(dataset: ConvertedDataset, rows: Array) -> Iterator[int]:
    """Of the samples in these rows of its files."""
    for first in range(0, len(rows), _READ_AT_ONCE):
        columns = dataset.read(dataset.traits.indices_at(rows[first : first + _READ_AT_ONCE]))
        for row in zip(*columns.values(), strict=True):
            yield _checksum(dataset, dict(zip(columns, row, strict=True)))


def source_checksums(
    dataset: ConvertedDataset, source: Source, indices: Sequence[int]
) -> Iterator[int | None]:
    """Of these samples as `dataset` would store them, or None for one that cannot be read."""
    size, quality = map(dataset.manifest.settings.get, ("resize", "quality"))
    resize = Resize(**size) if size else None
    found = {n: replace(f, resize=resize if f.picture else None) for n, f in dataset.fields.items()}
    # With no shapes, a sample that changed its shape is a difference and not an error.
    stored = {name: replace(field, shape=None) for name, field in dataset.fields.items()}

    def one(index: int) -> int | None:
        try:
            return _checksum(dataset, prepare(source, index, found, stored, quality).values)
        except BadSampleError:
            return None

    with ThreadPoolExecutor(usable_cores()) as pool:
        for first in range(0, len(indices), 16 * _READ_AT_ONCE):
            some = indices[first : first + 16 * _READ_AT_ONCE]
            yield from (pool.map if source.thread_safe else map)(one, some)
