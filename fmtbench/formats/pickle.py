"""Pickle batches: a file for each batch, holding a dict with an array or a list for each field."""

import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.core.columns import Array, Columns, objects, take
from fmtbench.core.manifest import Part
from fmtbench.formats.base import Format, StreamReader, Writer

PROTOCOL = 5
# The opcodes that carry bytes, and how far into each its bytes begin.
_PAYLOAD_STARTS = {"SHORT_BINBYTES": 2, "BINBYTES": 5, "BINBYTES8": 9, "BYTEARRAY8": 9}


class _PortableArray:
    """Unpickles as an array under any numpy. An array's own pickle ties it to one major version."""

    def __init__(self, array: Array) -> None:
        self.payload = array.tobytes()
        self._layout = (array.shape, array.dtype.str)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray, (*self._layout, bytearray(self.payload))


class PickleWriter(Writer):
    def append(self, columns: Columns) -> None:
        name = f"{self.stem}-{len(self.written.parts):05d}.pkl"
        batch = {
            field: column.tolist() if column.dtype == object else _PortableArray(column)
            for field, column in columns.items()
        }
        data = pickle.dumps(batch, PROTOCOL)
        (self.folder / name).write_bytes(data)
        # By content, because a repeated value is stored only once.
        offsets = {
            bytes(payload): (position or 0) + _PAYLOAD_STARTS[opcode.name]  # type: ignore[arg-type]
            for opcode, payload, position in pickletools.genops(data)
            if opcode.name in _PAYLOAD_STARTS
        }
        for field, stored in batch.items():
            count = len(columns[field])
            if isinstance(stored, _PortableArray):
                size = self.fields[field].nbytes
                starts = offsets[stored.payload] + size * np.arange(count)
                self.written.place(field, name, starts, size)
            else:
                self.written.place(field, name, [offsets[v] for v in stored], [*map(len, stored)])
        self.written.parts.append(Part(name, count))

    def finish(self) -> None:
        """Each batch was complete when it was appended."""

    def close(self) -> None:
        """No file stays open."""


def _numeric_array(shape: tuple[int, ...], dtype: str, buffer: bytearray) -> Array:
    # An object array over given bytes would be a pointer to anywhere.
    if np.dtype(dtype).kind not in "biuf":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}, not of numbers")
    return np.ndarray(shape, dtype, buffer)


class _DataUnpickler(pickle.Unpickler):
    """Builds containers, bytes and arrays of numbers, and never runs a dataset's code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy", "ndarray"):
            return _numeric_array
        raise pickle.UnpicklingError(f"it names {module}.{name}, and a dataset may not run code")


class PickleReader(StreamReader[Columns]):
    def open(self, path: Path) -> Columns:
        with open(path, "rb") as file:
            batch = _DataUnpickler(file).load()
        return {n: batch[n] if f.dense else objects(batch[n]) for n, f in self.fields.items()}

    def read_part(self, handle: Columns, rows: Array) -> Columns:
        return take(handle, rows)


FORMAT = Format(PickleWriter, PickleReader)
