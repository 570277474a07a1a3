"""One file to which all of a script's processes add what they measure, a line of JSON at a time."""

import json
import os
import tempfile
from contextlib import suppress
from typing import Any

from fmtbench.compat.script.settings import LEDGER

Entry = dict[str, Any]
_path: str | None = None


def join() -> bool:
    """Begins one, unless this process has inherited one. True if it is this process's to close."""
    global _path
    if LEDGER not in os.environ:
        descriptor, path = tempfile.mkstemp(".jsonl", "fmtbench-exec-")
        os.close(descriptor)
        os.environ[LEDGER] = f"{os.getpid()}:{path}"
    owner, _, _path = os.environ[LEDGER].partition(":")
    return owner == str(os.getpid())


def is_open() -> bool:
    return _path is not None


def add(entry: Entry) -> None:
    """A full disk, or a ledger that has been closed, must not stop the script."""
    with suppress(OSError):
        descriptor = os.open(_path or "", os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, f"{json.dumps(entry)}\n".encode())
        finally:
            os.close(descriptor)


def close() -> list[Entry]:
    entries = []
    with suppress(OSError), open(_path or "", "rb") as file:
        os.unlink(file.name)
        for line in file:
            with suppress(ValueError):  # Its writer was killed.
                entries.append(json.loads(line))
    return entries
