"""`fmtbench-folder.json`: what a copy holds.

It lies beside the copy, so that code which lists the copy finds what it finds in the source.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fmtbench.conversion.folder.settings import CopySettings
from fmtbench.core.errors import DatasetError, cause, parse_failure
from fmtbench.core.manifest import COPY_RECORD, File, damaged, require_inside, signed
from fmtbench.sources.files.walk import is_litter

_VERSION = 1


@dataclass(frozen=True)
class Record:
    settings: CopySettings
    # A digest of the source's names, sizes and times.
    source: str
    # Its pictures.
    count: int
    files: list[File]
    folders: list[str]
    links: dict[str, str]
    # Unreadable files that it does not have.
    skipped: list[str]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def to_bytes(self) -> bytes:
        return signed({"version": _VERSION} | msgspec.to_builtins(self))

    @classmethod
    def of(cls, copy: Path) -> "Record":
        path = path_of(copy)
        try:
            data = json.loads(path.read_bytes())
            if data["version"] > _VERSION:
                raise DatasetError(f"{path} is from a newer fmtbench. Upgrade fmtbench.")
            record = msgspec.convert(data, cls)
            for name in (*(file.name for file in record.files), *record.folders, *record.links):
                require_inside(name)
        except OSError as error:
            raise DatasetError(f"Cannot read {path}: {cause(error)}. Restore it.") from error
        except (KeyError, TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise damaged(path, parse_failure(error)) from error
        return record

    def strangers(self, copy: Path) -> Iterator[str]:
        """What lies in the copy and is not of it."""
        own = {*(file.name for file in self.files), *self.folders, *self.links}
        for folder, folders, files in os.walk(copy):
            start = folder.removeprefix(str(copy)).lstrip("/")
            folders[:] = [name for name in folders if not is_litter(name)]
            keys = (os.path.join(start, n) for n in (*folders, *files) if not is_litter(n))
            yield from sorted({*keys} - own)


def path_of(copy: Path) -> Path:
    return Path(os.path.realpath(copy)).with_name(COPY_RECORD)
