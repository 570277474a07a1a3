"""Quantities as people write them."""

import math
import re

from fmtbench.core.errors import UsageError

_BYTES = {"": 1.0, "b": 1.0}
for _power, _prefix in enumerate("kmgt", start=1):
    _BYTES |= {_prefix: 1e3**_power, f"{_prefix}b": 1e3**_power, f"{_prefix}ib": 1024.0**_power}
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


def _parse(text: str, units: dict[str, float], expected: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in units or math.isinf(float(match[1])):
        raise UsageError(f"Cannot read {text!r} as {expected}.")
    return float(match[1]) * units[match[2]]


def parse_bytes(text: str) -> int:
    if re.search(r"[KMGT]b\s*$", text):
        raise UsageError(f"{text!r} could mean bits or bytes. Write bytes, with a capital B.")
    return round(_parse(text, _BYTES, "a size, such as 500MB or 2GiB"))


def parse_seconds(text: str) -> float:
    return 0.0 if text.strip() == "0" else _parse(text, _SECONDS, "a time, such as 2ms or 10s")


def show_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def show_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
