"""Whether a dataset is still as it was written, and still says what its source does."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.conversion.prepare import BadSampleError, prepare
from fmtbench.conversion.staging import SKIPPED
from fmtbench.core.errors import DatasetError, cause
from fmtbench.core.manifest import MANIFEST, File, Manifest, is_intact, sha256_of
from fmtbench.core.resources import usable_cores
from fmtbench.core.schema import Resize
from fmtbench.core.urls import Place, Url
from fmtbench.dataset.converted import ConvertedDataset, manifest_in
from fmtbench.images import codec
from fmtbench.sources.base import Source
from fmtbench.storage.bucket import Bucket, NoSuchObjectError

_READ_AT_ONCE = 64


def damage_in(folder: Place) -> list[str]:
    """A line for each file that is not as it was written."""
    if isinstance(folder, Url):
        return _damage_in_bucket(Bucket(folder))
    try:
        manifest = Manifest.read(folder)
    except DatasetError as error:
        return [str(error)]
    problems = (
        []
        if is_intact((folder / MANIFEST).read_bytes())
        else [f"{folder / MANIFEST} has been changed"]
    )
    # The list of skipped files is a note to people, which they may delete.
    notes = [file for file in manifest.notes if (folder / SKIPPED).exists()]
    with ThreadPoolExecutor(usable_cores()) as pool:
        found = pool.map(lambda file: _damage(folder, file), manifest.files + notes)
        return [*problems, *filter(None, found)]


def _damage_in_bucket(bucket: Bucket) -> list[str]:
    def damage(file: File) -> str | None:
        try:
            with bucket.open(Path(file.name)) as stream:
                sound = hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256  # type: ignore[call-overload]
        except NoSuchObjectError:
            return f"{bucket.name_of(file.name)} is missing"
        return None if sound else f"{bucket.name_of(file.name)} has changed: its SHA-256 differs"

    files = manifest_in(bucket).files
    changed = (
        [] if is_intact(bucket.read(MANIFEST)) else [f"{bucket.url / MANIFEST} has been changed"]
    )
    return [*changed, *filter(None, bucket.each(damage, files))]


def _damage(folder: Path, file: File) -> str | None:
    path = folder / file.name
    try:
        size = path.stat().st_size
        if size != file.size:
            change = "truncated" if size < file.size else "longer than it was"
            return f"{path} is {change}: it has {size:,} bytes, not {file.size:,}"
        return (
            None if sha256_of(path) == file.sha256 else f"{path} has changed: its SHA-256 differs"
        )
    except FileNotFoundError:
        return f"{path} is missing"
    except OSError as error:
        return f"{path} cannot be read: {cause(error)}"


def differences(folder: Place, source: Source) -> list[str]:
    """A line for each sample on which a sound dataset and its source disagree."""
    with ConvertedDataset(folder, "direct", {}) as dataset:
        if source.kinds != {name: field.kind for name, field in dataset.fields.items()}:
            return [
                f"{folder} has the fields {', '.join(dataset.fields)}, and the source "
                f"{', '.join(source.kinds)}. Give the options that it was converted with."
            ]
        stored: Counter[tuple[str, int | None]]
        stored = Counter(zip(dataset.keys, _stored_checksums(dataset), strict=True))
        wanted = Counter(_source_checksums(dataset, source))
    extra, lacking = (
        {key for key, _ in one - other} for one, other in ((stored, wanted), (wanted, stored))
    )
    unreadable = {key for key, checksum in wanted if checksum is None}
    return [
        *(f"{key} differs from the source" for key in sorted(extra & lacking)),
        *(f"{key} is no longer in the source" for key in sorted(extra - lacking)),
        # What cannot be read was rightly skipped.
        *(f"{key} is only in the source" for key in sorted(lacking - extra - unreadable)),
    ]


def _checksum(dataset: ConvertedDataset, values: dict[str, Any]) -> int:
    """Of the pixels where we chose the encoder, since another version may write other bytes."""
    total = 0
    for name, field in dataset.fields.items():
        value = values[name]
        if isinstance(value, bytes) and field.encoding != "original":
            value = codec.decode(value, field)
        total = zlib.crc32(value if isinstance(value, bytes) else value.tobytes(), total)
    return total


def _stored_checksums(dataset: ConvertedDataset) -> Iterator[int]:
    for first in range(0, len(dataset), _READ_AT_ONCE):
        columns = dataset.read(np.arange(first, min(first + _READ_AT_ONCE, len(dataset))))
        for row in zip(*columns.values(), strict=True):
            yield _checksum(dataset, dict(zip(columns, row, strict=True)))


def _source_checksums(
    dataset: ConvertedDataset, source: Source
) -> Iterator[tuple[str, int | None]]:
    size = dataset.manifest.settings["resize"]
    resize = Resize(**size) if size else None
    found = {n: replace(f, resize=resize if f.picture else None) for n, f in dataset.fields.items()}
    # With no shapes, a sample that changed its shape is a difference and not an error.
    stored = {name: replace(field, shape=None) for name, field in dataset.fields.items()}

    def one(index: int) -> tuple[str, int | None]:
        try:
            return source.keys[index], _checksum(
                dataset, prepare(source, index, found, stored).values
            )
        except BadSampleError:
            return source.keys[index], None

    with ThreadPoolExecutor(usable_cores()) as pool:
        for first in range(0, len(source), 16 * _READ_AT_ONCE):
            yield from pool.map(one, range(first, min(first + 16 * _READ_AT_ONCE, len(source))))
