"""How long a script's loop waits for one loader."""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from itertools import chain, count
from time import perf_counter
from types import FrameType
from typing import Any

from fmtbench.compat.script import ledger

# The attribute of an iterator that holds its `Watch`.
WATCH = "_fmtbench_watch"
_LIBRARIES = ("torch", "fmtbench")
# Seconds, after the first two. The wait for a process's `first` batch pays for imports and for
# compiling, and is no part of the others. `starting` is the wait for the first batch of a pass.
_SUMS = ("batches", "passes", "first", "waited", "starting", "looped")
_begun: set[str] = set()
_watches: dict[int, "Watch"] = {}


class Watch:
    name: str

    def __init__(self, loader: Any) -> None:
        name, taken = _name_of(loader), {watch.name for watch in [*_watches.values()]}
        names = chain([name], (f"{name} #{number}" for number in count(2)))
        self.name, self.passes = next(each for each in names if each not in taken), 0
        # Why it is wholly torch's, or else why it has torch's workers.
        self.unchanged: str | None = None
        self.delegated: str | None = None
        self._facts: dict[str, Any] = {}
        self._sums = dict.fromkeys(_SUMS, 0.0)
        self._began = self._last = self._due = perf_counter()
        self._starting = False

    def begin(self, loader: Any, began: float) -> None:
        """A pass, which was asked for at that time."""
        if not self._starting or began > self._last:
            self.passes += 1
            self._sums["passes"] += 1
        self._facts = {"workers": loader.num_workers, "kept": bool(loader.persistent_workers)}
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self._facts["size"] = size if type(size) is int else None
        self._began = self._last = began
        self._starting = True
        self._add(began, perf_counter())

    def waited(self, asked: float, delivered: bool) -> None:
        self._add(asked, now := perf_counter())
        self._sums["batches"] += delivered
        self._starting = False
        _begun.add(self.name)
        # A rank may be killed at any time. Ever more rarely, so that a long run's ledger is short.
        if not delivered or now > self._due:
            self._due = now + max(1.0, (now - self._began) / 10)
            flush_all()

    def _add(self, asked: float, now: float) -> None:
        if self.name not in _begun:
            self._sums["first"] += now - asked
        else:
            self._sums["waited"] += now - asked
            self._sums["starting"] += (now - asked) * self._starting
            self._sums["looped"] += now - self._last
        self._last = now

    def flush(self) -> None:
        if any(self._sums.values()):
            reasons = {"unchanged": self.unchanged, "delegated": self.delegated}
            ledger.add({"name": self.name, "pid": os.getpid()} | reasons | self._facts | self._sums)
            self.forget()

    def forget(self) -> None:
        self._sums = dict.fromkeys(self._sums, 0.0)


def watch_of(loader: Any) -> Watch:
    """It is kept apart from the loader, which a script may save or copy."""
    if (key := id(loader)) not in _watches:
        if not _watches:
            from multiprocessing.util import Finalize

            # Unlike `atexit`, this also runs in a rank that was forked.
            Finalize(None, flush_all, exitpriority=0)
        _watches[key] = Watch(loader)
        weakref.finalize(loader, lambda: _watches.pop(key).flush()).atexit = False
    return _watches[key]


def watched(advance: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An iterator's `__next__`, timed if the iterator has a watch."""

    @wraps(advance)
    def next_batch(iterator: Any) -> Any:
        watch: Watch | None = vars(iterator).get(WATCH)
        if watch is None:
            return advance(iterator)
        asked, delivered = perf_counter(), False
        try:
            batch, delivered = advance(iterator), True
            return batch
        finally:
            watch.waited(asked, delivered)

    return next_batch


def flush_all() -> None:
    for watch in [*_watches.values()]:
        watch.flush()


def _in_fork() -> None:
    for watch in _watches.values():
        watch.forget()


os.register_at_fork(after_in_child=_in_fork)


def _name_of(loader: Any) -> str:
    """The same on every rank, and for a loader that is built again for each epoch."""
    dataset, size = loader.dataset, ""
    # A stream may have to be read through to be counted.
    with suppress(Exception):
        size = "" if loader._dataset_kind else f" of {len(dataset):,}"
    sampler = loader.sampler if loader.batch_size or not loader._auto_collation else None
    order = type(loader.batch_sampler if sampler is None else sampler).__name__
    order = "" if loader._dataset_kind else f" by {order}"
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_back and _is_a_librarys(frame):
        frame = frame.f_back
    where = frame and f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return f"{type(dataset).__name__}{size}{order} at {where}"


def _is_a_librarys(frame: FrameType) -> bool:
    module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
    installed = "-packages" in file or file.startswith((os.path.dirname(os.__file__), "<frozen"))
    return module != "__main__" and (installed or module.partition(".")[0] in _LIBRARIES)
