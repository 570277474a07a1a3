"""The process behind an emulated disk.

It is one thread with a queue of due replies, on /dev/fuse itself: the FUSE libraries that come
as wheels stretch a latency of 0.5 ms to 5 ms once 32 requests are waiting. It prints one line
when it has mounted, and then follows `Counters.answer`.
"""

import contextlib
import errno
import json
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
from collections import deque
from time import perf_counter

from fmtbench.emulator.filesystem import UNANSWERED, Filesystem, Op
from fmtbench.emulator.profiles import Profile
from fmtbench.emulator.shaper import Counters, Shaper

_REQUEST = struct.Struct("<4xIQQ16x")
_REPLY = struct.Struct("<IiQ")
_CHARGED = {"file": {Op.LOOKUP, Op.OPEN, Op.READDIR, Op.READ}, "block": {Op.READ}}


class Server:
    def __init__(self, device: int, root: str, profile: Profile) -> None:
        self._device = device
        self._filesystem = Filesystem(root)
        self._shaper = Shaper(profile)
        self._charged = _CHARGED[profile.kind]
        self._counters = Counters()
        self._waiting: deque[tuple[float, bytes]] = deque()

    def serve(self) -> None:
        while True:
            delay = max(0.0, self._waiting[0][0] - perf_counter()) if self._waiting else None
            # select, because epoll rounds a wait up to whole milliseconds.
            ready = select.select([self._device, sys.stdin], [], [], delay)[0]
            if self._device in ready:
                self._accept()
            if sys.stdin in ready and not self._counters.answer():
                return
            while self._waiting and self._waiting[0][0] <= perf_counter():
                due, request = self._waiting.popleft()
                self._counters.bytes += self._reply(request)
                self._counters.requests += 1
                self._counters.late_seconds += perf_counter() - due

    def _accept(self) -> None:
        try:
            request = os.read(self._device, 16384)
        except (BlockingIOError, FileNotFoundError):  # The caller was interrupted.
            return
        op, _, node = _REQUEST.unpack_from(request)
        if op in self._charged:
            size = 0
            if op == Op.READ:
                size = self._filesystem.read_size(node, request[_REQUEST.size :])
            now = perf_counter()
            due = self._shaper.due(now, size)
            self._counters.intended_seconds += due - now
            self._waiting.append((due, request))
        elif op not in UNANSWERED:
            self._reply(request)

    def _reply(self, request: bytes) -> int:
        """Returns how many bytes of a file it sent."""
        op, unique, node = _REQUEST.unpack_from(request)
        try:
            code, body = 0, self._filesystem.answer(op, node, request[_REQUEST.size :])
        except OSError as error:
            code, body = error.errno or errno.EIO, b""
        with contextlib.suppress(FileNotFoundError):
            os.writev(self._device, [_REPLY.pack(_REPLY.size + len(body), -code, unique), body])
        return len(body) if op == Op.READ else 0


def main(root: str, mountpoint: str, settings: str) -> None:
    helper = shutil.which("fusermount3")
    if helper is None:
        sys.exit("fusermount3 is not installed")
    ours, theirs = socket.socketpair()
    # With auto_unmount the helper stays, and unmounts should this process be killed.
    mounter = subprocess.Popen(
        [helper, "-o", "ro,nosuid,nodev,auto_unmount,fsname=fmtbench", "--", mountpoint],
        env=os.environ | {"_FUSE_COMMFD": str(theirs.fileno())},
        pass_fds=[theirs.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )
    theirs.close()
    descriptors = socket.recv_fds(ours, 1, 1)[1]
    if not descriptors:
        sys.exit(mounter.wait() or 1)
    try:
        os.set_blocking(descriptors[0], False)
        print("mounted", flush=True)
        Server(descriptors[0], root, Profile(**json.loads(settings))).serve()
    finally:
        os.close(descriptors[0])
        subprocess.run([helper, "-u", "-z", "-q", "--", mountpoint], check=False)
        ours.close()
        mounter.wait()
        with contextlib.suppress(OSError):
            os.rmdir(mountpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])
