"""Reads shards with zarr."""

from collections.abc import Callable
from typing import Any

import numpy as np
import zarr

from fmtbench.core.columns import Array
from fmtbench.formats.arrays import ArrayReader


class Reader(ArrayReader):
    edges = ".spans"

    def arrays(self, part: str) -> Callable[[str, str], Any]:
        store = self.store.zarr_store()
        return lambda name, suffix: zarr.open_array(
            store, path=f"{part}/{name}{suffix}", mode="r", zarr_format=3
        )

    @staticmethod
    def take(array: Any, rows: Array) -> Array:
        # Each call to the library is dear, so there is one for all rows.
        together = (np.diff(rows) == 1).all()
        taken: Array = array[int(rows[0]) : int(rows[-1]) + 1] if together else array.oindex[rows]
        return taken
