"""A folder of the file system: a local disk, or any mount."""

import os
import resource
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from fmtbench.core.columns import Array
from fmtbench.core.errors import DatasetError
from fmtbench.core.index import IndexFile
from fmtbench.core.manifest import MANIFEST, Manifest, datasets_under
from fmtbench.storage.base import STREAM_BUFFER, R, Ranged, Store, T
from fmtbench.storage.files import RangedFiles, check_size, read_whole

# Opening a file cannot be hinted, so opens overlap on this many threads.
OPEN_THREADS = 32
# Treating cold data as cached is slow, so it takes this many reads in a row that touch no disk.
QUIET_READS = 6
_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "overlay", "apfs", "hfs"}
_MEMORY = {"tmpfs", "ramfs"}


@dataclass(frozen=True)
class Mount:
    """What kind of storage lies under a path."""

    device: str
    filesystem: str

    @property
    def in_memory(self) -> bool:
        return self.filesystem in _MEMORY

    @property
    def local(self) -> bool:
        """Known to be local. Anything else is treated as slow and liable to fail."""
        return self.filesystem in _DISKS or self.in_memory

    def describe(self) -> str:
        if self.in_memory:
            return f"{self.filesystem}, which is memory and not a disk"
        name = Path(os.path.realpath(self.device)).name
        if name.startswith(("vd", "xvd")):
            return f"{self.filesystem} on a virtual disk"
        block = Path(os.path.realpath(f"/sys/class/block/{name}"))
        # A partition keeps its queue in the folder above.
        for flag in (block / "queue/rotational", block.parent / "queue/rotational"):
            if self.device.startswith("/dev/") and flag.exists():
                spins = flag.read_text().strip() == "1"
                return f"{self.filesystem} on {'a spinning disk' if spins else 'an SSD'}"
        return self.filesystem


def mount_of(path: Path | str) -> Mount:
    real = Path(os.path.realpath(path))
    above = [p for p in psutil.disk_partitions(all=True) if real.is_relative_to(p.mountpoint)]
    if not above:
        return Mount("", "unknown")
    # Of two mounts at one place, the later covers the earlier.
    nearest = max(reversed(above), key=lambda partition: len(partition.mountpoint))
    return Mount(nearest.device, nearest.fstype)


class Disk(Store):
    folder: Path

    def __init__(self, folder: Path) -> None:
        # Absolute, so that an open dataset outlives a change of the working folder.
        self.place = self.folder = folder.absolute()
        self._given = folder
        self._quiet_reads = self._blocks_read = 0
        # The manifest when the dataset was opened, and the latest with its size and time.
        self._opened: Manifest | None = None
        self._latest: tuple[object, Manifest] | None = None

    @cached_property
    def local(self) -> bool:
        return mount_of(self.folder).local

    @property
    def warm(self) -> bool:
        return self._quiet_reads >= QUIET_READS and self.local

    def describe(self) -> str:
        return mount_of(self.folder).describe()

    def datasets(self, search: bool = True) -> Sequence[Path]:
        return datasets_under(self._given, 2 if search else 0)

    def manifest(self) -> Manifest:
        return Manifest.read(self.folder)

    def open_dataset(self) -> tuple[Manifest, IndexFile]:
        self._latest = self._status(), (manifest := self.manifest())
        self._opened = manifest
        self.each(lambda file: check_size(self.name_of(file.name), file.size), manifest.files)
        index = self.folder / manifest.index.name
        return manifest, _OpenIndex(index, disk=self, count=manifest.count)

    def _status(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = os.stat(self.folder / MANIFEST)
            return status.st_size, status.st_mtime_ns
        return None

    def modified(self) -> object:
        return self._opened and self._status()

    def check_unreplaced(self) -> None:
        if self._opened is not None:
            self.latest_manifest()

    def latest_manifest(self) -> Manifest:
        """Of the open dataset, which may have been appended to, and must not have been replaced."""
        assert self._opened and self._latest
        if (status := self._status()) != self._latest[0]:
            if not (manifest := self.manifest()).grew_from(self._opened):
                raise DatasetError(f"{self.folder} was replaced while it was open. Open it again.")
            self._latest = status, manifest
        return self._latest[1]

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
        if self.warm or len(items) <= 1:
            return [action(item) for item in items]
        threads = min(OPEN_THREADS, len(items))
        shares = [items[first::threads] for first in range(threads)]
        with ThreadPoolExecutor(threads, "fmtbench-open") as pool:
            done = list(pool.map(lambda share: [action(item) for item in share], shares))
        return [done[at % threads][at // threads] for at in range(len(items))]


@dataclass(frozen=True, kw_only=True)
class _OpenIndex(IndexFile):
    """Keys and labels are read when they are first wanted, and the file may be another by then."""

    disk: Disk
    count: int

    def arrays(self, names: Sequence[str]) -> list[Array]:
        latest = self.disk.latest_manifest()
        arrays = IndexFile(self.disk.folder / latest.index.name).arrays(names)
        if latest.count == self.count:
            return arrays
        ends = {"keys.text": None, "keys.offsets": self.count + 1}
        return [a[: ends.get(name, self.count)] for name, a in zip(names, arrays, strict=True)]


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
