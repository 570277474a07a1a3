"""`fmtbench.json`: what a dataset holds. It is written last, so a folder that has it is whole."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from fmtbench.core.errors import DatasetError, UsageError, cause
from fmtbench.core.schema import Field, Fields

MANIFEST = "fmtbench.json"
VERSION = 1


@dataclass(frozen=True)
class Part:
    """A file or folder that the format's library opens on its own, and how many samples it has."""

    name: str
    count: int


@dataclass(frozen=True)
class File:
    name: str
    size: int
    sha256: str

    @classmethod
    def seal(cls, folder: Path, name: str) -> "File":
        """Flush a newly written file to disk and describe it."""
        with open(folder / name, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())
            return cls(name, file.tell(), digest)


@dataclass(frozen=True)
class Manifest:
    format: str
    count: int
    # The bytes of all values, without the format's own.
    payload: int
    fields: Fields
    classes: list[str]
    # The same for every format that holds the same samples in the same order.
    fingerprint: str
    settings: dict[str, Any]
    parts: list[Part]
    files: list[File]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def write(self, folder: Path) -> None:
        data: dict[str, Any] = {"version": VERSION} | asdict(self)
        data["fields"] = [*map(asdict, self.fields.values())]
        with open(folder / MANIFEST, "w", encoding="ascii") as file:
            json.dump(data, file, indent=1)
            file.flush()
            os.fsync(file.fileno())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            data = json.loads(path.read_bytes())
            if data["version"] > VERSION:
                raise DatasetError(
                    f"{path} has version {data['version']}, and this fmtbench reads up to "
                    f"version {VERSION}. Upgrade fmtbench."
                )
            manifest = cls(
                format=str(data["format"]),
                count=int(data["count"]),
                payload=int(data["payload"]),
                fields={field["name"]: Field.from_json(field) for field in data["fields"]},
                classes=[str(name) for name in data["classes"]],
                fingerprint=str(data["fingerprint"]),
                settings=dict(data["settings"]),
                parts=[Part(part["name"], int(part["count"])) for part in data["parts"]],
                files=[File(f["name"], int(f["size"]), f["sha256"]) for f in data["files"]],
            )
            manifest._check()
        except OSError as error:
            raise DatasetError(
                f"Cannot read {path}: {cause(error)}. Give a folder that `fmtbench convert` wrote."
            ) from error
        except (
            KeyError,
            TypeError,
            ValueError,
            OverflowError,
            RecursionError,
            UsageError,
        ) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else cause(error)
            raise damaged(path, reason) from error
        return manifest

    def _check(self) -> None:
        for name in [entry.name for entry in self.parts] + [entry.name for entry in self.files]:
            steps = PurePosixPath(name).parts
            if not steps or name.startswith("/") or ".." in steps or set(name) & set("\\:\0"):
                raise ValueError(f"the path {name!r} is not inside the dataset")
        if not self.fields or self.count < 1 or min(part.count for part in self.parts) < 1:
            raise ValueError("it lists no samples")
        if sum(part.count for part in self.parts) != self.count:
            raise ValueError(f"its parts do not add up to {self.count} samples")


def damaged(path: Path | str, reason: str) -> DatasetError:
    return DatasetError(
        f"{path} is damaged: {reason}. Restore it from a copy, or convert again with --overwrite."
    )


def is_dataset(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST)
