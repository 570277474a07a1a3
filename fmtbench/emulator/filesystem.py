"""A read-only view of a folder, in the kernel's FUSE protocol (linux/fuse.h, version 7.31)."""

import errno
import os
import stat
import struct
from collections.abc import Callable
from enum import IntEnum

from fmtbench.storage.handles import Handles, KeptFile


class Op(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    OPEN = 14
    READ = 15
    STATFS = 17
    RELEASE = 18
    INIT = 26
    OPENDIR = 27
    READDIR = 28
    RELEASEDIR = 29
    INTERRUPT = 36
    DESTROY = 38
    BATCH_FORGET = 42


# Nodes are kept until the mount ends, so there is nothing to forget.
UNANSWERED = frozenset({Op.FORGET, Op.BATCH_FORGET, Op.INTERRUPT})
READ_ARGUMENTS = struct.Struct("<8xQI")

_ASYNC_READ, _ASYNC_DIO, _PARALLEL_DIROPS, _MAX_PAGES = 1, 1 << 15, 1 << 18, 1 << 22
# Without this, every open would drop the file's cached pages.
_KEEP_CACHE = 2
_CACHE_SECONDS = 3600
_IN_FLIGHT = _PAGES_IN_A_READ = 256


class Filesystem:
    def __init__(self, root: str) -> None:
        # A node's number is its place here, and the root's is 1.
        self._paths = [b"", os.fsencode(os.path.realpath(root))]
        self._sizes = [0, 0]
        self._nodes: dict[bytes, int] = {}
        self._files: Handles[KeptFile] = Handles(512)
        self._listings: dict[int, list[tuple[bytes, int]]] = {}
        self._handlers: dict[int, Callable[[int, bytes], bytes]] = {
            Op.INIT: self._init,
            Op.LOOKUP: self._lookup,
            Op.GETATTR: self._getattr,
            Op.OPEN: lambda node, body: struct.pack("<QI4x", 0, _KEEP_CACHE),
            Op.OPENDIR: lambda node, body: bytes(16),
            Op.READ: self._read,
            Op.READDIR: self._readdir,
            Op.STATFS: lambda node, body: struct.pack("<40x3I28x", 4096, 255, 4096),
            **dict.fromkeys((Op.RELEASE, Op.RELEASEDIR, Op.DESTROY), lambda node, body: b""),
        }

    def answer(self, op: int, node: int, body: bytes) -> bytes:
        if op not in self._handlers:
            raise OSError(errno.ENOSYS, "not implemented")
        return self._handlers[op](node, body)

    def read_size(self, node: int, body: bytes) -> int:
        offset, size = READ_ARGUMENTS.unpack_from(body)
        return int(max(0, min(size, self._sizes[node] - offset)))

    def _init(self, node: int, body: bytes) -> bytes:
        _, _, readahead, offered = struct.unpack_from("<4I", body)
        flags = offered & (_ASYNC_READ | _ASYNC_DIO | _PARALLEL_DIROPS | _MAX_PAGES)
        limits = (_IN_FLIGHT, _IN_FLIGHT, 4096, 1, _PAGES_IN_A_READ)
        return struct.pack("<4I2H2IH34x", 7, 31, readahead, flags, *limits)

    def _lookup(self, parent: int, body: bytes) -> bytes:
        path = os.path.join(self._paths[parent], body.rstrip(b"\0"))
        node = self._nodes.setdefault(path, len(self._paths))
        if node == len(self._paths):
            self._paths.append(path)
            self._sizes.append(0)
        entry = struct.pack("<4Q8x", node, 0, _CACHE_SECONDS, _CACHE_SECONDS)
        return entry + self._attributes(node)

    def _getattr(self, node: int, body: bytes) -> bytes:
        return struct.pack("<Q8x", _CACHE_SECONDS) + self._attributes(node)

    def _attributes(self, node: int) -> bytes:
        status = os.stat(self._paths[node])
        self._sizes[node] = status.st_size
        times = [max(0, int(status.st_mtime))] * 3
        owner = (os.getuid(), os.getgid())
        sizes = (status.st_size, status.st_blocks)
        return struct.pack("<6Q12x6I4x", node, *sizes, *times, status.st_mode, 1, *owner, 0, 4096)

    def _read(self, node: int, body: bytes) -> bytes:
        offset, size = READ_ARGUMENTS.unpack_from(body)
        file = self._files.get(node, lambda: KeptFile(self._paths[node]))
        return os.pread(file.fileno(), size, offset)

    def _readdir(self, node: int, body: bytes) -> bytes:
        offset, size = READ_ARGUMENTS.unpack_from(body)
        if offset == 0 or node not in self._listings:
            with os.scandir(self._paths[node]) as entries:
                self._listings[node] = [
                    (entry.name, stat.S_IFDIR if entry.is_dir() else stat.S_IFREG)
                    for entry in entries
                ]
        reply, listing = bytearray(), self._listings[node]
        for place in range(offset, len(listing)):
            name, kind = listing[place]
            entry = struct.pack("<QQII", place + 2, place + 1, len(name), kind >> 12) + name
            entry += bytes(-len(entry) % 8)
            if len(reply) + len(entry) > size:
                break
            reply += entry
        return bytes(reply)
