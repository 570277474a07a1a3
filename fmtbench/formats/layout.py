"""How stored numbers are brought to the layout of their field."""

import io
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fmtbench.core.columns import Array

# Each is the axes of one sample, as it is stored and as it is delivered.
AS_IS, FROM_PLANES, FROM_BGR_PLANES, TO_PLANES = "", "CHW to HWC", "BGR CHW to HWC", "HWC to CHW"
ADD_CHANNEL, TO_SCALAR = "HW to HWC", "one to scalar"


@dataclass(frozen=True)
class Layout:
    # As stored, with its byte order. A side that differs between samples is -1.
    dtype: str
    shape: tuple[int, ...]
    reorder: str = AS_IS

    def applied(self, samples: Array) -> Array:
        if not samples.dtype.isnative:
            samples = samples.astype(samples.dtype.newbyteorder("="))
        if self.reorder in (FROM_PLANES, FROM_BGR_PLANES):
            planes = [*samples.swapaxes(0, 1)]
            # Several times as quick as copying a transposed view.
            return np.stack(planes[::-1] if self.reorder == FROM_BGR_PLANES else planes, -1)
        if self.reorder == TO_PLANES:
            return np.ascontiguousarray(samples.transpose(0, 3, 1, 2))
        if self.reorder == ADD_CHANNEL:
            return samples[..., None]
        return samples[:, 0] if self.reorder == TO_SCALAR else samples

    @property
    def delivered(self) -> tuple[int, ...]:
        shape = self.shape
        planes = (*shape[1:], *shape[:1])
        shapes = {FROM_PLANES: planes, FROM_BGR_PLANES: planes, ADD_CHANNEL: (*shape, 1)}
        shapes |= {TO_PLANES: (*shape[-1:], *shape[:-1]), TO_SCALAR: ()}
        return shapes.get(self.reorder, shape)


@lru_cache(256)
def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """What makes a .npy file of bare numbers, for a format whose values should tell their shape."""
    stream, described = io.BytesIO(), {"descr": np.dtype(dtype).str, "fortran_order": False}
    np.lib.format.write_array_header_1_0(stream, described | {"shape": shape})
    return stream.getvalue()


def npy_numbers(data: bytes) -> bytes:
    """What follows such a header."""
    return data[10 + int.from_bytes(data[8:10], "little") :]
