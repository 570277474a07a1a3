"""Libraries that read a file only from its start, and the frameworks among them."""

import os
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from fmtbench.core import forks
from fmtbench.core.columns import Array
from fmtbench.core.errors import UnsupportedError

Record = dict[str, Any]

# The process in which each framework started its threads.
_started_in: dict[str, int] = {}


class Cursor:
    """A place in one stream. Going back means starting again."""

    def __init__(self, start: Callable[[], Iterator[Record]]) -> None:
        self._start = start
        self._lock = threading.Lock()
        self._record: Record | None = None
        self._row = -1
        # A framework's iterator crashes or hangs if it is destroyed in a fork.
        forks.keep_in_forks(self)

    def __call__(self, rows: Array) -> list[Record]:
        with self._lock:
            return [self._at(row) for row in rows.tolist()]

    def _at(self, row: int) -> Record:
        if row < self._row or self._record is None:
            self._records, self._row = self._start(), -1
        while self._row < row:
            self._record = None  # Should the read fail, the next one starts afresh.
            self._record = next(self._records, None)
            if self._record is None:
                raise EOFError("it ends before its last sample")
            self._row += 1
        assert self._record is not None
        return self._record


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
