"""Getting a run's data onto each storage, and saying what that storage is."""

import secrets
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fmtbench.bench.data.copies import Data
from fmtbench.bench.results.file import StorageInfo
from fmtbench.bench.storage.probe import probe_storage
from fmtbench.bench.storage.scratch import (
    BUCKET_NOTE,
    PREFIX,
    empty_bucket,
    leave_for_later,
    require_space,
    scratch_folder,
)
from fmtbench.bench.storage.spec import Storage
from fmtbench.core.errors import Error, StorageError, cause
from fmtbench.core.urls import Place, Url
from fmtbench.emulator.disk import EmulatedDisk, EmulatedStore
from fmtbench.storage.bucket import Bucket
from fmtbench.storage.home import cache_home
from fmtbench.storage.mounts import mount_of

_PROBE_SECONDS = 0.15


def why_unavailable(storage: Storage) -> str | None:
    if storage.profile is not None:
        with tempfile.TemporaryDirectory() as empty:
            try:
                kind = EmulatedStore if storage.over_http else EmulatedDisk
                kind(Path(empty), storage.profile).close()
            except StorageError as error:
                return str(error)
    return None


def why_unsupported(storage: Storage, data: Data) -> str | None:
    over_http = storage.over_http or isinstance(storage.path, Url)
    foreign = any(subject.catalog for subject in data.subjects)
    return (
        "another tool's dataset cannot be read over HTTP; convert it"
        if over_http and foreign
        else None
    )


def with_fallback(storage: Storage) -> Storage:
    """Over HTTP, where a disk cannot be mounted and that can be done."""
    served = replace(storage, over_http=True)
    return served if why_unavailable(storage) and not why_unavailable(served) else storage


def place(data: Data, storage: Storage, stack: ExitStack) -> Place:
    """Where this storage's trials take the data from."""
    if storage.path is None:
        return data.folder
    files = [Path(file) for subject in data.subjects for file in subject.files(data.folder)]
    names = [str(file.relative_to(data.folder)) for file in files]
    if isinstance(storage.path, Url):
        bucket = stack.enter_context(_scratch_bucket(storage.path))
        bucket.put_files(data.folder, names)
        return bucket.url
    copy = stack.enter_context(scratch_folder(storage.path))
    require_space(copy, sum(subject.bytes_on_disk for subject in data.subjects))
    try:
        for name in names:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(data.folder / name, copy / name)
    except OSError as error:
        raise StorageError(
            f"Cannot copy the data to {storage.path}: {cause(error)}. "
            "Check that storage, or measure fewer samples with --limit."
        ) from error
    return copy


@contextmanager
def _scratch_bucket(parent: Url) -> Iterator[Bucket]:
    """A bucket has no locks, so a locked folder here tells a later run what was abandoned."""
    bucket = Bucket(parent / f"{PREFIX}{secrets.token_hex(8)}")
    cache_home().mkdir(parents=True, exist_ok=True)
    with scratch_folder(cache_home()) as folder:
        (folder / BUCKET_NOTE).write_text(bucket.url)
        try:
            yield bucket
        finally:
            try:
                empty_bucket(bucket.url)
            except StorageError as error:
                leave_for_later(folder)
                warnings.warn(f"{error} The next run on a bucket will try again.", stacklevel=1)


def describe(storage: Storage, data: Data, local: Path) -> StorageInfo:
    if (profile := storage.profile) is not None:
        description = str(profile).replace(",", ", ")
        # An object store's bandwidth is for each connection, and so is no ceiling.
        link = None if profile.kind == "object" else profile.bandwidth
        return StorageInfo(storage.name, True, description, link, profile.iops, storage.over_http)
    if isinstance(storage.path, Url):
        return StorageInfo(storage.name, False, f"an object store ({storage.path.scheme})")
    info = StorageInfo(storage.name, False, mount_of(storage.path or data.folder).describe())
    # Ceilings are a help and not a need, so a storage that cannot be probed goes without.
    with suppress(Error, OSError):
        if storage.path or local.stat().st_dev == data.folder.stat().st_dev:
            found = probe_storage(storage, local, _PROBE_SECONDS)
            iops = None if found.cpu_bound else max(found.iops)
            return replace(info, bandwidth=found.bandwidth, iops=iops)
    return info
