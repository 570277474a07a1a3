"""Getting into torch's DataLoader as it is imported.

Nothing here imports torch or numpy, since a script may first set variables that they read.
"""

import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import wraps
from importlib.machinery import ModuleSpec
from time import perf_counter
from types import ModuleType
from typing import Any

from fmtbench.compat.script import ledger
from fmtbench.compat.script.watch import WATCH, flush_all, watch_of, watched

_LOADER = "torch.utils.data.dataloader"


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    if ledger.join():
        atexit.register(_report, os.getpid())


def _report(owner: int) -> None:
    if os.getpid() != owner:
        return
    flush_all()
    entries = ledger.close()
    # The last thing on the screen should be the script's error.
    if not entries and hasattr(sys, "last_value"):
        return
    from fmtbench.compat.script.report import report

    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        print(report(entries), end="", file=sys.__stderr__, flush=True)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _LOADER:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        run = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            if module.__name__ == _LOADER:
                _hook(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


def _hook(module: Any) -> None:
    kind, iterator_kind = module.DataLoader, module._BaseDataLoaderIter
    begin, make = kind.__iter__, kind._get_iterator
    start = iterator_kind.__init__

    @wraps(make)
    def get_iterator(loader: Any) -> Any:
        watch = watch_of(loader)
        try:
            from fmtbench.compat.script.takeover import iterator_for
        except Exception as error:  # One of the script's files may hide a library.
            watch.unchanged = f"fmtbench could not be imported ({error})"
            return make(loader)
        iterator = iterator_for(loader, watch)
        return make(loader) if iterator is None else iterator

    @wraps(begin)
    def iterate(loader: Any) -> Any:
        watch, began = watch_of(loader), perf_counter()
        iterator = begin(loader)
        with suppress(AttributeError):
            setattr(iterator, WATCH, watch)
        watch.begin(loader, began)
        return iterator

    @wraps(start)
    def initialise(iterator: Any, loader: Any) -> None:
        start(iterator, loader)
        # Ours are given a loader's settings, and not the loader.
        if isinstance(loader, kind):
            setattr(iterator, WATCH, watch := watch_of(loader))
            watch.unchanged = watch.unchanged or "it makes its own iterator"
            watch.begin(loader, perf_counter())

    kind.__iter__, kind._get_iterator = iterate, get_iterator
    iterator_kind.__init__, iterator_kind.__next__ = initialise, watched(iterator_kind.__next__)
