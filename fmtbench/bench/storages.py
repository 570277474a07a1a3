"""The storages that `--storage` names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fmtbench.core.errors import StorageError, UsageError
from fmtbench.emulator.profiles import DEFAULT, Profile, parse_profile


@dataclass(frozen=True)
class Storage:
    """A real path, an emulated disk, or with neither the local disk."""

    name: str
    path: Path | None = None
    profile: Profile | None = None


def parse_storage(spec: str) -> Storage:
    if spec == "ssd":
        return Storage(spec)
    if spec == "network" or spec.startswith("network:"):
        return Storage(spec, profile=parse_profile(spec.partition(":")[2] or DEFAULT))
    named = re.fullmatch(r"([A-Za-z0-9_-]+)=(.+)", spec, re.DOTALL)
    name, place = named.groups() if named else (spec, spec)
    if "://" in place:
        raise UsageError("A URL cannot be a storage. Mount it, and give the path of the mount.")
    if "/" not in place:
        raise UsageError(
            f"Unknown storage {spec!r}. Give ssd, network, network:PROFILE, or [NAME=]PATH with a "
            "slash in the path, as in nas=/mnt/nas."
        )
    path = Path(place).expanduser().absolute()
    if not path.is_dir():
        raise StorageError(f"The storage {place} is not a folder. Mount it or create it first.")
    return Storage(name, path)


def parse_storages(specs: Iterable[str]) -> list[Storage]:
    storages = [parse_storage(spec) for spec in dict.fromkeys(specs)]
    names = [storage.name for storage in storages]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"Two storages are named {name!r}. Give each a name of its own.")
    return storages
