"""Convert image datasets to standard formats, load them fast, and measure which is best."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fmtbench.conversion.convert import convert as convert
    from fmtbench.core.errors import DatasetError as DatasetError
    from fmtbench.core.errors import Error as Error
    from fmtbench.core.errors import SourceError as SourceError
    from fmtbench.core.errors import StorageError as StorageError
    from fmtbench.core.errors import UnsupportedError as UnsupportedError
    from fmtbench.core.errors import UsageError as UsageError
    from fmtbench.core.errors import WorkerError as WorkerError
    from fmtbench.core.schema import Field as Field
    from fmtbench.dataset.base import Dataset as Dataset
    from fmtbench.dataset.opening import open as open
    from fmtbench.loading.loader import Loader as Loader
    from fmtbench.loading.reuse import Reuse as Reuse

# Names load on first use, so that `fmtbench --help` does not wait for torch.
_HOMES = {
    "convert": "conversion.convert",
    "open": "dataset.opening",
    "Dataset": "dataset.base",
    "Field": "core.schema",
    "Loader": "loading.loader",
    "Reuse": "loading.reuse",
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
    if name not in _HOMES:
        raise AttributeError(f"module 'fmtbench' has no attribute {name!r}")
    return getattr(import_module(f"fmtbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
