"""Byte ranges of files, with many requests in flight, or from a mapping when they are cached."""

import copy
import ctypes
import io
import mmap
import os
import weakref
from collections.abc import Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from time import perf_counter
from typing import Self

import numpy as np

from fmtbench.core import buffers, forks, libc
from fmtbench.core.buffers import anonymous_file
from fmtbench.core.columns import Array, offsets_of
from fmtbench.core.errors import StorageError, cause
from fmtbench.core.manifest import damaged
from fmtbench.core.resources import spare_memory
from fmtbench.storage.base import Ranged, Span, Store
from fmtbench.storage.handles import Handles, KeptFile, OpenFiles

# A file's number, an offset in it, and the memory to fill from there.
_Read = tuple[int, int, memoryview]

# The kernel silently cuts a long hint: at about 1 MB, or on some mounts at 128 KiB. So each is
# given again from there on, which costs little where it was taken whole.
HINT_BYTES, SURE_HINT_BYTES = 512 * 1024, 128 * 1024
# Reading ahead takes whole blocks of this size, if the files fit in this share of spare memory.
AROUND_BYTES, AHEAD_SHARE = 256 * 1024, 0.25
MAX_FILE_BYTES = 1 << 30
# For all datasets together. A file takes two of the 65,530 mappings that a process may have.
MAX_FILES = 24_000
# A read that takes longer than this, beyond its copying, has waited for storage.
_CACHED_SECONDS, _COPY_RATE = 100e-6, 2e9
# Files that start on a huge-page boundary can be mapped with huge pages.
_ALIGNMENT = 2 << 20
_IOV_MAX = 1024


def unreadable(path: Path | str, error: OSError) -> StorageError:
    return StorageError(
        f"Cannot read {path}: {cause(error)}. Check that the file is there, that you may read it "
        "and that its storage is mounted."
    )


def check_size(path: str, expected: int) -> os.stat_result:
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from error
    if (size := status.st_size) != expected:
        change = "truncated" if size < expected else "changed"
        raise damaged(path, f"it was {change}, from {expected:,} bytes to {size:,}")
    return status


def read_whole(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_FILE_BYTES:
                raise StorageError(
                    f"{path} has {size:,} bytes, and a sample's file may have 1 GiB."
                )
            return file.readall()
    except OSError as error:
        raise unreadable(path, error) from error


class Mapping:
    """Many files mapped side by side, so that one gather can take a batch from all of them.

    It reserves addresses for every file at once and maps each on first use, holding none open.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._tails: dict[int, memoryview] = {}
        self._sink = _sink.get(None, lambda: KeptFile(anonymous_file(), "w")).fileno()
        starts = offsets_of([-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes])
        total = int(starts[-1]) + _ALIGNMENT
        self._address = libc.mmap(None, total, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)
        self.starts = starts + -self._address % _ALIGNMENT
        memory = (ctypes.c_uint8 * total).from_address(self._address)
        # Every view refers to `memory`, so the files stay mapped for as long as one is in use.
        weakref.finalize(memory, libc.munmap, self._address, total).atexit = False
        # For reading only, though not marked so, because torch has no read-only tensors.
        self.bytes = np.frombuffer(memoryview(memory), np.uint8)

    @classmethod
    def if_room(cls, sizes: Sequence[int]) -> "Mapping | None":
        with _mappings_lock:
            if len(sizes) + sum(len(each._sizes) for each in _mappings) > MAX_FILES:
                return None
            _mappings.add(mapping := cls(sizes))
            return mapping

    def is_sound(self, files: set[int]) -> bool:
        """Whether these files are mapped and still have their last pages.

        Touching a page that truncation took away raises SIGBUS, but the kernel only reports an
        error when it is asked to copy from one. That is ten times as quick as a stat of each.
        """
        try:
            tails = [self._tails[file] for file in files]
            return all(
                os.pwritev(self._sink, part := tails[first : first + _IOV_MAX], 0) == len(part)
                for first in range(0, len(tails), _IOV_MAX)
            )
        except (KeyError, OSError):
            return False

    def __contains__(self, file: int) -> bool:
        return file in self._tails

    def include(self, file: int, path: str) -> None:
        address, size = self._address + int(self.starts[file]), self._sizes[file]
        descriptor = os.open(path, os.O_RDONLY)
        try:
            libc.mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | libc.MAP_FIXED, descriptor)
        finally:
            os.close(descriptor)
        libc.madvise(address, size, mmap.MADV_RANDOM)
        end = int(self.starts[file]) + size
        self._tails[file] = self.bytes[end - 1 : end].data


_mappings: "weakref.WeakSet[Mapping]" = weakref.WeakSet()
_mappings_lock = forks.Lock()
# Where `is_sound` copies to.
_sink: Handles[KeptFile] = Handles()


class RangedFiles(Ranged):
    def __init__(self, disk: Store, paths: Sequence[str], sizes: Sequence[int]) -> None:
        super().__init__(disk, paths, sizes)
        self._files: Handles[io.FileIO] = OpenFiles()
        self._mapping: Handles[Mapping | None] = Handles()
        self._hinted = disk.takes_hints
        # When reading ahead: the blocks that have been asked for, by file and number.
        self._asked: set[tuple[int, int]] | None = None
        # Not known until a read needs it, since a pass from memory has no use for the answer.
        self._fits: bool | None = None

    def reading_ahead(self) -> Self:
        """Where the page cache can keep it all, a sample's neighbours will be wanted in time."""
        ahead = copy.copy(self)
        ahead._asked, ahead._fits = set(), None
        return ahead

    def close(self) -> None:
        self._files.clear()
        self._mapping.clear()

    def _mapped(self, ranges: Array) -> tuple[Array, Array] | None:
        # Only local files are ever warm: a mapped file that fails would kill the process.
        mapping = self._store.warm and self._mapping.get(None, lambda: Mapping.if_room(self._sizes))
        if not mapping:
            return None
        files, offsets = ranges["file"], ranges["offset"]
        touched = set(files.tolist())
        if not mapping.is_sound(touched):
            self._store.check_unreplaced()
            for file in touched:
                check_size(self._names[file], self._sizes[file])
                if file not in mapping:
                    self._store.check_unreplaced(self._names[file])
                    mapping.include(file, self._names[file])
        return mapping.bytes, mapping.starts[files] + offsets

    def _joined(self, spans: list[Span]) -> Array:
        edges = [0, *accumulate(map(itemgetter(2), spans))]
        buffer = buffers.empty((edges[-1],), np.uint8)
        targets = map(buffer.data.__getitem__, map(slice, edges, edges[1:]))
        reads = [(file, at, target) for (file, at, _), target in zip(spans, targets, strict=True)]
        if not self._hinted:
            self._fetch_unhinted(reads)
            return buffer
        groups = [(file, [*own]) for file, own in groupby(reads, itemgetter(0))]
        if all(file in self._files for file, _ in groups):
            self._fetch(groups)
        else:
            self._store.each(lambda group: self._fetch([group]), groups)
        return buffer

    def _fetch_unhinted(self, reads: list[_Read]) -> None:
        """In turn while they come from a cache. Once one waits, threads overlap the rest."""

        def fetch(read: _Read) -> None:
            self._fetch([(read[0], [read])], hint=False)

        for done, read in enumerate(reads, 1):
            due = perf_counter() + _CACHED_SECONDS + len(read[2]) / _COPY_RATE
            fetch(read)
            if perf_counter() > due:
                self._store.each(fetch, reads[done:])
                return

    def _fetch(self, groups: Sequence[tuple[int, list[_Read]]], hint: bool = True) -> None:
        for step in (self._hint, _fill) if hint else (_fill,):
            for file, spans in groups:
                try:
                    handle = self._open(file)
                    step(handle.fileno(), spans)
                except EOFError:
                    raise damaged(self._names[file], "it was truncated") from None
                except OSError as error:
                    raise unreadable(self._names[file], error) from error

    def _hint(self, descriptor: int, spans: list[_Read]) -> None:
        if self._asked is not None and self._fits is None:
            self._fits = sum(self._sizes) <= AHEAD_SHARE * spare_memory()
        for file, offset, target in spans:
            start, stop = offset, offset + len(target)
            if self._asked is not None and self._fits:
                first, last = start // AROUND_BYTES, (stop - 1) // AROUND_BYTES
                if (file, first) in self._asked and (file, last) in self._asked:
                    continue
                self._asked.update([(file, first), (file, last)])
                start, stop = first * AROUND_BYTES, (last + 1) * AROUND_BYTES
            for at in range(start, stop, SURE_HINT_BYTES) if hasattr(os, "posix_fadvise") else ():
                length = min(HINT_BYTES - (at - start) % HINT_BYTES, stop - at)
                os.posix_fadvise(descriptor, at, length, os.POSIX_FADV_WILLNEED)

    def _open(self, file: int) -> io.FileIO:
        def opened() -> io.FileIO:
            handle = KeptFile(self._names[file])
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            self._store.check_unreplaced(self._names[file])
            return handle

        return self._files.get(file, opened)


def _fill(descriptor: int, spans: list[_Read]) -> None:
    for _, offset, target in spans:
        while len(target):
            count = os.preadv(descriptor, [target], offset)
            if count == 0:
                raise EOFError
            target, offset = target[count:], offset + count
