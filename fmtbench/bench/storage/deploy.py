"""Getting a run's data onto each storage."""

import secrets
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
from fmtbench.core.resources import cache_home
from fmtbench.core.urls import Place, Url
from fmtbench.storage.stores import store_at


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
    copy: Place
    if storage.mounted:
        copy = stack.enter_context(scratch_folder(Path(storage.path)))
        require_space(copy, size)
    else:
        copy = stack.enter_context(_scratch_bucket(Url(storage.path)))
    try:
        store_at(copy).put_files(folder, names)
    except OSError as error:
        raise StorageError(
            f"Cannot copy the data to {storage.path}: {cause(error)}. "
            "Check that storage, or measure fewer samples with --limit."
        ) from error
    return copy


@contextmanager
def _scratch_bucket(parent: Url) -> Iterator[Url]:
    """A bucket has no locks, so a locked folder here tells a later run what was abandoned."""
    url = parent / f"{PREFIX}{secrets.token_hex(8)}"
    cache_home().mkdir(parents=True, exist_ok=True)
    with scratch_folder(cache_home()) as folder:
        (folder / BUCKET_NOTE).write_text(url)
        try:
            yield url
        finally:
            try:
                empty_bucket(url)
            except StorageError as error:
                leave_for_later(folder)
                warnings.warn(f"{error} The next run on a bucket will try again.", stacklevel=1)
