"""When the reply to each request is due."""

from dataclasses import dataclass

from fmtbench.emulator.profiles import Profile


class Shaper:
    """Requests queue for the IOPS cap, overlap their latency, and queue again for the link."""

    def __init__(self, profile: Profile) -> None:
        self._latency = profile.latency
        self._request_seconds = 1 / profile.iops if profile.iops else 0.0
        self._byte_seconds = 1 / profile.bandwidth if profile.bandwidth else 0.0
        self._next_request = self._link_free = 0.0

    def due(self, now: float, size: int) -> float:
        """Never earlier than the answer before it."""
        start = max(now, self._next_request)
        self._next_request = start + self._request_seconds
        self._link_free = max(start + self._latency, self._link_free) + size * self._byte_seconds
        return self._link_free


@dataclass
class Counters:
    """Of the requests that were charged."""

    requests: int = 0
    bytes: int = 0
    # Summed over requests: the wait that the profile asked for, and what came on top of it.
    intended_seconds: float = 0.0
    late_seconds: float = 0.0
