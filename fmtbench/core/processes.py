"""What every worker process needs, in conversion and in loading."""

import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import wait
from multiprocessing.context import DefaultContext
from typing import cast


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def start_method() -> str:
    """The program's start method, found without fixing it for the rest of the program."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def context(forkable: bool = True) -> DefaultContext:
    method = start_method() if forkable or start_method() != "fork" else "spawn"
    return cast(DefaultContext, multiprocessing.get_context(method))


def can_fork() -> bool:
    """Whether processes can start without asking for a main guard or for picklable arguments."""
    return start_method() == "fork" and not multiprocessing.current_process().daemon


def become_worker() -> None:
    """Leave Ctrl-C to the parent, end when the parent does, and keep torch to one thread."""
    import torch

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # OpenMP's threads do not survive a fork, and using them would hang.
    torch.set_num_threads(1)
    end_with_parent()


def end_with_parent() -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None:
            wait([parent.sentinel])
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
