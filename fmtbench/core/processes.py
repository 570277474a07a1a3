"""Starting worker processes, in conversion and in loading, and ending them with their parent."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import wait
from multiprocessing.context import DefaultContext
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any, cast

import psutil

from fmtbench.core import forks

_PARENT_CHECK_SECONDS = 1.0


def start_method(forkable: bool = True, chosen: str | None = None) -> str:
    """The program's start method, found without fixing it for the rest of the program."""
    chosen = chosen or multiprocessing.get_start_method(allow_none=True)
    method = chosen or multiprocessing.get_all_start_methods()[0]
    return "spawn" if method == "fork" and not forkable else method


def can_start() -> bool:
    """A daemon may have no children, and a frozen program would start itself again."""
    frozen = getattr(sys, "frozen", False) and start_method() != "fork"
    return not (multiprocessing.current_process().daemon or frozen)


def can_fork() -> bool:
    """Whether processes can start without asking for a main guard or for picklable arguments."""
    return start_method() == "fork" and can_start()


def start_worker(
    method: str, target: Callable[..., None], *arguments: Any, needs_main: bool = True
) -> BaseProcess:
    """Without `needs_main` it does not import the program's script, which needs no main guard."""
    context = cast(DefaultContext, multiprocessing.get_context(method))
    hiding = nullcontext() if needs_main or method == "fork" else _main_hidden()
    with forks.collector_paused() as collecting, hiding:
        call = _Call(target, arguments)
        process = context.Process(target=_work, args=(call, collecting), daemon=True)
        process.start()
    return process


def disown(process: BaseProcess) -> None:
    """In a fork, whose exit would otherwise end its parent's workers."""
    multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]


@contextmanager
def _main_hidden() -> Iterator[None]:
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class _Call:
    """Travels as bytes, so that starting a process does not wait for it to import torch."""

    def __init__(self, target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self.parts = (target, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(ForkingPickler.dumps(self.parts)),)


def _work(call: _Call | bytes, collecting: bool) -> None:
    forks.freeze_inherited(collecting)
    # Ctrl-C is left to the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent()
    import torch

    torch.set_num_threads(1)
    target, arguments = pickle.loads(call) if isinstance(call, bytes) else call.parts
    target(*arguments)


def end_with_parent() -> None:
    def watch(parent: BaseProcess) -> None:
        # The pipe tells at once, unless another fork of the parent holds it open.
        with suppress(psutil.NoSuchProcess):
            state = psutil.Process(parent.pid)
            while not wait([parent.sentinel], _PARENT_CHECK_SECONDS):
                if state.status() == psutil.STATUS_ZOMBIE:
                    break
        os._exit(1)

    if parent := multiprocessing.parent_process():
        threading.Thread(target=watch, args=(parent,), daemon=True).start()
