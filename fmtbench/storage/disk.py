"""A folder of the file system: a local disk, or any mount."""

import os
import resource
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from fmtbench.core.columns import Array
from fmtbench.core.errors import DatasetError, ReplacedError
from fmtbench.core.index import IndexFile
from fmtbench.core.manifest import MANIFEST, File, Manifest, datasets_under
from fmtbench.storage.base import STREAM_BUFFER, R, Ranged, Store, T
from fmtbench.storage.files import RangedFiles, check_size, read_whole
from fmtbench.storage.handles import brief_files
from fmtbench.storage.mounts import Mount, mount_of
from fmtbench.storage.pagecache import is_bypassed

# Opening a file cannot be hinted, so opens overlap on this many threads.
OPEN_THREADS = 32
# Treating cold data as cached is slow, so it takes this many reads in a row that touch no disk.
QUIET_READS = 6


class _Status(NamedTuple):
    device: int
    inode: int
    size: int
    time: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Status":
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


def _status(path: Path | str) -> _Status | None:
    try:
        return _Status.of(os.stat(path))
    except OSError:  # Reading it reports that.
        return None


class Disk(Store):
    folder: Path

    def __init__(self, folder: Path) -> None:
        # Absolute, so that an open dataset outlives a change of the working folder.
        self.place = self.folder = folder.absolute()
        self._given, self._manifest_path = folder, str(self.folder / MANIFEST)
        self._quiet_reads = self._blocks_read = 0
        # The manifest when the dataset was opened, and the latest with its size and time.
        self._opened: Manifest | None = None
        self._latest: tuple[object, Manifest] | None = None
        self._first_status: _Status | None = None
        # By path, how each file of the open dataset was when it was last seen.
        self._seen: dict[str, _Status] = {}
        self._samples: Sequence[str] = ()

    def locate(self, names: Sequence[str]) -> None:
        self._samples = [*dict.fromkeys(map(self.name_of, names))]

    @cached_property
    def _mounts(self) -> dict[str, Mount]:
        """Each that the data lies on, by the path of something there."""
        paths = {status.device: path for path, status in self._seen.items()}
        # A folder that is remote itself needs no look at its files, which would be slow.
        if self._samples and mount_of(self.folder).local:
            found = zip(self._at_once(_status, self._samples), self._samples, strict=True)
            paths |= {status.device: path for status, path in found if status}
        return {path: mount_of(path) for path in paths.values() or [str(self.folder)]}

    @cached_property
    def local(self) -> bool:
        return all(mount.local for mount in self._mounts.values())

    @cached_property
    def takes_hints(self) -> bool:
        mounts = self._mounts.items()
        return all(m.takes_hints and not (m.fuse and is_bypassed(path)) for path, m in mounts)

    @property
    def warm(self) -> bool:
        return self._quiet_reads >= QUIET_READS and self.local

    def describe(self) -> str:
        return " and ".join(sorted({mount.describe() for mount in self._mounts.values()}))

    def datasets(self, search: bool = True) -> Sequence[Path]:
        return datasets_under(self._given, 2 if search else 0)

    def manifest(self) -> Manifest:
        return Manifest.read(self.folder)

    def open_dataset(self) -> tuple[Manifest, IndexFile]:
        self._first_status = _status(self._manifest_path)
        self._latest = self._first_status, (manifest := self.manifest())
        self._opened = manifest
        self.watch(manifest.files[:-1])
        check_size(self.name_of(manifest.index.name), manifest.index.size)
        index = self.folder / manifest.index.name
        return manifest, _OpenIndex(index, disk=self, count=manifest.count)

    def watch(self, files: Sequence[File]) -> None:
        def seen(file: File) -> tuple[str, _Status]:
            path = self.name_of(file.name)
            return path, _Status.of(check_size(path, file.size))

        self._seen = dict(self.each(seen, files))

    def modified(self) -> object:
        return self._opened and _status(self.folder / MANIFEST)

    def was_rewritten(self) -> bool:
        return self._first_status != _status(self._manifest_path)

    def check_unreplaced(self, name: str | None = None) -> None:
        if self._opened is not None:
            self.latest_manifest()
        if name is None or (path := self.name_of(name)) not in self._seen:
            return
        before, now = self._seen[path], _status(path)
        if now is None or now == before:
            return
        # A converted dataset can tell from the content whether the file was merely touched.
        if self._opened is None and (now.size, now.time) != (before.size, before.time):
            raise ReplacedError(f"{path} was changed while it was open. Open it again.")
        self._seen[path] = now
        self.changes += 1

    def latest_manifest(self) -> Manifest:
        """Of the open dataset, which may have been appended to, and must not have been replaced."""
        assert self._opened and self._latest
        if (status := _status(self._manifest_path)) != self._latest[0]:
            if not (manifest := self.manifest()).grew_from(self._opened):
                raise ReplacedError(f"{self.folder} was replaced while it was open. Open it again.")
            self._latest = status, manifest
        return self._latest[1]

    def latest_arrays(self, names: Sequence[str]) -> list[Array]:
        """Of its index. An append moves that, so the manifest must be the same afterwards."""
        while True:
            manifest = self.latest_manifest()
            try:
                arrays = IndexFile(self.folder / manifest.index.name).arrays(names)
            except DatasetError:
                if self.latest_manifest() == manifest:
                    raise
            else:
                if self.latest_manifest() == manifest:
                    return arrays

    def read(self, name: str) -> bytes:
        return read_whole(os.path.join(self.folder, name))

    def open(self, name: str) -> BinaryIO:
        return open(self.folder / name, "rb", buffering=STREAM_BUFFER)

    def ranged(self, names: Sequence[str], sizes: Sequence[int]) -> Ranged:
        return RangedFiles(self, [*map(self.name_of, names)], sizes)

    def seekable(self, name: str, size: int) -> Path:
        return self.folder / name

    def zarr_store(self) -> Any:
        from zarr.storage import LocalStore

        return LocalStore(self.folder, read_only=True)

    def free_bytes(self) -> float:
        return shutil.disk_usage(self.folder).free

    def put_files(self, source: Path, names: Sequence[str]) -> None:
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, self.folder / name)

    @contextmanager
    def watching(self, since_last: bool = False) -> Iterator[None]:
        # Block input is the one sign that needs no privilege: mincore lies about others' files.
        before = self._blocks_read if since_last else _blocks_read()
        yield
        self._blocks_read = _blocks_read()
        self._quiet_reads = self._quiet_reads + 1 if self._blocks_read == before else 0

    def each(self, action: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return [action(item) for item in items] if self.warm else self._at_once(action, items)

    @staticmethod
    def _at_once(action: Callable[[T], R], items: Sequence[T]) -> list[R]:
        def do(share: Sequence[T]) -> list[R]:
            with brief_files():
                return [action(item) for item in share]

        if len(items) <= 1:
            return [action(item) for item in items]
        threads = min(OPEN_THREADS, len(items))
        shares = [items[first::threads] for first in range(threads)]
        with ThreadPoolExecutor(threads, "fmtbench-open") as pool:
            done = list(pool.map(do, shares))
        return [done[at % threads][at // threads] for at in range(len(items))]


@dataclass(frozen=True, kw_only=True)
class _OpenIndex(IndexFile):
    """Keys and labels are read when they are first wanted, and the file may be another by then."""

    disk: Disk
    count: int

    def arrays(self, names: Sequence[str]) -> list[Array]:
        arrays = self.disk.latest_arrays(names)
        if self.disk.latest_manifest().count == self.count:
            return arrays
        ends = {"keys.text": None, "keys.offsets": self.count + 1}
        return [a[: ends.get(name, self.count)] for name, a in zip(names, arrays, strict=True)]


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
