"""The process behind an emulated object store: a folder over HTTP on loopback, with delays.

It prints its URL when it is listening, and then follows `Counters.answer`.
"""

import contextlib
import json
import os
import re
import secrets
import socketserver
import sys
import threading
from time import perf_counter, sleep
from urllib.parse import unquote_to_bytes

from fmtbench.emulator.profiles import Profile
from fmtbench.emulator.shaper import Counters, Shaper

# A long answer is sent in pieces, so that others share the link with it.
_PIECE = 1 << 20
_LONGEST_LINE = 8192
_RANGE = re.compile(rb"range: *bytes=(\d*)-(\d*)", re.IGNORECASE)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, root: str, profile: Profile) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        # Any user of this machine can reach the port, but none can guess this.
        self.secret = secrets.token_hex(16)
        self.root, self.counters = os.fsencode(root), Counters()
        self._profile, self._shaper = profile, Shaper(profile)
        self._lock, self._opened = threading.Lock(), set[bytes]()

    def open(self, path: bytes) -> None:
        """A file server takes a round trip to look a file up, and another to open it."""
        if self._profile.kind == "file" and path not in self._opened:
            self._opened.add(path)
            self.wait(0, first=True)
            self.wait(0, first=True)

    def wait(self, size: int, first: bool) -> None:
        with self._lock:
            now = perf_counter()
            due = self._shaper.due(now, size) if first else self._shaper.sent(now, size)
        sleep(max(0.0, due - perf_counter()))
        with self._lock:
            self.counters.requests += first
            self.counters.bytes += size
            self.counters.intended_seconds += due - now
            self.counters.late_seconds += perf_counter() - due


class _Connection(socketserver.StreamRequestHandler):
    """http.server's parsing would cost more than all else here, on the cores being measured."""

    server: Server
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while request := self.rfile.readline(_LONGEST_LINE):
                lines = iter(lambda: self.rfile.readline(_LONGEST_LINE).strip(), b"")
                spans = [*filter(None, map(_RANGE.match, lines))]
                method, target, _ = request.split()
                self._answer(method, unquote_to_bytes(target), spans[0].groups() if spans else None)

    def _answer(self, method: bytes, target: bytes, span: tuple[bytes, ...] | None) -> None:
        _, secret, *steps = target.split(b"/")
        path = os.path.join(self.server.root, *steps)
        allowed = method == b"GET" and secret.decode() == self.server.secret and b".." not in steps
        if not (allowed and os.path.isfile(path)):
            self.wfile.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        self.server.open(path)
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            start, stop, head = 0, size, b"HTTP/1.1 200 OK\r\n"
            if span:
                start = int(span[0]) if span[0] else max(0, size - int(span[1]))
                stop = min(size, int(span[1]) + 1) if all(span) else size
                head = b"HTTP/1.1 206 Partial Content\r\n"
                head += b"Content-Range: bytes %d-%d/%d\r\n" % (start, stop - 1, size)
            head += b"Content-Length: %d\r\n\r\n" % (stop - start)
            for at in range(start, max(stop, start + 1), _PIECE):
                piece = os.pread(file.fileno(), min(_PIECE, stop - at), at)
                self.server.wait(len(piece), first=at == start)
                self.wfile.write(head + piece if at == start else piece)


def main(root: str, settings: str) -> None:
    server = Server(root, Profile(**json.loads(settings)))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_address[1]}/{server.secret}", flush=True)
    while server.counters.answer():
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
