"""Text and objects as every format stores them: UTF-8, a JSON array of text, or bare numbers."""

import json
from typing import Any

import numpy as np

from fmtbench.core.schema import Field


def pack(value: Any, field: Field) -> bytes:
    if isinstance(value, bytes):
        return value
    if field.kind == "texts" and not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return value.encode() if isinstance(value, str) else np.asarray(value, field.dtype).tobytes()


def unpack(data: Any, field: Field) -> Any:
    """A `str`, a list of them, or an array that may be a view of `data`. Damage is a ValueError."""
    if not isinstance(data, bytes):
        return data
    if not field.per_object:
        return json.loads(data) if field.kind == "texts" else data.decode()
    numbers = np.frombuffer(data, field.dtype)
    return numbers.reshape(-1, 4) if field.kind == "boxes" else numbers
