"""`fmtbench.json`: what a dataset holds. It is written last, so a folder that has it is whole."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from fmtbench.core.coco import CategoryIds
from fmtbench.core.errors import DatasetError, cause, parse_failure
from fmtbench.core.origins import Origin
from fmtbench.core.schema import Fields

MANIFEST = "fmtbench.json"
VERSION = 3
# The folder of the format that keeps a source's own files, and the files that lie beside it.
COPY = "folder"
COPY_RECORD, COPY_SKIPPED = "fmtbench-folder.json", "fmtbench-folder-skipped.tsv"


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
    def of(cls, folder: Path, name: str) -> "File":
        """Flush a newly written file to disk and describe it."""
        with open(folder / name, "rb") as file:
            os.fsync(file.fileno())
            return cls(name, os.fstat(file.fileno()).st_size, sha256_of(folder / name))


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    unfinished = path.with_suffix(".tmp")
    unfinished.unlink(missing_ok=True)  # A writer that stalled may have it open.
    with open(unfinished, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def signed(data: dict[str, Any]) -> bytes:
    """The bytes of a manifest, which end with a digest of the rest."""
    digest = hashlib.sha256(json.dumps(data).encode()).hexdigest()
    return json.dumps(data | {"sha256": digest}, indent=1).encode()


@dataclass(frozen=True)
class Manifest:
    format: str
    count: int
    # The bytes of all values, without the format's own.
    payload: int
    fields: Fields
    classes: list[str]
    # The same for every format that holds the same samples under the same numbers.
    fingerprint: str
    settings: dict[str, Any]
    parts: list[Part]
    files: list[File]
    # Files for people, which the dataset opens without.
    notes: list[File]
    # Whether values lie in the files as they are, so that the index has their ranges.
    ranged: bool = True
    # For each field that came from the columns of a list file, their headings.
    headings: dict[str, list[str]] = field(default_factory=dict)
    # The sources of its samples. The index says which each came from.
    origins: list[Origin] = field(default_factory=list)
    # The headings of the list file's columns, which the index holds.
    columns: list[str] = field(default_factory=list)
    category_ids: CategoryIds = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def index(self) -> File:
        """It has another name than usual during an append, and may have in a bucket."""
        return self.files[-1]

    def grew_from(self, earlier: "Manifest") -> bool:
        """Whether this has the same samples at the same positions, with any appended ones."""
        shards, classes = earlier.files[:-1], earlier.classes
        appended = self.settings.get("appends", 0) > earlier.settings.get("appends", 0)
        same = appended or self.fingerprint == earlier.fingerprint
        return same and (self.files[: len(shards)], self.classes[: len(classes)]) == (
            shards,
            classes,
        )

    def to_bytes(self) -> bytes:
        data: dict[str, Any] = {"version": VERSION} | asdict(self)
        data["fields"] = [*map(asdict, self.fields.values())]
        return signed(data)

    def write(self, folder: Path) -> None:
        write_atomically(folder / MANIFEST, self.to_bytes())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            return cls.parse(path.read_bytes(), path)
        except OSError as error:
            raise DatasetError(
                f"Cannot read {path}: {cause(error)}. Give a folder that `fmtbench convert` wrote."
            ) from error

    @classmethod
    def parse(cls, text: bytes, path: Path | str) -> "Manifest":
        try:
            data = json.loads(text)
            if data["version"] > VERSION:
                raise DatasetError(
                    f"{path} has version {data['version']}, and this fmtbench reads up to "
                    f"version {VERSION}. Upgrade fmtbench."
                )
            data["fields"] = {each["name"]: each for each in data["fields"]}
            manifest = msgspec.convert(data, cls, strict=False)
            manifest._check()
        except (KeyError, TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise damaged(path, parse_failure(error)) from error
        return manifest

    def _check(self) -> None:
        for name in (
            entry.name for entries in (self.parts, self.files, self.notes) for entry in entries
        ):
            require_inside(name, forbidden="\\:\0")
        if (
            not (self.fields and self.files)
            or self.payload < 1
            or min(part.count for part in self.parts) < 1
        ):
            raise ValueError("it lists no samples")
        if sum(part.count for part in self.parts) != self.count:
            raise ValueError(f"its parts do not add up to {self.count} samples")


def require_inside(name: str, forbidden: str = "\0") -> None:
    steps = PurePosixPath(name).parts
    if not steps or name.startswith("/") or ".." in steps or {*name} & {*forbidden}:
        raise ValueError(f"the path {name!r} is not inside the dataset")


def is_intact(written: bytes) -> bool:
    """Whether a manifest that reads is also, byte for byte, as it was written."""
    return written == signed({k: v for k, v in json.loads(written).items() if k != "sha256"})


def damaged(path: Path | str, reason: str) -> DatasetError:
    return DatasetError(
        f"{path} is damaged: {reason}. Restore it from a copy, or convert again with --overwrite."
    )


def is_dataset(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST)


def is_copy(folder: Path) -> bool:
    """Whether `convert` made it in the format `folder`. It is read as any other folder is."""
    real = Path(os.path.realpath(folder))
    return real.name == COPY and os.path.isdir(real) and os.path.isfile(real.parent / COPY_RECORD)


def datasets_under(folder: Path, levels: int = 2) -> list[Path]:
    """The dataset at `folder`, or else those of each format in it, or else those of each split."""
    for depth in range(levels + 1) if os.path.isdir(folder) else ():
        if found := sorted(path.parent for path in folder.glob("[!.]*/" * depth + MANIFEST)):
            return found
    return []
