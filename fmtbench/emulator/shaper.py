"""When the reply to each request is due."""

import json
import os
import sys
import time
from dataclasses import dataclass

from fmtbench.emulator.profiles import Profile


class Shaper:
    """Requests queue for the IOPS cap, overlap their latency, and queue again for the link."""

    def __init__(self, profile: Profile) -> None:
        self._latency = profile.latency
        self._request_seconds = 1 / profile.iops if profile.iops else 0.0
        self._byte_seconds = 1 / profile.bandwidth if profile.bandwidth else 0.0
        self._shares_link = profile.kind != "object"
        self._next_request = self._link_free = 0.0

    def due(self, now: float, size: int) -> float:
        """On a shared link, never earlier than the answer before it."""
        start = max(now, self._next_request)
        self._next_request = start + self._request_seconds
        return self.sent(start + self._latency, size)

    def sent(self, ready: float, size: int) -> float:
        """When bytes that are ready then have crossed the link."""
        start = max(ready, self._link_free) if self._shares_link else ready
        self._link_free = start + size * self._byte_seconds
        return self._link_free


@dataclass
class Counters:
    """Of the requests that were charged."""

    requests: int = 0
    bytes: int = 0
    # Summed over requests: the wait that the profile asked for, and what came on top of it.
    intended_seconds: float = 0.0
    late_seconds: float = 0.0
    # The server's own.
    cpu_seconds: float = 0.0

    def answer(self) -> bool:
        """A server prints these for each newline of input, and ends on anything else."""
        if asked := os.read(sys.stdin.fileno(), 1) == b"\n":
            self.cpu_seconds = time.process_time()
            print(json.dumps(vars(self)), flush=True)
        return asked
