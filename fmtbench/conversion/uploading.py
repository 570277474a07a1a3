"""A conversion whose output is a bucket.

Each shard is uploaded as soon as it is written, so only its receipt stays on this machine. A
bucket has no renaming. Instead, new shards are numbered on from those of an earlier dataset,
which stays whole until its manifest is replaced. An append is done in the same way.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fmtbench.conversion.staging import (
    SKIPPED,
    STAGING,
    Staging,
    is_our_name,
    next_shard,
    require_shards,
    switch,
)
from fmtbench.core.errors import DatasetError, StorageError
from fmtbench.core.index import INDEX
from fmtbench.core.manifest import MANIFEST, Manifest
from fmtbench.core.resources import cache_home
from fmtbench.core.urls import Place, Url
from fmtbench.storage.bucket import Bucket, NoSuchObjectError
from fmtbench.storage.engine import in_subprocess
from fmtbench.storage.stores import store_at


def staging_for(out: Place, stragglers: bool) -> Staging:
    """A rename publishes in one step, so it is used wherever the storage has a folder."""
    store = store_at(out)
    store.require_writable()
    return Staging(Path(out)) if store.folder else BucketStaging(Url(out), stragglers)


class BucketStaging(Staging):
    uploads = True

    def __init__(self, out: Url, stragglers: bool) -> None:
        """`stragglers` is whether tasks may go on uploading after the conversion has failed."""
        super().__init__(cache_home() / "uploads" / hashlib.sha256(out.encode()).hexdigest()[:32])
        self.out, self._stragglers = out, stragglers
        self._targets: list[Bucket] = []

    def manifest_at(self, target: Place) -> Manifest | None:
        return in_subprocess(_manifest, Bucket(Url(target)))

    def holds_datasets(self) -> bool:
        names = in_subprocess(Bucket(Url(self.out)).listing)
        return any(name.endswith(f"/{MANIFEST}") and name.count("/") <= 2 for name in names)

    def names_in(self, target: Place) -> set[str]:
        return {name.partition("/")[0] for name in in_subprocess(Bucket(Url(target)).listing)}

    def skipped_at(self, target: Place) -> bytes:
        with suppress(NoSuchObjectError):
            return in_subprocess(Bucket(Url(target)).read, SKIPPED)
        return b""

    def check(self, target: Place, overwrite: bool) -> None:
        names = self.names_in(target)
        # What an unfinished conversion has uploaded is no dataset yet, and may go.
        self.check_names(target, names, overwrite or (STAGING in names and MANIFEST not in names))

    def first_shard(self, targets: Sequence[Place]) -> int:
        return next_shard(filter(None, map(self.manifest_at, targets)))

    def claim(self, targets: Sequence[Place]) -> None:
        self._targets = [Bucket(Url(target)) for target in targets]
        in_subprocess(_mark, self._targets)

    def is_published(self, staged: Path, target: Place) -> bool:
        return (staged / MANIFEST).exists() and Manifest.read(staged) == self.manifest_at(target)

    def publish(self, staged: Path, target: Place) -> None:
        in_subprocess(_publish, staged, Bucket(Url(target)))
        self._stragglers = False

    extend = publish

    def clear(self) -> None:
        super().clear()
        # Should the store be out of reach, the marks stay, and the next conversion there sweeps.
        with suppress(StorageError):
            if self._targets:
                in_subprocess(_sweep, self._targets, self._stragglers)


def _manifest(bucket: Bucket) -> Manifest | None:
    with suppress(DatasetError):
        return bucket.manifest()
    return None


def _mark(buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        bucket.put(STAGING, b"The shards beside this file are being written by fmtbench.\n")


def _publish(staged: Path, bucket: Bucket) -> None:
    sizes = {name: size for name, (size, _) in bucket.listing().items()}
    require_shards(staged, bucket.place, sizes)
    # A dataset that has lost its index has nothing to keep whole.
    earlier = _manifest(bucket) if INDEX in sizes else None
    switch(staged, earlier, lambda name: bucket.put(name, bucket.read(INDEX)), bucket.put)


def _sweep(buckets: Sequence[Bucket], keep_marks: bool) -> None:
    """Removes the shards that no manifest lists: an earlier dataset's, or an abandoned one's."""
    for bucket in buckets:
        manifest = _manifest(bucket)
        listed = (
            {MANIFEST, *(file.name for file in manifest.files + manifest.notes)} if manifest else ()
        )
        ours = [name for name in bucket.listing() if is_our_name(name.partition("/")[0])]
        bucket.delete(
            [*(name for name in ours if name not in listed), *[STAGING] * (not keep_marks)]
        )
