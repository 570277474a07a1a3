"""The storages that `--storage` names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fmtbench.core.errors import StorageError, UsageError
from fmtbench.core.urls import Place, place_of
from fmtbench.emulator.disk import Emulated, EmulatedDisk, EmulatedStore
from fmtbench.emulator.profiles import DEFAULT, Profile, parse_profile
from fmtbench.storage.stores import store_at


@dataclass(frozen=True)
class Storage:
    """A real path or bucket, an emulated storage, or with neither the local disk."""

    name: str
    path: Place | None = None
    profile: Profile | None = None
    # Whether the emulation is a web server and not a mount.
    over_http: bool = False

    @property
    def mounted(self) -> bool:
        """Whether its files have paths of the operating system."""
        return not self.over_http and store_at(self.path or Path()).folder is not None

    def emulate(self, folder: Path) -> Emulated:
        assert self.profile is not None
        return (EmulatedStore if self.over_http else EmulatedDisk)(folder, self.profile)


def parse_storage(spec: str) -> Storage:
    if spec == "ssd":
        return Storage(spec)
    if spec == "network" or spec.startswith("network:"):
        profile = parse_profile(spec.partition(":")[2] or DEFAULT)
        return Storage(spec, profile=profile, over_http=profile.kind == "object")
    named = re.fullmatch(r"([A-Za-z0-9_-]+)=(.+)", spec, re.DOTALL)
    name, place = named.groups() if named else (spec, spec)
    store = store_at(place_of(place))
    store.require_writable()
    if store.folder is None:
        return Storage(name, store.place)
    if "/" not in place:
        raise UsageError(
            f"Unknown storage {spec!r}. Give ssd, network, network:PROFILE, [NAME=]URL, or "
            "[NAME=]PATH with a slash in the path, as in nas=/mnt/nas."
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
