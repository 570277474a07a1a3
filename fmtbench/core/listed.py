"""Text, boxes and their labels as every format stores them: UTF-8, or bare numbers."""

from typing import Any

import numpy as np

from fmtbench.core.schema import Field


def pack(value: Any, field: Field) -> bytes:
    if isinstance(value, bytes):
        return value
    return value.encode() if isinstance(value, str) else np.asarray(value, field.dtype).tobytes()


def unpack(data: Any, field: Field) -> Any:
    """A `str`, or an array that may be a view of `data`. Damage is a ValueError."""
    if not isinstance(data, bytes):
        return data
    if field.kind == "text":
        return data.decode()
    numbers = np.frombuffer(data, field.dtype)
    return numbers.reshape(-1, 4) if field.kind == "boxes" else numbers
