"""A conversion whose output is a bucket.

Each shard is uploaded as soon as it is written, so only its receipt stays on this machine. A
bucket has no renaming, and cannot refuse the requests of a writer that has lost its lease. Three
rules make those harmless:

- A writer claims numbers above all that are in use, and every object that it uploads has one.
- The manifest is replaced only if it is still the one that was there at the claim.
- An object is deleted only once no manifest can come to list it.
"""

import hashlib
import math
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from fmtbench.conversion.leases import STAGING, BucketLease, Lease
from fmtbench.conversion.names import (
    SKIPPED,
    is_our_name,
    next_shard,
    number_of,
    numbered,
    unlisted,
)
from fmtbench.conversion.staging import Staging, overtaken, require_shards
from fmtbench.core.errors import DatasetError, StorageError
from fmtbench.core.manifest import MANIFEST, Manifest, write_atomically
from fmtbench.core.resources import cache_home
from fmtbench.core.urls import Place, Url
from fmtbench.storage.bucket import Bucket, NoSuchObjectError, Version
from fmtbench.storage.engine import in_subprocess
from fmtbench.storage.stores import store_at

_CLAIMS = "claims.json"


def staging_for(out: Place, stragglers: bool) -> Staging:
    """A rename publishes in one step, so it is used wherever the storage has a folder."""
    store = store_at(out)
    store.require_writable()
    return Staging(Path(out)) if store.folder else BucketStaging(Url(out), stragglers)


@dataclass(frozen=True)
class Claim:
    """On the numbers from `first` up to `end`, in one dataset's folder."""

    first: int
    end: int
    # The object that tells other writers of it.
    mark: str
    # Of the manifest at that time.
    version: Version | None


class BucketStaging(Staging):
    uploads = True

    def __init__(self, out: Url, stragglers: bool) -> None:
        """`stragglers` is whether tasks may go on uploading after the conversion has failed."""
        super().__init__(cache_home() / "uploads" / hashlib.sha256(out.encode()).hexdigest()[:32])
        self.out, self._stragglers = out, stragglers
        self._claims: dict[str, Claim] = {}

    def _holder(self, target: Place) -> Place:
        return Url(str(target).rpartition("/")[0])

    def _lease(self, place: Place) -> Lease:
        return BucketLease(Url(place))

    @contextmanager
    def _working(self, home: Lease) -> Iterator[None]:
        if home.ousted:  # That writer may yet upload under the numbers that it claimed.
            super().clear()
        with suppress(FileNotFoundError):
            saved = (self.folder / _CLAIMS).read_bytes()
            self._claims = msgspec.json.decode(saved, type=dict[str, Claim])
        try:
            with super()._working(home):
                yield
        finally:
            if not home.is_held():
                self._sweep()

    def require_leases(self) -> None:
        try:
            super().require_leases()
        except DatasetError:
            self.keep = False  # The next writer's manifest voids the claims.
            raise

    def manifest_at(self, target: Place) -> Manifest | None:
        return in_subprocess(_manifest, Bucket(Url(target)))

    def holds_datasets(self) -> bool:
        names = in_subprocess(Bucket(Url(self.out)).listing)
        return any(name.endswith(f"/{MANIFEST}") and name.count("/") <= 2 for name in names)

    def names_in(self, target: Place) -> set[str]:
        return _tops(in_subprocess(Bucket(Url(target)).listing))

    def note_at(self, target: Place, name: str) -> bytes:
        with suppress(NoSuchObjectError):
            return in_subprocess(Bucket(Url(target)).read, name)
        return b""

    def check(self, target: Place, overwrite: bool) -> None:
        self.check_names(target, self.names_in(target), overwrite)

    def leftovers(self, names: Collection[str]) -> set[str]:
        # The mark of an earlier release has no number.
        end = max((number_of(n) or math.inf for n in names if n.startswith(STAGING)), default=0)
        return {name for name in names if is_our_name(name) and number_of(name) < end} - {MANIFEST}

    def first_shard(self, targets: Sequence[Place]) -> int:
        """From the names, since a manifest may be unreadable and does not list what is claimed."""
        names = {name for target in targets for name in self.names_in(target)}
        marks = (number_of(name) for name in names if name.startswith(STAGING))
        return max([*marks, *(number_of(name) + 1 for name in filter(is_our_name, names)), 0])

    def claim(self, shards: Mapping[Place, range]) -> None:
        new: dict[str, Claim] = {}
        try:
            for target, numbers in shards.items():
                bucket, made = Bucket(Url(target)), self._claims.get(str(target))
                if made is None:
                    new[str(target)] = in_subprocess(_claim, bucket, numbers)
                elif not in_subprocess(_stands, bucket, made):
                    self.keep = False
                    raise overtaken(target)
            # Only now are the numbers ours: no later writer had begun, and each will see the marks.
            self.require_leases()
        except DatasetError:
            for place, claim in new.items():
                in_subprocess(Bucket(Url(place)).delete, [claim.mark])
            raise
        self._claims |= new
        write_atomically(self.folder / _CLAIMS, msgspec.json.encode(self._claims))

    def skipped_list(self, target: Place) -> Place:
        return target / numbered(SKIPPED, self._claims[str(target)].first)

    def is_published(self, staged: Path, target: Place) -> bool:
        ours = staged / MANIFEST
        return ours.exists() and ours.read_bytes() == self.note_at(target, MANIFEST)

    def publish(self, staged: Path, target: Place) -> None:
        self.require_leases()
        try:
            in_subprocess(_publish, staged, Bucket(Url(target)), self._claims[str(target)])
        except DatasetError:
            self.keep = False
            raise
        self._stragglers = False

    extend = publish

    def clear(self) -> None:
        self._sweep()
        super().clear()

    def _sweep(self) -> None:
        claims, self._claims = self._claims, {}
        # Should the store be out of reach, the marks stay, and the next conversion there sweeps.
        with suppress(StorageError):
            for target, claim in claims.items():
                in_subprocess(_sweep, Bucket(Url(target)), claim, self._stragglers)


def _tops(paths: Iterable[str]) -> set[str]:
    return {path.partition("/")[0] for path in paths}


def _manifest(bucket: Bucket) -> Manifest | None:
    with suppress(NoSuchObjectError):
        return Manifest.parse(bucket.read(MANIFEST), bucket.name_of(MANIFEST))
    return None


def _claim(bucket: Bucket, numbers: range) -> Claim:
    mark = f"{STAGING}-{numbers.stop:05d}-{secrets.token_hex(6)}"
    claim = Claim(numbers.start, numbers.stop, mark, bucket.version(MANIFEST))
    bucket.put(mark, b"The shards beside this file are being written by fmtbench.\n")
    return claim


def _stands(bucket: Bucket, claim: Claim) -> bool:
    return bucket.version(MANIFEST) == claim.version and bucket.version(claim.mark) is not None


def _publish(staged: Path, bucket: Bucket, claim: Claim) -> None:
    if not _stands(bucket, claim):
        raise overtaken(bucket.place)
    manifest = Manifest.read(staged)
    require_shards(manifest, bucket.place, {n: size for n, (size, _) in bucket.listing().items()})
    own = [*manifest.notes, manifest.index]
    *notes, index = renamed = [replace(file, name=numbered(file.name, claim.first)) for file in own]
    for file, uploaded in zip(own, renamed, strict=True):
        bucket.put(uploaded.name, staged / file.name)
    manifest = replace(manifest, files=[*manifest.files[:-1], index], notes=notes)
    manifest.write(staged)
    if not bucket.replace(MANIFEST, manifest.to_bytes(), claim.version):
        raise overtaken(bucket.place)


def _sweep(bucket: Bucket, claim: Claim, keep_mark: bool) -> None:
    """Removes what a claim that has come to its end leaves unused."""
    paths = bucket.listing()
    names, marks = _tops(paths), set() if keep_mark else {claim.mark}
    if bucket.version(MANIFEST) == claim.version:
        # Once the mark has gone, its numbers may be another writer's.
        first = claim.first if claim.mark in names else claim.end
        unused = {n for n in names if is_our_name(n) and number_of(n) >= first} - {MANIFEST}
    else:
        # The new manifest has voided this claim and all before it.
        try:
            manifest = bucket.manifest()
        except DatasetError:
            return
        unused, end = unlisted(names, manifest), min(next_shard([manifest]), claim.end)
        marks |= {n for n in names - {claim.mark} if n.startswith(STAGING) and number_of(n) <= end}
    unused = {name for name in unused if number_of(name) < claim.end}
    bucket.delete([path for path in paths if path.partition("/")[0] in unused])
    bucket.delete([*marks & names])
