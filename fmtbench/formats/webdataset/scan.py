"""WebDataset shards. Members are decoded by their suffix, and never by running anything."""

import gzip
import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgpack
from webdataset import tenbin

from fmtbench.formats.compression import open_stream
from fmtbench.formats.pickle.unpickle import load_foreign
from fmtbench.formats.scanning import Record, RecordScanner, Refusal, Wanted
from fmtbench.formats.survey import Piece, ScanResult
from fmtbench.formats.webdataset.members import Shard, is_sample
from fmtbench.formats.webdataset.read import with_webdataset
from fmtbench.sources.files.walk import IMAGE_SUFFIXES

_MOST_UNZIPPED = 256 << 20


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
            raise Refusal("a member unzips to more than the limit of 256 MiB", "Store it unzipped.")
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


def _samples(shard: Shard) -> Iterator[tuple[str, list[Piece]]]:
    for key, pieces in shard.samples():
        yield key, [piece._replace(name=name) for name, piece in _named(pieces).items()]


class Scanner(RecordScanner):
    def samples(self, path: Path) -> Iterator[tuple[str, list[Piece]]]:
        return _samples(Shard(path))

    def scan(self, path: Path, numbers: Mapping[Path, int]) -> ScanResult:
        result = self.surveyed(_samples(shard := Shard(path)), numbers[path])
        result.strays, result.beyond_library = shard.strays, shard.irregular
        return result

    def parse(self, piece: str, data: bytes) -> Record:
        value = _decoded(piece, data)
        name = piece.removesuffix(".gz")
        name = name.rpartition(".")[0] or name
        if isinstance(value, dict):
            return {f"{name}/{key}": each for key, each in value.items()}
        return {name: value}

    def library_records(self, path: Path, wanted: Wanted) -> Iterator[Record]:
        for sample in with_webdataset(open_stream(path, None), is_sample):
            members = _named({key: data for key, data in sample.items() if key[:2] != "__"})
            yield {n: v for member in members.items() for n, v in self.parse(*member).items()}
