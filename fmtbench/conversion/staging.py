"""Where a conversion works, and how its result replaces what was there.

Everything is built in one hidden folder inside the output, and each format is moved into place
by a rename once all are complete. An append moves its shards in beside the earlier ones, where
they count for nothing until the manifest is replaced. Both folders are reached through the gate
of a lease, so a writer that has lost its lease can change neither.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmtbench.conversion.leases import STAGING, DiskLease, Lease, is_lease
from fmtbench.conversion.names import SKIPPED, SPARE_INDEX, is_our_name, is_shard, unlisted
from fmtbench.core import libc
from fmtbench.core.errors import DatasetError, StorageError, cause
from fmtbench.core.index import INDEX
from fmtbench.core.manifest import (
    COPY,
    COPY_RECORD,
    COPY_SKIPPED,
    MANIFEST,
    VERSION,
    Manifest,
    datasets_under,
    is_dataset,
    write_atomically,
)
from fmtbench.core.urls import Place
from fmtbench.sources.files.walk import is_litter

# Shards that were finished for another version of the manifest are of no use.
_PLAN = f"plan-{VERSION}.json"


class Staging:
    # Whether each shard goes to `out` as soon as it is written.
    uploads = False

    def __init__(self, out: Path) -> None:
        self.out: Place = out
        self._home, self.folder = out, out / STAGING
        # Whether the finished shards stay for --resume, should this conversion not complete.
        self.keep = True
        # By the folder that each is for. The first is for the staging folder.
        self._leases: dict[Place, Lease] = {}

    @contextmanager
    def locked(self, targets: Sequence[Place]) -> Iterator[None]:
        """Keeps other writers from these datasets, whichever output they reach them by."""
        if self._leases:
            yield
            return
        try:
            with ExitStack() as stack:
                stack.callback(self._leases.clear)
                stack.callback(setattr, self, "folder", self.folder)
                home = stack.enter_context(DiskLease(self._home).holding())
                self._leases[Path(os.path.realpath(self._home))], self.folder = home, home.gate
                for place in sorted({*map(self._holder, targets)} - {*self._leases}, key=str):
                    self._leases[place] = stack.enter_context(self._lease(place).holding())
                with self._working(home):
                    yield
        except OSError as error:
            raise StorageError(
                f"Cannot write to {self.out}: {cause(error)}. Choose another output folder."
            ) from error

    def _holder(self, target: Place) -> Place:
        return Path(os.path.realpath(target)).parent

    def _lease(self, place: Place) -> Lease:
        return DiskLease(Path(place))

    @contextmanager
    def _working(self, home: Lease) -> Iterator[None]:
        try:
            self._restore()
            yield
        except Exception:
            # Any step may be the one that finds its gate shut, and would blame the storage.
            with suppress(OSError, StorageError):
                self.require_leases()
            raise
        finally:
            if home.is_held():
                self._restore()
                if not (self.keep and self.has_work()):
                    self.clear()

    def require_leases(self) -> None:
        if not all(lease.is_held() for lease in self._leases.values()):
            raise overtaken(self.out) from None

    def _gated(self, target: Place) -> Path:
        lease = self._leases.get(self._holder(target))
        if not isinstance(lease, DiskLease):  # A link has been turned elsewhere.
            raise overtaken(target)
        return lease.gate / ".." / Path(os.path.realpath(target)).name

    def _restore(self) -> None:
        """Puts back a dataset that was moved aside for one that never came."""
        for aside in self.folder.glob("split-*/*.old"):
            target = self._home / aside.parent.name.removeprefix("split-") / aside.stem
            if not target.exists() and aside.with_suffix("").exists():
                aside.rename(target)
        self._record_copy()

    def _record_copy(self) -> None:
        """A copy's record lies beside it, and so cannot be moved in the same step."""
        staged = self.folder / "split-"
        for name in (name for name in (COPY_SKIPPED, COPY_RECORD) if (staged / name).exists()):
            if self.is_published(staged / COPY, self._home / COPY):
                (staged / name).replace(self.folder / ".." / name)

    def has_work(self) -> bool:
        return os.path.exists(self.folder / _PLAN) and any(self.folder.glob("split-*/*.npz"))

    def has_conversion(self) -> bool:
        """Whether its work is a whole conversion's, and not an append's."""
        with suppress(FileNotFoundError):  # Another writer has just finished.
            return self.has_work() and "earlier" not in self.read_plan()["asked"]
        return False

    def was_publishing(self) -> bool:
        return any(self.folder.glob(f"split-*/*/{MANIFEST}")) or any(self.folder.glob("*/*.inode"))

    def clear(self) -> None:
        # The plan goes first: without it, whatever a kill leaves is plainly rubbish.
        (self.folder / _PLAN).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if not is_lease(path.name):
                remove(path)

    def read_plan(self) -> Any:
        return json.loads((self.folder / _PLAN).read_bytes())

    def write_plan(self, plan: Any) -> None:
        write_atomically(self.folder / _PLAN, json.dumps(plan).encode())

    def manifest_at(self, target: Place) -> Manifest | None:
        return Manifest.read(Path(target)) if is_dataset(Path(target)) else None

    def check(self, target: Place, overwrite: bool) -> None:
        if os.path.islink(target) or (os.path.exists(target) and not os.path.isdir(target)):
            raise DatasetError(
                f"{target} exists and is not a folder. Choose another output folder."
            )
        self.check_names(target, self.names_in(target), overwrite)

    def check_names(self, target: Place, found: Collection[str], overwrite: bool) -> None:
        """Whether a folder that holds these may be replaced."""
        names = {name for name in found if not is_litter(name)} - self.leftovers(found)
        ours = {*filter(is_our_name, names)} if {MANIFEST, INDEX} & {*found} else set()
        with suppress(DatasetError):  # With no manifest to read, there are only the names to go by.
            if manifest := self.manifest_at(target):
                ours -= {*filter(is_shard, unlisted(names, manifest))}
        for name in sorted(names - ours):
            raise DatasetError(
                f"{target} already exists and holds {name!r}, which fmtbench did not make and "
                "will not replace. Move it away, or choose another output folder."
            )
        if names and not overwrite:
            raise DatasetError(
                f"{target} already exists. "
                "Pass --append to add to it or --overwrite to replace it, or choose another folder."
            )

    def leftovers(self, names: Collection[str]) -> set[str]:
        """Of a dataset's folder, those that an unfinished writer may have put there."""
        return {*filter(is_our_name, names)} - {MANIFEST} if STAGING in names else set()

    def holds_datasets(self) -> bool:
        return bool(datasets_under(Path(self.out)))

    def names_in(self, target: Place) -> set[str]:
        return {*os.listdir(target)} if os.path.exists(target) else set()

    def note_at(self, target: Place, name: str) -> bytes:
        """Empty if the user has not kept it."""
        path = Path(target, name)
        return path.read_bytes() if path.exists() else b""

    def check_extension(self, target: Place, manifest: Manifest) -> None:
        """Shards that the manifest does not list are removed only if a writer has left them."""
        names = self.names_in(target)
        for name in sorted(filter(is_shard, unlisted(names, manifest) - self.leftovers(names))):
            raise DatasetError(
                f"{target} holds {name!r}, which is named like a file of the dataset and is not "
                "one. Move it away."
            )

    def first_shard(self, targets: Sequence[Place]) -> int:
        return 0

    def claim(self, shards: Mapping[Place, range]) -> None:
        """Called before shards of these numbers are written. A disk needs no such notice."""

    def skipped_list(self, target: Place) -> Place:
        return target / SKIPPED

    def is_published(self, staged: Path, target: Place) -> bool:
        """Whether a conversion that was cut short had already moved this format into place."""
        note = staged.with_suffix(".inode")
        there = note.exists() and os.path.exists(target)
        return there and note.read_text() == str(os.stat(target).st_ino)

    def publish(self, staged: Path, target: Place) -> None:
        """An earlier dataset ends up in the staging folder, and goes with it."""
        target = self._gated(target)
        write_atomically(staged.with_suffix(".inode"), b"%d" % staged.stat().st_ino)
        _sync(staged)
        if not (target.exists() and libc.exchange(staged, target)):
            if target.exists():
                target.rename(staged.with_suffix(".old"))
            staged.rename(target)
        self._record_copy()
        _sync(target.parent)

    def extend(self, staged: Path, target: Place) -> None:
        """Moves new shards into a dataset, whose staged manifest lists them behind its own."""
        folder, manifest = self._gated(target), Manifest.read(staged)
        # Shards that another append left there may have the very names and sizes of ours.
        mark = hashlib.sha256(repr(manifest.files[:-1]).encode()).hexdigest().encode()
        if self.note_at(folder, STAGING) != mark:
            _remove_all(folder, filter(is_shard, _strays(folder)))
            write_atomically(staged / STAGING, mark)
            (staged / STAGING).replace(folder / STAGING)
        for shard in (path for path in [*staged.iterdir()] if is_shard(path.name)):
            if os.path.lexists(folder / shard.name):
                remove(folder / shard.name)
            shard.rename(folder / shard.name)
        files = {file.name: folder / file.name for file in manifest.files}
        sizes = {name: path.stat().st_size for name, path in files.items() if path.exists()}
        require_shards(manifest, target, sizes)
        _sync(folder)
        _switch(staged, folder)
        _remove_all(folder, _strays(folder))
        (folder / STAGING).unlink()


def overtaken(place: Place) -> DatasetError:
    return DatasetError(
        f"Another conversion took over {place} while this one was interrupted. "
        "The datasets there are whole. Run this one again."
    )


def require_shards(manifest: Manifest, target: Place, sizes: Mapping[str, int]) -> None:
    for file in manifest.files[:-1]:
        if sizes.get(file.name) != file.size:
            raise DatasetError(
                f"{target / file.name} was written earlier, and is now missing or changed. "
                "Run this conversion again."
            )


def _switch(staged: Path, folder: Path) -> None:
    """Replaces a dataset's own files one by one, so that it is whole after every step.

    An index and a manifest cannot be replaced in one step. So the earlier manifest first turns
    to a spare copy of its index, and the earlier dataset stays until the last step.
    """

    def put(name: str, file: Path) -> None:
        file.replace(folder / name)
        _sync(folder)

    if (earlier := Manifest.read(folder)).index.name == INDEX:
        spare, interim = staged / SPARE_INDEX, staged / "earlier.json"
        spare.unlink(missing_ok=True)
        try:
            os.link(folder / INDEX, spare)
        except OSError:  # This storage has no hard links.
            write_atomically(spare, (folder / INDEX).read_bytes())
        put(SPARE_INDEX, spare)
        files = [*earlier.files[:-1], replace(earlier.index, name=SPARE_INDEX)]
        write_atomically(interim, replace(earlier, files=files, notes=[]).to_bytes())
        put(MANIFEST, interim)
    for name in (*(note.name for note in Manifest.read(staged).notes), INDEX, MANIFEST):
        put(name, staged / name)


def _strays(folder: Path) -> set[str]:
    return unlisted(os.listdir(folder), Manifest.read(folder))


def _remove_all(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        remove(folder / name)


def remove(path: Path) -> None:
    if path.is_dir():
        # A task on an executor cannot be stopped, and may put files there as they are removed.
        for _ in range(3):
            shutil.rmtree(path, ignore_errors=True)
        if path.exists():
            shutil.rmtree(path)
    else:
        path.unlink()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Not every filesystem can.
        os.fsync(descriptor)
    os.close(descriptor)
