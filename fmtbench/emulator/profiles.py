"""What an emulated disk is like. docs/storage.md gives the basis of each profile."""

import math
from dataclasses import dataclass, replace

from fmtbench.core.errors import UsageError, require_choice
from fmtbench.core.units import parse_bytes, parse_seconds


@dataclass(frozen=True)
class Profile:
    # Seconds, bytes a second and requests a second. None is no limit.
    latency: float
    bandwidth: float | None
    iops: float | None
    # A "file" server is also asked to look up, open and list. A "block" device only reads. An
    # "object" store is served over HTTP, and its bandwidth is for each connection.
    kind: str

    def __str__(self) -> str:
        """As the settings of a `network:` storage."""
        settings = [f"latency={self.latency * 1000:.4g}ms"]
        if self.bandwidth:
            settings.append(f"bandwidth={round(self.bandwidth / 1e6, 3):.10g}MB/s")
        if self.iops:
            settings.append(f"iops={self.iops:.0f}")
        return ",".join([*settings, f"kind={self.kind}"])


PROFILES = {
    "nfs-1g": Profile(0.0005, 115e6, None, "file"),
    "nfs-10g": Profile(0.0002, 1000e6, None, "file"),
    "ebs-gp3": Profile(0.001, 131e6, 3000, "block"),
    "efs": Profile(0.001, 524e6, 35000, "file"),
    "aliyun-ultra": Profile(0.002, 140e6, 5000, "block"),
    "slow-cloud": Profile(0.006, 30e6, None, "file"),
    "s3": Profile(0.02, 90e6, 5500, "object"),
}
DEFAULT = "nfs-1g"


def parse_profile(text: str) -> Profile:
    """A profile's name, settings such as "latency=2ms,iops=3000", or a name and changes to it."""
    items = [item.strip() for item in text.split(",")]
    profile = Profile(0.0, None, None, "file")
    if "=" not in items[0]:
        require_choice("network profile", items[0], PROFILES)
        profile = PROFILES[items.pop(0)]
    for item in items:
        name, _, value = item.partition("=")
        require_choice("network setting", name, ("latency", "bandwidth", "iops", "kind"))
        if name == "latency":
            profile = replace(profile, latency=parse_seconds(value))
        elif name == "bandwidth":
            profile = replace(profile, bandwidth=_rate(item, parse_bytes(value.removesuffix("/s"))))
        elif name == "iops":
            profile = replace(profile, iops=_rate(item, value))
        else:
            require_choice("kind of network disk", value, ("file", "block", "object"))
            profile = replace(profile, kind=value)
    return profile


def _rate(item: str, value: str | int) -> float:
    try:
        rate = float(value)
    except ValueError:
        rate = 0.0
    if not 1 <= rate < math.inf:
        raise UsageError(f"{item!r} needs a number of at least 1. Leave it out for no limit.")
    return rate
