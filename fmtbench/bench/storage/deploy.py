"""Getting a run's data onto each storage."""

import secrets
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from fmtbench.bench.storage.scratch import (
    BUCKET_NOTE,
    PREFIX,
    empty_bucket,
    leave_for_later,
    require_space,
    scratch_folder,
)
from fmtbench.bench.storage.spec import Storage
from fmtbench.core.errors import StorageError, cause
from fmtbench.core.urls import Place, Url
from fmtbench.storage.bucket import Bucket
from fmtbench.storage.home import cache_home


def why_unavailable(storage: Storage) -> str | None:
    if storage.profile is not None:
        with tempfile.TemporaryDirectory() as empty:
            try:
                storage.emulate(Path(empty)).close()
            except StorageError as error:
                return str(error)
    return None


def with_fallback(storage: Storage) -> Storage:
    """Over HTTP, where a disk cannot be mounted and that can be done."""
    served = replace(storage, over_http=True)
    return served if why_unavailable(storage) and not why_unavailable(served) else storage


def deploy(
    folder: Path, files: Iterable[str], size: int, storage: Storage, stack: ExitStack
) -> Place:
    """Copies `files`, of `size` bytes in all, and returns what stands for `folder` there."""
    if storage.path is None:
        return folder
    names = [str(Path(file).relative_to(folder)) for file in files]
    if isinstance(storage.path, Url):
        bucket = stack.enter_context(_scratch_bucket(storage.path))
        bucket.put_files(folder, names)
        return bucket.url
    copy = stack.enter_context(scratch_folder(storage.path))
    require_space(copy, size)
    try:
        for name in names:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, copy / name)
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
