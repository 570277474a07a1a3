"""Writes batches that any numpy can load, and finds their values among the opcodes."""

import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, Columns
from fmtbench.core.manifest import Part
from fmtbench.core.schema import Fields
from fmtbench.formats import base

PROTOCOL = 5
# Earlier protocols spell bytes as text.
_FIRST_WITH_BYTES = 3
# The opcodes that carry bytes, and how far into each its bytes begin.
_PAYLOAD_STARTS = {"SHORT_BINBYTES": 2, "BINBYTES": 5, "BINBYTES8": 9, "BYTEARRAY8": 9}


class _PortableArray:
    """Unpickles as an array under any numpy. An array's own pickle ties it to one major version."""

    def __init__(self, array: Array) -> None:
        self.payload = array.tobytes()
        self._layout = (array.shape, array.dtype.str)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray, (*self._layout, bytearray(self.payload))


class Writer(base.Writer):
    def __init__(
        self, folder: Path, stem: str, fields: Fields, pickle_protocol: int = PROTOCOL
    ) -> None:
        super().__init__(folder, stem, fields)
        self._protocol = pickle_protocol

    def append(self, columns: Columns) -> None:
        name = f"{self.stem}-{len(self.parts):05d}.pkl"
        batch = {
            field: column.tolist() if column.dtype == object else _PortableArray(column)
            for field, column in columns.items()
        }
        data = pickle.dumps(batch, self._protocol)
        (self.folder / name).write_bytes(data)
        count = len(next(iter(columns.values())))
        self.parts.append(Part(name, count))
        if self._protocol >= _FIRST_WITH_BYTES:
            self._place(name, count, batch, data)

    def _place(self, name: str, count: int, batch: dict[str, Any], data: bytes) -> None:
        # By content, because a repeated value is stored only once.
        offsets = {
            bytes(payload): (position or 0) + _PAYLOAD_STARTS[opcode.name]  # type: ignore[arg-type]
            for opcode, payload, position in pickletools.genops(data)
            if opcode.name in _PAYLOAD_STARTS
        }
        for field, stored in batch.items():
            if isinstance(stored, _PortableArray):
                size = self.fields[field].nbytes
                starts = offsets[stored.payload] + size * np.arange(count)
                self.place(field, name, starts, size)
            else:
                self.place(field, name, [offsets[v] for v in stored], [*map(len, stored)])
