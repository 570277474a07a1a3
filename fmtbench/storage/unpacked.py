"""Unpacked copies of archives, which lie in the cache while some process reads them.

Whatever reads a copy has a `Hold` on it, which is a shared lock, so the ranks of a job share one.
The last to let go removes it, and what a killed process leaves is removed at the next unpacking.
Where the cache has no locks, each process has a copy of its own.
"""

import atexit
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from fmtbench.core import locks
from fmtbench.core.errors import Error, SourceError, StorageError, cause
from fmtbench.core.resources import cache_home
from fmtbench.storage.archives import unpack

_LOCK, _DONE = "lock", "done"
# The holds of a conversion, and those that are being gathered for a dataset to keep.
_brief: ContextVar[dict[Path, "Hold"] | None] = ContextVar("brief", default=None)
_noted: ContextVar[list["Hold"] | None] = ContextVar("noted", default=None)
_lasting: "weakref.WeakValueDictionary[Path, Hold]" = weakref.WeakValueDictionary()
# Those that nothing else keeps.
_until_exit: set["Hold"] = set()


def _home() -> Path:
    return cache_home().absolute() / "unpacked"


def as_given(text: str) -> str:
    """`text` with each path in an unpacked copy spelled as a path in its archive."""
    return re.sub(re.escape(str(_home())) + "/[0-9a-f]{32}/files", "", text)


@contextmanager
def named_as_given() -> Iterator[None]:
    """Applies `as_given` to the message of an error."""
    try:
        yield
    except Error as error:
        error.args = (as_given(str(error)),)
        raise


@contextmanager
def unpacking_briefly() -> Iterator[None]:
    """What is unpacked inside this is let go at its end."""
    token = _brief.set(holds := dict[Path, Hold]())
    try:
        yield
    finally:
        _brief.reset(token)
        for hold in holds.values():
            hold.release()


@contextmanager
def noting_copies() -> Iterator[list["Hold"]]:
    """What is unpacked inside this stays for as long as the list is kept."""
    token = _noted.set(holds := list[Hold]())
    try:
        yield holds
    finally:
        _noted.reset(token)


def _version(archive: Path, charset: str | None) -> str:
    status = archive.stat()
    return f"{archive} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {charset}"


def unpacked(archive: Path, charset: str | None = None) -> Path:
    """The folder that holds its members. Its path ends in the archive's own, for `as_given`."""
    archive, brief, noted = Path(os.path.abspath(archive)), _brief.get(), _noted.get()
    name = _version(archive, charset) + ("" if _has_locks() else f" {os.uname()[1]} {os.getpid()}")
    copy = _home() / hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
    hold = _lasting.get(copy) or (brief or {}).get(copy)
    if hold is None or not (copy / _DONE).exists():
        hold = (_lasting if brief is None else brief)[copy] = Hold(copy, archive, charset)
    if noted is not None:
        noted += [hold] * (hold is _lasting.get(copy))
    elif hold is _lasting.get(copy):
        _until_exit.add(hold)
    return hold.folder


class Hold:
    """Unpickling one unpacks its archive again, if the copy has gone meanwhile."""

    def __init__(self, copy: Path, archive: Path, charset: str | None, version: str = "") -> None:
        self.folder = copy / "files" / archive.relative_to(archive.anchor)
        self._state = copy, archive, charset, version or _version(archive, charset)
        try:
            self._lock, made = self._locked(*self._state)
        except BaseException as error:
            _remove_if_unused(copy)
            if not isinstance(error, OSError):
                raise
            raise StorageError(
                f"Cannot unpack {archive} in {_home()}: {cause(error)}. "
                "Set XDG_CACHE_HOME to a folder on a local disk."
            ) from error
        self._owner = os.getpid() if made or _has_locks() else 0
        self._let_go = weakref.finalize(self, _let_go, self._lock, copy, self._owner)
        self._let_go.atexit = False

    def _locked(
        self, copy: Path, archive: Path, charset: str | None, version: str
    ) -> tuple[int, bool]:
        """With whether it was unpacked just now."""
        while True:
            with _lock_of(copy, fcntl.LOCK_SH) as lock:  # It waits for any that is unpacking.
                if lock is not None and (copy / _DONE).exists():
                    return os.dup(lock), False
            with _lock_of(copy, fcntl.LOCK_EX | fcntl.LOCK_NB) as lock:
                if lock is None:
                    time.sleep(0.01)
                elif not (copy / _DONE).exists():
                    if not archive.exists() or _version(archive, charset) != version:
                        raise SourceError(
                            f"{archive} has changed since it was opened. Open it again."
                        )
                    for other in _home().glob(f"*.{_LOCK}") if _has_locks() else ():
                        _remove_if_unused(other.with_suffix(""))
                    shutil.rmtree(copy, ignore_errors=True)
                    unpack(archive, self.folder, charset)
                    (copy / _DONE).touch()
                    # Kept from now on, or another process could take it for unused.
                    locks.flock(lock, fcntl.LOCK_SH)
                    if (copy / _DONE).exists():
                        return os.dup(lock), True

    def release(self) -> None:
        """Even if there are forks, which have the same lock and may outlive their use of it."""
        if self._let_go.alive and self._owner == os.getpid():
            locks.flock(self._lock, fcntl.LOCK_UN)
        self._let_go()

    def __reduce__(self) -> tuple[Any, ...]:
        return _held_again, self._state


def _held_again(copy: Path, *source: Any) -> Hold:
    return _lasting.get(copy) or _lasting.setdefault(copy, Hold(copy, *source))


@atexit.register
def _release_all() -> None:
    for hold in [*_lasting.values()]:
        hold.release()


def _let_go(lock: int, copy: Path, owner: int) -> None:
    os.close(lock)
    if os.getpid() == owner:
        _remove_if_unused(copy)


def _has_locks() -> bool:
    with suppress(OSError):  # Unpacking reports it.
        _home().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=_home()) as file:
            return locks.flock(file.fileno(), fcntl.LOCK_SH)
    return True


@contextmanager
def _lock_of(copy: Path, operation: int) -> Iterator[int | None]:
    """None if another has it, or has just removed its file."""
    copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path, held = copy.with_suffix(f".{_LOCK}"), False
    lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        with suppress(BlockingIOError, FileNotFoundError):
            locks.flock(lock, operation)
            held = os.path.samestat(os.fstat(lock), path.stat())
        yield lock if held else None
    finally:
        os.close(lock)


def _remove_if_unused(copy: Path) -> None:
    if not copy.with_suffix(f".{_LOCK}").exists():
        return
    with suppress(OSError), _lock_of(copy, fcntl.LOCK_EX | fcntl.LOCK_NB) as lock:
        if lock is not None:
            (copy / _DONE).unlink(missing_ok=True)
            shutil.rmtree(copy, ignore_errors=True)
            copy.with_suffix(f".{_LOCK}").unlink()
