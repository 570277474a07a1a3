"""A package for each format, behind the contract in `base`. Others never ask a format's name."""

from importlib import import_module
from typing import TYPE_CHECKING

from fmtbench.core.errors import require_choice

if TYPE_CHECKING:
    from fmtbench.formats.base import Format

# Each name is a package in this one that defines FORMAT. The first five are the default.
FORMATS = ("hdf5", "lmdb", "pickle", "webdataset", "zarr")
EVERY_FORMAT = (*FORMATS, "tfrecord", "mindrecord", "caffe")
READERS = ("direct", "library")
# What unconverted files are called in results.
FOLDER = "folder"


def load(name: str) -> "Format":
    require_choice("format", name, EVERY_FORMAT)
    found: Format = import_module(f"fmtbench.formats.{name}").FORMAT
    return found


def with_option(option: str) -> set[str]:
    """The formats whose writers take this setting of a conversion."""
    return {name for name in EVERY_FORMAT if option in load(name).options}
