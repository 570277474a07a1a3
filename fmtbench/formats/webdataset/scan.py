"""WebDataset shards. Members are decoded by their suffix, and never by running anything."""

import gzip
import io
import json
import re
import tarfile
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, cast

import msgpack
from webdataset import tenbin

from fmtbench.formats.pickle.unpickle import load_foreign
from fmtbench.formats.scanning import (
    Record,
    RecordScanner,
    Wanted,
    is_gzip,
    open_stream,
    read_exactly,
)
from fmtbench.formats.survey import Piece
from fmtbench.formats.webdataset.read import with_webdataset
from fmtbench.sources.walk import IMAGE_SUFFIXES, is_litter
from fmtbench.storage.archives import StrictHeader

# As the library has it, a key ends at the first dot of the file's own name.
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)")
_MOST_UNZIPPED = 256 << 20


def _is_sample(name: str) -> bool:
    hidden = any(map(is_litter, name.split("/"))) or re.match(r"__[^/]*__($|/)", name)
    return not hidden and _MEMBER.fullmatch(name) is not None


def _tensors(data: bytes) -> Record:
    at, chunks = 0, []
    while at < len(data):
        size = int.from_bytes(data[at + 8 : at + 16], "little")
        chunks.append(data[at + 16 : at + 16 + size])
        at += 16 + tenbin.roundup(size)
    arrays, names = tenbin.decode_list(chunks, infos=True)
    return {name or str(place): arrays[place] for place, name in enumerate(names)}


def _decoded(suffix: str, data: bytes) -> Any:
    suffix, _, last = f".{suffix}".rpartition(".")
    if last == "gz":
        unzipped = gzip.GzipFile(fileobj=io.BytesIO(data))
        data = b"".join(
            iter(lambda: unzipped.read(1 << 20 if unzipped.tell() < _MOST_UNZIPPED else 0), b"")
        )
        if unzipped.read(1):
            raise ValueError("a member unzips to more than the limit of 256 MiB")
        last = suffix.rpartition(".")[2]
    if last in ("cls", "cls2", "class", "label", "id", "index", "inx"):
        return int(data) if re.fullmatch(rb"\s*-?\d{1,18}\s*", data) else data.strip()
    if last in ("json", "jsn"):
        return json.loads(data)
    if last in ("mp", "msg", "msgpack"):
        return msgpack.unpackb(data, strict_map_key=False, unicode_errors="replace")
    if last in ("pkl", "pyd", "pickle"):
        return load_foreign(data)
    return _tensors(data) if last in ("ten", "tb") else data


def _named(members: Mapping[str, Any]) -> dict[str, Any]:
    """A sample's one picture is `image`, so that its type may differ from sample to sample."""
    pictures = [suffix for suffix in members if f".{suffix.lower()}" in IMAGE_SUFFIXES]
    renamed = {pictures[0]: "image"} if len(pictures) == 1 and "image" not in members else {}
    return {renamed.get(suffix, suffix.lower()): value for suffix, value in members.items()}


def _members(path: Path) -> Iterator[tuple[str, str, Piece]]:
    compressed = is_gzip(path)
    with (
        open_stream(path, compressed) as file,
        tarfile.TarFile(fileobj=file, tarinfo=StrictHeader) as archive,
    ):
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if member.size < 0 or member.issparse():
                raise ValueError(f"its member {member.name} is sparse or damaged")
            if (member.islnk() or member.issym()) and _is_sample(member.name):
                raise ValueError(f"its member {member.name} is a link, which WebDataset would drop")
            if member.isreg() and _is_sample(member.name):
                key, suffix = cast(re.Match[str], _MEMBER.fullmatch(member.name)).groups()
                data = read_exactly(cast(BinaryIO, archive.extractfile(member)), member.size)
                yield (
                    key,
                    suffix,
                    Piece("", data, offset=None if compressed else member.offset_data),
                )
        # Only its end shows whether a gzip stream was whole.
        while compressed and file.read(1 << 20):
            pass


class Scanner(RecordScanner):
    def samples(self, path: Path) -> Iterator[tuple[str, list[Piece]]]:
        for key, members in groupby(_members(path), lambda member: member[0]):
            pieces = [(suffix, piece) for _, suffix, piece in members]
            if len(dict(pieces)) < len(pieces):
                raise ValueError(f"its sample {key} has one member twice")
            yield key, [piece._replace(name=name) for name, piece in _named(dict(pieces)).items()]

    def parse(self, piece: str, data: bytes) -> Record:
        value = _decoded(piece, data)
        name = piece.removesuffix(".gz")
        name = name.rpartition(".")[0] or name
        if isinstance(value, dict):
            return {f"{name}/{key}": each for key, each in value.items()}
        return {name: value}

    def library_records(self, path: Path, wanted: Wanted) -> Iterator[Record]:
        for sample in with_webdataset(open_stream(path, compressed=False), _is_sample):
            members = _named({key: data for key, data in sample.items() if key[:2] != "__"})
            yield {n: v for member in members.items() for n, v in self.parse(*member).items()}
