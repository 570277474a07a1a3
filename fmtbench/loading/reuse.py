"""`fmtbench.Reuse`."""

from dataclasses import dataclass

from fmtbench.core.errors import require_choice, require_whole
from fmtbench.core.units import parse_bytes

DEFAULT_CAPACITY_BYTES = 256_000_000


@dataclass(frozen=True)
class Reuse:
    """Deliver each sample `times` times for one read from storage, never twice in a batch.

    `capacity` is how much each rank may hold: a number of samples, or a size such as "2GB". The
    default is 256 MB, or the least that works if that is more. `cache` holds "decoded" pixels,
    which saves decoding too, or "encoded" bytes, of which more fit.
    """

    times: int = 4
    capacity: int | str | None = None
    cache: str = "decoded"

    def __post_init__(self) -> None:
        require_whole("times", self.times, 1)
        require_choice("cache", self.cache, ("decoded", "encoded"))
        if isinstance(self.capacity, str):
            parse_bytes(self.capacity)
        elif self.capacity is not None:
            require_whole("capacity", self.capacity, 1)

    def samples(self, sample_bytes: float) -> int:
        if self.capacity is None or isinstance(self.capacity, str):
            size = parse_bytes(self.capacity) if self.capacity else DEFAULT_CAPACITY_BYTES
            return int(size / max(sample_bytes, 1))
        return int(self.capacity)
