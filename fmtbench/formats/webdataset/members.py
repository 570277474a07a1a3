"""The members of a shard, gathered into samples however the tar was packed."""

import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, cast

from fmtbench.formats.compression import compression_of, open_stream
from fmtbench.formats.scanning import Refusal, read_exactly
from fmtbench.formats.survey import Piece
from fmtbench.sources.files.walk import is_litter
from fmtbench.storage.archives import (
    StrictHeader,
    another_follows,
    is_tar_header,
    require_within_growth,
    says_nothing,
)
from fmtbench.storage.files import MAX_FILE_BYTES

# As the library has it, a key ends at the first dot of the file's own name.
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)")
_REPACK = "pack it again with tar --sort=name --dereference --hard-dereference."
_MOST_LINKS = 8

# The offset and the size of a member's bytes, or the name that it is a link to.
Place = tuple[int, int] | str


def is_sample(name: str) -> bool:
    hidden = any(map(is_litter, name.split("/"))) or re.match(r"__[^/]*__($|/)", name)
    return not hidden and _MEMBER.fullmatch(name) is not None


def _cut(member: tarfile.TarInfo) -> tuple[str, ...]:
    return cast(re.Match[str], _MEMBER.fullmatch(member.name)).groups()


class Shard:
    """Once its samples have been taken, it tells what else it has."""

    def __init__(self, path: Path) -> None:
        self._path, self.strays = path, list[str]()
        # What WebDataset's own reader would get wrong.
        self.irregular: str | None = None
        self._places: dict[str, Place] = {}
        self._compression = compression_of(path, is_tar_header)

    def samples(self) -> Iterator[tuple[str, dict[str, Piece]]]:
        """The key of each, and its members by their suffixes."""
        compression = self._compression
        with (
            open_stream(self._path, compression) as file,
            tarfile.TarFile(fileobj=file, tarinfo=StrictHeader) as archive,
        ):
            yield from self._streamed(archive) if compression else self._gathered(archive, file)
            file.seek(max(file.tell(), archive.offset))
            if another_follows(file):
                raise Refusal(
                    "it is several tars joined end to end",
                    f"Give them apart, or unpack it with tar --ignore-zeros and {_REPACK}",
                )

    def _members(self, archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if self._compression:
                require_within_growth(self._path, member.offset_data + member.size)
            if says_nothing(member):
                continue
            if member.issparse():
                raise Refusal(f"its member {member.name} is sparse", f"Unpack it, and {_REPACK}")
            if member.islnk() or member.issym():
                start = posixpath.dirname(member.name) if member.issym() else ""
                place: Place = posixpath.join(start, member.linkname)
            else:
                place = (member.offset_data, member.size)
            if has_bytes := member.isreg() or isinstance(place, str):
                self._places[posixpath.normpath(member.name)] = place
            if has_bytes and is_sample(member.name):
                yield member
            elif not (member.isdir() or any(map(is_litter, member.name.split("/")))):
                self.strays.append(member.name)

    def _gathered(
        self, archive: tarfile.TarFile, file: BinaryIO
    ) -> Iterator[tuple[str, dict[str, Piece]]]:
        samples: list[tuple[str, dict[str, Place]]] = []
        latest: dict[str, dict[str, Place]] = {}
        for key, run in groupby(self._members(archive), lambda member: _cut(member)[0]):
            named = [(_cut(m)[1], self._places[posixpath.normpath(m.name)]) for m in run]
            _require_once(key, [suffix for suffix, _ in named])
            if key in latest and latest[key].keys().isdisjoint(dict(named)):
                self.irregular = f"the members of {key} lie apart, and WebDataset would split it"
            else:
                latest[key] = {}
                samples.append((key, latest[key]))
            latest[key].update(named)
        for key, places in samples:
            yield key, {s: self._piece(file, f"{key}.{s}", place) for s, place in places.items()}

    def _piece(self, file: BinaryIO, name: str, place: Place) -> Piece:
        for _ in range(_MOST_LINKS):
            if isinstance(place, str):
                self.irregular = f"{name} is a link, which WebDataset would drop"
                place = self._places.get(posixpath.normpath(place), place)
        if isinstance(place, str):
            raise Refusal(
                f"its member {name} is a link to {place}, which is not in it",
                f"Where the link works, {_REPACK}",
            )
        offset, size = place
        if size > MAX_FILE_BYTES:
            raise ValueError(f"its member {name} claims {size:,} bytes, and the limit is 1 GiB")
        if offset + size > os.fstat(file.fileno()).st_size:
            raise ValueError("it is truncated")
        return Piece("", os.pread(file.fileno(), size, offset), offset=offset)

    def _streamed(self, archive: tarfile.TarFile) -> Iterator[tuple[str, dict[str, Piece]]]:
        """A compressed tar cannot be read out of order."""
        way_out, seen = f"Decompress it to a plain .tar, or {_REPACK}", dict[str, list[str]]()
        for key, run in groupby(self._members(archive), lambda member: _cut(member)[0]):
            pieces = []
            for member in run:
                if not member.isreg():
                    raise Refusal(f"it is compressed, and its {member.name} is a link", way_out)
                data = read_exactly(cast(BinaryIO, archive.extractfile(member)), member.size)
                pieces.append((_cut(member)[1], Piece("", data)))
            _require_once(key, suffixes := [suffix for suffix, _ in pieces])
            if key in seen and {*seen[key]}.isdisjoint(suffixes):
                raise Refusal(f"it is compressed, and the members of {key} lie apart", way_out)
            seen[key] = suffixes
            yield key, dict(pieces)


def _require_once(key: str, suffixes: list[str]) -> None:
    if len({suffix.lower() for suffix in suffixes}) < len(suffixes):
        raise Refusal(
            f"its sample {key} has one member twice", "Give each sample a key of its own."
        )
