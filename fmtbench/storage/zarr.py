"""zarr's own store for obstore, with fmtbench's messages and its count of bytes."""

from collections.abc import Callable
from typing import Any

from zarr.storage import ObjectStore

from fmtbench.core.manifest import damaged
from fmtbench.core.urls import Url
from fmtbench.storage.base import Meter


class BucketStore(ObjectStore):  # type: ignore[type-arg]  # Not generic in zarr 3.1.0.
    def __init__(self, client: Any, failing: Callable[[str], Any], url: Url, meter: Meter) -> None:
        super().__init__(client, read_only=True)
        self._failing, self._url, self._meter = failing, url, meter

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        with self._failing(key):
            data = await super().get(key, prototype, byte_range)
        if data is None:  # zarr would take it for a chunk of zeros.
            raise damaged(self._url / key, "it is missing")
        self._meter.add(len(data))
        return data
