"""Convert image datasets to standard formats, load them fast, and measure which is best."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fmtbench import transforms as transforms
    from fmtbench.compat.folder import ImageFolder as ImageFolder
    from fmtbench.compat.loader import DataLoader as DataLoader
    from fmtbench.conversion.convert import convert as convert
    from fmtbench.conversion.transaction import Conversion as Conversion
    from fmtbench.core.errors import DatasetError as DatasetError
    from fmtbench.core.errors import Error as Error
    from fmtbench.core.errors import SourceError as SourceError
    from fmtbench.core.errors import StorageError as StorageError
    from fmtbench.core.errors import UnsupportedError as UnsupportedError
    from fmtbench.core.errors import UsageError as UsageError
    from fmtbench.core.errors import WorkerError as WorkerError
    from fmtbench.core.schema import Field as Field
    from fmtbench.dataset.base import Dataset as Dataset
    from fmtbench.dataset.concat import concat as concat
    from fmtbench.dataset.opening import open as open
    from fmtbench.dataset.subset import split as split
    from fmtbench.dataset.subset import subset as subset
    from fmtbench.loading.loader import BatchInfo as BatchInfo
    from fmtbench.loading.loader import Loader as Loader
    from fmtbench.loading.order.pairs import Pairs as Pairs
    from fmtbench.loading.order.samplers import ClassBalancedSampler as ClassBalancedSampler
    from fmtbench.loading.order.samplers import PKSampler as PKSampler
    from fmtbench.loading.order.samplers import WeightedSampler as WeightedSampler
    from fmtbench.loading.padding import Pad as Pad
    from fmtbench.loading.pipeline import Stats as Stats
    from fmtbench.loading.reuse.cache import Cache as Cache
    from fmtbench.loading.reuse.settings import Reuse as Reuse

# Names load on first use, so that `fmtbench --help` does not wait for torch.
_HOMES = {
    "convert": "conversion.convert",
    "open": "dataset.opening",
    "Dataset": "dataset.base",
    "Field": "core.schema",
    "Loader": "loading.loader",
    "DataLoader": "compat.loader",
    "ImageFolder": "compat.folder",
    "Reuse": "loading.reuse.settings",
    "BatchInfo": "loading.loader",
    "Cache": "loading.reuse.cache",
    "Pad": "loading.padding",
    "Pairs": "loading.order.pairs",
    "Stats": "loading.pipeline",
    "ClassBalancedSampler": "loading.order.samplers",
    "PKSampler": "loading.order.samplers",
    "WeightedSampler": "loading.order.samplers",
    "concat": "dataset.concat",
    "split": "dataset.subset",
    "subset": "dataset.subset",
    "Conversion": "conversion.transaction",
    "Error": "core.errors",
    "DatasetError": "core.errors",
    "SourceError": "core.errors",
    "StorageError": "core.errors",
    "UnsupportedError": "core.errors",
    "UsageError": "core.errors",
    "WorkerError": "core.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "transforms":
        return import_module("fmtbench.transforms")
    if name not in _HOMES:
        raise AttributeError(f"module 'fmtbench' has no attribute {name!r}")
    if _HOMES[name] != "core.errors":
        import_module("fmtbench.core.errors").require_posix()
    return getattr(import_module(f"fmtbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
