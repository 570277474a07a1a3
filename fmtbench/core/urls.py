"""Places that are in an object store and not on a disk."""

import os
import re
from pathlib import Path

from fmtbench.core.errors import UsageError, require_choice

WRITABLE = ("s3", "gs", "az")
SCHEMES = (*WRITABLE, "https", "http")


class Url(str):
    """Joins with `/` as a Path does, where a Path would fold the two slashes into one."""

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}") if name not in ("", ".") else self

    @property
    def scheme(self) -> str:
        return self.partition(":")[0]


Place = Path | Url


def place_of(given: str | os.PathLike[str]) -> Place:
    match = re.match(r"([a-zA-Z][a-zA-Z0-9]+)://([^/]*)", given) if isinstance(given, str) else None
    if match is None:
        return Path(given)
    require_choice("kind of URL", match[1], SCHEMES)
    # The message must not repeat it.
    has_password = ":" in match[2] and "@" in match.string
    if "@" in match[2] or has_password or re.search("[?#]", match.string):
        raise UsageError(
            "A URL may not hold a user, a password or a query, since it goes into messages and "
            "reports. Give credentials through the environment, as AWS_ACCESS_KEY_ID and so on."
        )
    if not match[2]:
        raise UsageError(f"{given} names no bucket. Give one, as in s3://bucket/folder.")
    return Url(match.string.rstrip("/"))
