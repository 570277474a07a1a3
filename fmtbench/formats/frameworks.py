"""Library readers that go through a framework, such as TensorFlow."""

import os
from abc import abstractmethod
from importlib import import_module
from typing import Any

from fmtbench import formats
from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import UnsupportedError
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import Field
from fmtbench.formats.base import StreamReader, column_of
from fmtbench.formats.cursor import Cursor
from fmtbench.storage.base import Store

# The process in which each framework started its threads.
_started_in: dict[str, int] = {}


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


class FrameworkReader(StreamReader[Cursor]):
    """Through a framework that fmtbench does not depend on, and that has threads of its own."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        super().__init__(store, manifest)
        framework(str(formats.load(manifest.format).framework))

    @property
    def forkable(self) -> bool:
        """Their thread pools do not survive a fork."""
        return False

    @abstractmethod
    def stored(self, field: Field, value: Any) -> Any:
        """The bytes that fmtbench stored, from the framework's value."""

    def read_part(self, handle: Cursor, rows: Array) -> Columns:
        records = handle(rows)
        return {
            name: column_of(field, [self.stored(field, record[name]) for record in records])
            for name, field in self.fields.items()
        }
