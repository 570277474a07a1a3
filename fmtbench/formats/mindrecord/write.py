"""Writes a shard without MindSpore."""

import json
import sqlite3
import struct
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from fmtbench.core.errors import UsageError
from fmtbench.core.schema import Field, Fields
from fmtbench.formats.base import FileWriter
from fmtbench.formats.mindrecord import NUMBERS, spelled

# MindSpore reads files together only if these are the same in all. Its own 16 and 32 MiB would
# leave most of a small shard empty. The header lists every page, which allows about 6 GB a shard.
HEADER_BYTES = 256 << 10
PAGE_BYTES = 4 << 20
# Version 3.0 packs arrays of integers, which could then not be read as they lie.
_VERSION = "2.0"
_PLACES = (
    *("ROW_ID", "PAGE_ID_RAW", "PAGE_OFFSET_RAW", "PAGE_OFFSET_RAW_END"),
    *("ROW_GROUP_ID", "PAGE_ID_BLOB", "PAGE_OFFSET_BLOB", "PAGE_OFFSET_BLOB_END"),
)


def _type_of(field: Field) -> dict[str, Any]:
    if field.dense and field.shape == () and np.can_cast(field.dtype, np.int64):
        return {"type": "int32" if np.can_cast(field.dtype, np.int32) else "int64"}
    if field.dense and field.dtype in NUMBERS:
        return {"shape": list(field.shape or [1]), "type": field.dtype}
    return {"type": "bytes"}


def _is_scalar(kind: dict[str, Any]) -> bool:
    return "shape" not in kind and kind["type"] != "bytes"


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


class Writer(FileWriter):
    """Scalars go into RAW_DATA pages, and all else into BLOB_DATA pages, each a group of rows."""

    suffix = ".mindrecord"

    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self._ours = {spelled(name): name for name in fields}
        self._schema = {name: _type_of(fields[self._ours[name]]) for name in sorted(self._ours)}
        self._scalars = [name for name, kind in self._schema.items() if _is_scalar(kind)]
        self._blobs = [name for name in self._schema if name not in self._scalars]
        self._pages: list[dict[str, Any]] = []
        # For each row: its group, its page, the start and end of its blob there, and its scalars.
        self._rows: list[tuple[int, int, int, int, dict[str, int]]] = []

    def _new_page(self, kind: str, first_row: int = 0) -> dict[str, Any]:
        number = sum(page["page_type"] == kind for page in self._pages)
        page = {"page_id": len(self._pages), "page_type": kind, "page_type_id": number}
        page |= {"start_row_id": first_row, "end_row_id": first_row, "page_size": 0, "shard_id": 0}
        self._pages.append(page | {"row_group_ids": []})
        return self._pages[-1]

    def _page_for(self, kind: str, size: int, first_row: int = 0) -> dict[str, Any]:
        """The last page if it has room, and else a new one. The file is left at its end."""
        page = self._pages[-1] if self._pages else None
        if page is None or page["page_type"] != kind or page["page_size"] + size > PAGE_BYTES:
            # A row that is larger than a page has run on into the next ones, which stay empty.
            for _ in range((page["page_size"] - 1) // PAGE_BYTES if page else 0):
                self._new_page("RAW_DATA")
            page = self._new_page(kind, first_row)
            self.file.seek(HEADER_BYTES + page["page_id"] * PAGE_BYTES)
        return page

    def write(self, row: int, sample: dict[str, Any]) -> dict[str, tuple[int, int]]:
        blob, spans = bytearray(), {}
        for name in map(self._ours.__getitem__, self._blobs):
            value = sample[name]
            content = value if isinstance(value, bytes) else value.tobytes()
            blob += struct.pack(">Q", len(content)) if len(self._blobs) > 1 else b""
            spans[name] = (len(blob), len(content))
            blob += content
        page = self._page_for("BLOB_DATA", 8 + len(blob), row)
        start = page["page_size"]
        page["page_size"] += self.file.write(_sized(bytes(blob)))
        page["end_row_id"] += 1
        page["row_group_ids"] = [{"id": 0, "offset": 0}]
        scalars = {name: int(sample[self._ours[name]]) for name in self._scalars}
        self._rows.append(
            (page["page_type_id"], page["page_id"], start, page["page_size"], scalars)
        )
        first = self.file.tell() - len(blob)
        return {name: (first + offset, size) for name, (offset, size) in spans.items()}

    def finish(self) -> None:
        index = []
        for blobs in [page for page in self._pages if page["page_type"] == "BLOB_DATA"]:
            first, rows = (
                blobs["start_row_id"],
                self._rows[blobs["start_row_id"] : blobs["end_row_id"]],
            )
            # MindSpore's own writer puts this id where there are no scalars.
            packed = [_sized(msgpack.packb(scalars or {"id": 0})) for *_, scalars in rows]
            page = self._page_for("RAW_DATA", sum(map(len, packed)))
            page["row_group_ids"].append({"id": blobs["page_type_id"], "offset": page["page_size"]})
            for row, ((*blob, scalars), data) in enumerate(zip(rows, packed, strict=True), first):
                start = page["page_size"]
                page["page_size"] += self.file.write(data)
                indexed = [each for name in self._indexed for each in (0, scalars[name])]
                index.append((row, page["page_id"], start, page["page_size"], *blob, *indexed))
        self.file.seek(0)
        self.file.write(self._header())
        super().finish()
        self._write_index(index)
        self.companions.append(f"{self.name}.db")

    @property
    def _indexed(self) -> list[str]:
        """MindSpore samples by class through this index. Its names go into SQL unquoted."""
        return [name for name in self._scalars if name.isidentifier()]

    def _header(self) -> bytes:
        header = {
            "header_size": HEADER_BYTES,
            "index_fields": [{"index_field": n, "schema_id": 0} for n in self._indexed] or None,
            "page": self._pages,
            "page_size": PAGE_BYTES,
            "schema": [{"blob_fields": self._blobs, "desc": "fmtbench", "schema": self._schema}],
            "shard_addresses": [self.name],
            "shard_id": 0,
            "statistics": None,
            "version": _VERSION,
        }
        text = _sized(json.dumps(header, separators=(",", ":")).encode())
        if len(text) > HEADER_BYTES:
            raise UsageError("A MindRecord shard holds about 6 GB at most. Give more --shards.")
        return text

    def _write_index(self, rows: Sequence[tuple[int, ...]]) -> None:
        columns = [f"{name} INT NOT NULL" for name in _PLACES]
        for number, name in enumerate(self._indexed):
            columns += [f"INC_{number} INT", f"{name}_0 INTEGER"]
        key = ", ".join(["ROW_ID", *(f"INC_{number}" for number in range(len(self._indexed)))])
        # In memory first, since SQLite wants locks that a file server may not have.
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
            database.execute(f"CREATE TABLE INDEXES({', '.join(columns)}, PRIMARY KEY({key}))")
            database.executemany(
                f"INSERT INTO INDEXES VALUES({','.join('?' * len(columns))})", rows
            )
            database.execute("CREATE TABLE SHARD_NAME(NAME TEXT NOT NULL)")
            database.execute("INSERT INTO SHARD_NAME VALUES(?)", [self.name])
            (self.folder / f"{self.name}.db").write_bytes(database.serialize())
