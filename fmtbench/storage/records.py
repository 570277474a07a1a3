"""A file of numbered records that many processes fill, and that is never evicted from.

It holds a header, a table with an entry for each record, and the records in the order in which
they came. An entry is set only after its record is written, so a kill at any moment wastes some
room and nothing more. A checksum covers a loss of power.
"""

import fcntl
import mmap
import os
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from fmtbench.core import forks
from fmtbench.core.columns import Array, offsets_of

_HEADER = np.dtype([("bytes", "<i8"), ("records", "<i8")])
_ENTRY = np.dtype([("offset", "<i8"), ("checksum", "<u4"), ("length", "<u4")])
# File locks keep processes apart, but not the threads of one.
_thread_lock = forks.Lock()


class Records:
    def __init__(self, descriptor: int, count: int, on_disk: bool) -> None:
        """Takes over `descriptor`, which is of an empty file or of one made for `count` records."""
        self._descriptor, self._count, self._on_disk = descriptor, count, on_disk
        weakref.finalize(self, os.close, descriptor)
        self._start = _HEADER.itemsize + count * _ENTRY.itemsize
        with self._locked():
            # Really written: storing into a mapped hole on a full disk would raise SIGBUS.
            size = os.fstat(descriptor).st_size
            while size < self._start:
                size += os.pwrite(descriptor, bytes(min(self._start - size, 1 << 20)), size)
        memory = mmap.mmap(descriptor, self._start)
        self._header = np.frombuffer(memory, _HEADER, 1)
        self._table = np.frombuffer(memory, _ENTRY, count, _HEADER.itemsize)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (DupFd(self._descriptor), self._count, self._on_disk)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with _thread_lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def get(self, numbers: Array) -> list[bytes | None]:
        entries = self._table[numbers].tolist()
        if self._on_disk and hasattr(os, "posix_fadvise"):
            for offset, _, length in entries:
                if length and offset > 0:
                    os.posix_fadvise(self._descriptor, offset, length, os.POSIX_FADV_WILLNEED)
        return [self._read(n, *entry) for n, entry in zip(numbers.tolist(), entries, strict=True)]

    def _read(self, number: int, offset: int, checksum: int, length: int) -> bytes | None:
        if not length:
            return None
        inside = 0 < offset <= self._start + self._header["bytes"][0] - length
        record = os.pread(self._descriptor, length, offset) if inside else b""
        if len(record) == length and (not self._on_disk or zlib.crc32(record, number) == checksum):
            return record
        self._table["length"][number] = 0
        return None

    def has_room(self, most_bytes: float, most_records: float) -> bool:
        used_bytes, used_records = self._header[0].tolist()
        return bool(used_bytes < most_bytes and used_records < most_records)

    def add(
        self, numbers: Array, records: Sequence[bytes], most_bytes: float, most_records: float
    ) -> None:
        """As many as there is room for, less any that another process has added meanwhile."""
        with self._locked():
            used_bytes, used_records = self._header[0].tolist()
            absent = (self._table["length"][numbers] == 0).tolist()
            new = {
                n: r for n, r, lacks in zip(numbers.tolist(), records, absent, strict=True) if lacks
            }
            edges = used_bytes + offsets_of([*map(len, new.values())])
            fitting = int(min((edges[1:] <= most_bytes).sum(), max(0, most_records - used_records)))
            taken, kept = [*new][:fitting], [*new.values()][:fitting]
            data, done = b"".join(kept), 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], self._start + used_bytes + done)
            self._header[0] = (edges[fitting], used_records + fitting)
            self._table["offset"][taken] = self._start + edges[:fitting]
            if self._on_disk:
                self._table["checksum"][taken] = [*map(zlib.crc32, kept, taken)]
            self._table["length"][taken] = np.diff(edges[: fitting + 1])


def _inherited(descriptor: Any, count: int, on_disk: bool) -> Records:
    return Records(descriptor.detach(), count, on_disk)
