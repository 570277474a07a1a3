"""Writes a shard with pyarrow, plainly and uncompressed, so that each value is one range."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fmtbench.core import listed
from fmtbench.core.columns import Array, Columns, offsets_of, take
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import Part
from fmtbench.core.schema import Field, Fields
from fmtbench.formats import base
from fmtbench.formats.parquet import FEATURES
from fmtbench.formats.parquet.columns import IMAGE, header, header_bytes, is_image, is_numbers

# As `datasets` has it for images: its readers take a whole group to reach one row.
GROUP_ROWS = 100
# With one page for a group, a column's values lie end to end, and last in its chunk.
_PAGE_BYTES = 2**31 - 1
# Each string of bytes follows its length.
_LENGTH_BYTES = 4
_PROBE_BYTES = 32


def _nested(values: Array, rows: Array, inner: tuple[int, ...]) -> pa.Array:
    """Lists of `rows` items each, whose items are lists of the shape `inner`."""
    array = pa.array(values.reshape(-1))
    for side in reversed(inner):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, side, dtype=np.int32), array)
    return pa.ListArray.from_arrays(offsets_of(rows).astype(np.int32), array)


def _arrow(field: Field, column: Array) -> pa.Array:
    if field.kind in ("text", "texts"):
        return pa.array(column, pa.binary()).cast(pa.string())
    if field.listed:
        arrays = [listed.unpack(value, field) for value in column]
        return _nested(np.concatenate(arrays), np.array([*map(len, arrays)]), arrays[0].shape[1:])
    if is_numbers(field):
        rows = np.full(len(column), math.prod(column.shape[1:2]))
        return _nested(column, rows, column.shape[2:]) if field.shape else pa.array(column)
    files = pa.array([header(field, value) + _bytes(value) for value in column], pa.binary())
    if not is_image(field):
        return files
    return pa.StructArray.from_arrays([files, pa.nulls(len(files), pa.string())], fields=[*IMAGE])


def _bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else bytes(value.tobytes())


def _features(fields: Fields, classes: list[str]) -> dict[str, Any]:
    """Those that `datasets` cannot tell from the columns' types."""
    features: dict[str, Any] = {n: {"_type": "Image"} for n, f in fields.items() if is_image(f)}
    names = {"names": classes, "_type": "ClassLabel"}
    for name, field in fields.items() if classes else ():
        if field.kind == "labels":
            features[name] = {"feature": names, "_type": "Sequence"}
        elif (name, field.dtype, field.shape) == ("label", "int64", ()):
            features[name] = names
    return features


class Writer(base.Writer):
    def __init__(self, folder: Path, stem: str, fields: Fields, classes: list[str]) -> None:
        super().__init__(folder, stem, fields)
        self._name, self._classes = f"{stem}.parquet", classes
        self._file: Any = None
        # For each group and field: the length of each value, and how its first begins.
        self._groups: list[dict[str, tuple[Array, bytes]]] = []

    def _opened(self, schema: pa.Schema) -> Any:
        described = {"info": {"features": _features(self.fields, self._classes)}}
        return parquet.ParquetWriter(
            os.fspath(self.folder / self._name),
            schema.with_metadata({FEATURES: json.dumps(described)}),
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            data_page_size=_PAGE_BYTES,
        )

    def append(self, columns: Columns) -> None:
        for first in range(0, len(next(iter(columns.values()))), GROUP_ROWS):
            group = take(columns, slice(first, first + GROUP_ROWS))
            table = pa.table({n: _arrow(field, group[n]) for n, field in self.fields.items()})
            file = self._file = self._file or self._opened(table.schema)
            file.write_table(table)
            ranged = ((n, f) for n, f in self.fields.items() if not is_inline(f))
            self._groups.append(
                {
                    name: (
                        np.array([field.nbytes if field.dense else len(v) for v in group[name]]),
                        _bytes(group[name][0])[:_PROBE_BYTES],
                    )
                    for name, field in ranged
                }
            )

    def finish(self) -> None:
        self.close()
        metadata = parquet.read_metadata(self.folder / self._name)
        # An image has a second column, for its path.
        places = offsets_of([1 + is_image(field) for field in self.fields.values()]).tolist()
        numbers = dict(zip(self.fields, places, strict=False))
        with open(self.folder / self._name, "rb") as file:
            for number, group in enumerate(self._groups):
                for name, (lengths, start) in group.items():
                    field, chunk = (
                        self.fields[name],
                        metadata.row_group(number).column(numbers[name]),
                    )
                    gap = 0 if is_numbers(field) else _LENGTH_BYTES + header_bytes(field)
                    edges = offsets_of(lengths + gap)
                    end = chunk.data_page_offset + chunk.total_compressed_size
                    offsets = end - edges[-1] + edges[:-1] + gap
                    if os.pread(file.fileno(), len(start), offsets[0]) != start:
                        raise ValueError(f"pyarrow {pa.__version__} did not write {name} plainly")
                    self.place(name, self._name, offsets, lengths)
        self.parts.append(Part(self._name, self.count))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
