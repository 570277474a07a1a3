"""The one place that tells which kind of storage a path or a URL is on."""

from fmtbench.core.urls import Place, Url
from fmtbench.storage.base import Store
from fmtbench.storage.bucket import Bucket
from fmtbench.storage.disk import Disk


def store_at(place: Place) -> Store:
    return Bucket(place) if isinstance(place, Url) else Disk(place)
