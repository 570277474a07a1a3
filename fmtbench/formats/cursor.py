"""Reading chosen rows of a file that can be read only from its start."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from fmtbench.core import forks
from fmtbench.core.columns import Array

Record = dict[str, Any]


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
