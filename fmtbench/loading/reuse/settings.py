"""`fmtbench.Reuse`."""

from dataclasses import dataclass, replace

from fmtbench.core.columns import Array
from fmtbench.core.errors import UsageError, require_choice, require_whole
from fmtbench.core.units import parse_bytes, show_bytes
from fmtbench.loading.reuse.schedule import Schedule

DEFAULT_CAPACITY_BYTES = 256_000_000
# The rest of the capacity is for reads under way, which keep storage busy when the ring is full.
_RING_SHARE = 0.9


def check_capacity(capacity: int | str | None) -> None:
    if isinstance(capacity, str):
        parse_bytes(capacity)
    elif capacity is not None:
        require_whole("capacity", capacity, 1)


@dataclass(frozen=True)
class Reuse:
    """Deliver each sample `times` times for one read from storage, never twice in a batch.

    Args:
        times: How often each sample is delivered in an epoch.
        capacity: How much each rank may hold: a number of samples, or a size such as "2GB". The
            default is 256 MB, or the least that works if that is more.
        cache: "decoded" holds pixels, which saves decoding too. "encoded" holds stored bytes, of
            which more fit.
        max_age: The most batches between a sample's first and last use.
        keep_length: Whether an epoch is as long as without reuse, so that `times` epochs in a row
            cover the dataset.
    """

    times: int = 4
    capacity: int | str | None = None
    cache: str = "decoded"
    max_age: int | None = None
    keep_length: bool = False

    def __post_init__(self) -> None:
        require_whole("times", self.times, 1)
        require_choice("cache", self.cache, ("decoded", "encoded"))
        check_capacity(self.capacity)
        if self.max_age is not None:
            require_whole("max_age", self.max_age, 1)

    @property
    def counts_bytes(self) -> bool:
        return self.capacity is None or isinstance(self.capacity, str)

    def samples(self, sample_bytes: float) -> int:
        if self.capacity is None or isinstance(self.capacity, str):
            size = parse_bytes(self.capacity) if self.capacity else DEFAULT_CAPACITY_BYTES
            return int(size / max(sample_bytes, 1))
        return int(self.capacity)

    def schedule(self, count: int, sizes: Array, sample_bytes: float, padding: int) -> Schedule:
        """For `count` samples in batches of these sizes. The last `padding` must come last."""
        batch, smallest = int(sizes.max()), int(sizes[: max(1, len(sizes) - 1)].min())
        if batch > count:
            raise UsageError(
                f"A batch of {batch:,} cannot be filled from {count:,} samples without repeating "
                f"one. With reuse, choose a batch size of at most {count:,}."
            )
        capacity, batch = self.samples(sample_bytes), max(batch, padding)
        least = Schedule.least_capacity(count, self.times, batch)
        if capacity < least and self.capacity is not None:
            raise UsageError(
                f"A capacity of {capacity:,} samples is too small for times={self.times} in "
                f"batches of {batch:,}. The least is {least:,} samples"
                + (f" ({show_bytes(least * sample_bytes)})." if self.counts_bytes else ".")
            )
        ring = max(least, min(count, int(_RING_SHARE * capacity)))
        while True:
            schedule = Schedule.within(ring, count, self.times, batch)
            if self.max_age is None or schedule.age(smallest) <= self.max_age:
                return replace(schedule, capacity=max(capacity, least), padding=padding)
            if ring == least:
                raise UsageError(
                    f"max_age={self.max_age} is too short to keep {self.times} uses of a sample in "
                    f"different batches. The least is {schedule.age(smallest)}."
                )
            ring = max(least, int(0.9 * ring))
