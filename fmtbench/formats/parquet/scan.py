"""Parquet files, with the images and the class names that Hugging Face's `datasets` gives them."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fmtbench.core.columns import Array, Columns, objects
from fmtbench.formats import scanning
from fmtbench.formats.arrays import MOST_ROWS
from fmtbench.formats.parquet import FEATURES
from fmtbench.formats.parquet.read import RowGroups
from fmtbench.formats.scanning import Refusal, Rows, Wanted
from fmtbench.formats.survey import ColumnBuilder, Piece, ScanResult

_KEPT_BYTES = 32 << 20


def _name(path: str) -> str:
    """An image is a struct of its `bytes`, and of a `path` that is never opened."""
    return path.replace(".", "/").removesuffix("/bytes")


def _values(column: pa.ChunkedArray) -> Array:
    """Numbers keep their dtype, which Python's own would lose."""
    kind, values = column.type, column.to_pylist()
    while inner := getattr(kind, "storage_type", None) or getattr(kind, "value_type", None):
        kind = inner
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        dtype = pa.array([], kind).to_numpy().dtype
        with suppress(TypeError, ValueError):  # Lists of unequal lengths, or with gaps.
            values = [None if value is None else np.array(value, dtype) for value in values]
    return objects(values)


def _columns(table: pa.Table) -> Columns:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return {_name(path): _values(c) for path, c in zip(table.column_names, table, strict=True)}


def _classes(schema: pa.Schema) -> dict[str, list[str]]:
    described = json.loads((schema.metadata or {}).get(FEATURES, "{}"))
    return dict(_class_labels((described.get("info") or {}).get("features"), ""))


def _class_labels(feature: Any, name: str) -> Iterator[tuple[str, list[str]]]:
    """At any depth. A list keeps what it holds under `feature`."""
    if not isinstance(feature, dict):
        return
    if feature.get("_type") == "ClassLabel" and "names" in feature:
        yield name, [*map(str, feature["names"])]
    for key, inner in feature.items():
        within = "_type" in feature and key == "feature"
        yield from _class_labels(inner, name if within else f"{name}/{key}".lstrip("/"))


def _chunks(path: Path, file: int, group: Any) -> dict[str, Piece]:
    """The bytes of the columns in which values could lie as they are."""
    pieces = {}
    with open(path, "rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.compression == "UNCOMPRESSED":
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                data = os.pread(stream.fileno(), min(size, chunk.total_compressed_size), start)
                name = _name(chunk.path_in_schema.partition(".list.")[0])
                pieces[name] = Piece("", data, file, start)
    return pieces


class Scanner(scanning.Scanner):
    streams = False

    def scan(self, path: Path, numbers: Mapping[Path, int]) -> ScanResult:
        groups, builders = RowGroups(path, _columns), defaultdict[str, ColumnBuilder](ColumnBuilder)
        metadata = groups.file.metadata
        if metadata.num_rows > MOST_ROWS:
            raise Refusal(
                f"it is past the limit of {MOST_ROWS:,} rows", "Cut it into smaller files."
            )
        for number in range(metadata.num_row_groups):
            pieces = _chunks(path, numbers[path], metadata.row_group(number))
            for name, column in groups.group(number).items():
                for value in column:
                    builders[name].add(value, pieces.get(name), parses=False)
        columns = {name: builder.column() for name, builder in builders.items()}
        return ScanResult(columns, metadata.num_rows, _classes(groups.file.schema_arrow))

    def open(self, path: Path, wanted: Wanted, library: bool) -> Rows:
        names = parquet.read_schema(path).names
        tops = [n for n in names if any(f"{each}/".startswith(f"{_name(n)}/") for each in wanted)]
        return RowGroups(path, _columns, tops, _KEPT_BYTES)
