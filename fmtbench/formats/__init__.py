"""A package for each format, behind the contract in `base`. Others never ask a format's name."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fmtbench.core.errors import UnsupportedError, require_choice

if TYPE_CHECKING:
    from fmtbench.formats.base import Format

# Each name is a package in this one that defines FORMAT. The first five are the default.
FORMATS = ("hdf5", "lmdb", "pickle", "webdataset", "zarr")
EVERY_FORMAT = (*FORMATS, "tfrecord", "mindrecord", "caffe", "parquet")
READERS = ("direct", "library")
# What loose files are called: unconverted ones, and the copy that `convert` makes of them.
FOLDER = "folder"
# The process in which each framework started its threads.
_started_in: dict[str, int] = {}


def load(name: str) -> "Format":
    require_choice("format", name, EVERY_FORMAT)
    found: Format = import_module(f"fmtbench.formats.{name}").FORMAT
    return found


def with_option(option: str) -> set[str]:
    """The formats whose writers take this setting of a conversion."""
    return {name for name in EVERY_FORMAT if option in load(name).options}


def framework(module: str) -> Any:
    if _started_in.get(module, os.getpid()) != os.getpid():
        raise UnsupportedError(
            f"{module} cannot be used in a fork of a process that has started it. Use "
            "fmtbench.Loader, or give torch's DataLoader multiprocessing_context='spawn'."
        )
    try:
        imported = import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"This format's library reader is {module.partition('.')[0]}, which is not installed. "
            "Install it, or use the direct reader, which needs no framework."
        ) from error
    _started_in[module] = os.getpid()
    return imported
