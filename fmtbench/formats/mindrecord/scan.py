"""MindRecord files of version 2.0 and 3.0. Their pages tell all, so the `.db` is not read."""

import json
import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import msgpack
import numpy as np

from fmtbench.core.columns import Array, offsets_of
from fmtbench.formats.mindrecord import NUMBERS
from fmtbench.formats.mindrecord.read import with_mind_dataset
from fmtbench.formats.scanning import Record, RecordScanner, Wanted, read_exactly
from fmtbench.formats.survey import Piece

_SCALARS, _BLOB = "scalars", "blob"
_layout = lru_cache(json.loads)


def _sized(file: BinaryIO) -> bytes:
    return read_exactly(file, struct.unpack("<Q", read_exactly(file, 8))[0])


def _header(path: Path) -> Any:
    with open(path, "rb") as file:
        header = json.loads(_sized(file))
    if header["version"] not in ("2.0", "3.0"):
        raise ValueError(f"it has version {header['version']}, and only 2.0 and 3.0 are known")
    return header


def _unpacked(data: bytes, dtype: str) -> Array:
    """A count, two bits for the width of each integer, and then the integers."""
    (count,) = struct.unpack_from(">I", data)
    pairs = np.unpackbits(np.frombuffer(data, np.uint8, -(-count // 4), 4)).reshape(-1, 2)[:count]
    widths = 1 << (2 * pairs[:, 0] + pairs[:, 1]).astype(np.int64)
    starts = 4 + -(-count // 4) + offsets_of(widths)
    if starts[-1] != len(data):
        raise ValueError("an array of integers is damaged")
    numbers, flat = np.empty(count, dtype), np.frombuffer(data, np.uint8)
    for width in (1, 2, 4, 8):
        places = starts[:-1][widths == width, None] + np.arange(width)
        numbers[widths == width] = flat[places].view(f"<i{width}")[:, 0]
    return numbers


class Scanner(RecordScanner):
    def files(self, path: Path) -> list[Path]:
        index = path.with_name(f"{path.name}.db")
        return [path, *[index] * index.exists()]

    def with_siblings(self, path: Path) -> list[Path]:
        names = [Path(address).name for address in _header(path)["shard_addresses"]]
        return [path.with_name(name) for name in names] if path.name in names else [path]

    def samples(self, path: Path) -> Iterator[tuple[None, list[Piece]]]:
        header = _header(path)
        # What parsing needs is the name of each piece, so that the index keeps it.
        schema = [header["schema"][0][key] for key in ("schema", "blob_fields")]
        names = [json.dumps([kind, header["version"], *schema]) for kind in (_BLOB, _SCALARS)]
        blobs, groups = [], dict[int, int]()
        for page in header["page"] or ():
            start = header["header_size"] + page["page_id"] * header["page_size"]
            if page["page_type"] == "BLOB_DATA":
                blobs.append(
                    (page["start_row_id"], page["end_row_id"], page["page_type_id"], start)
                )
            else:
                groups |= {
                    each["id"]: start + each["offset"] for each in page["row_group_ids"] or ()
                }
        # Each row has a length of its own in the file, which bounds what a header may claim.
        if sum(abs(end - first) for first, end, *_ in blobs) > path.stat().st_size // 8:
            raise ValueError("its header claims more rows than it has room for")
        with open(path, "rb") as blob_file, open(path, "rb") as scalar_file:
            for first, end, group, start in sorted(blobs):
                blob_file.seek(start)
                scalar_file.seek(groups[group])
                for _ in range(first, end):
                    files = zip(names, (blob_file, scalar_file), strict=True)
                    places = [(name, file.tell() + 8, _sized(file)) for name, file in files]
                    yield None, [Piece(name, data, offset=at) for name, at, data in places]

    def parse(self, piece: str, data: bytes) -> Record:
        kind, version, schema, blob_fields = _layout(piece)
        if kind == _SCALARS:
            scalars = msgpack.unpackb(data, unicode_errors="replace")
            types = {name: each["type"] for name, each in schema.items() if name not in blob_fields}
            return {
                name: np.array(scalars[name], dtype) if dtype in NUMBERS else scalars[name]
                for name, dtype in types.items()
            }
        record, at = dict[str, Any](), 0
        for name in blob_fields:
            size = len(data)
            if len(blob_fields) > 1:
                (size,), at = struct.unpack_from(">Q", data, at), at + 8
            content, dtype, at = data[at : at + size], schema[name]["type"], at + size
            if len(content) < size:
                raise ValueError(f"its {name} is cut short")
            if dtype not in NUMBERS:
                record[name] = content
            elif version == "3.0" and dtype.startswith("int"):
                record[name] = _unpacked(content, dtype).reshape(schema[name]["shape"])
            else:
                record[name] = np.frombuffer(content, dtype).reshape(schema[name]["shape"])
        return record

    def library_records(self, path: Path, wanted: Wanted) -> Iterator[Record]:
        for row in with_mind_dataset(path, list(wanted)):
            yield {name: v if v.dtype.name in NUMBERS else v.tobytes() for name, v in row.items()}
