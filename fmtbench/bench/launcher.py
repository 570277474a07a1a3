"""A fresh process for each trial, forked from a server that has the libraries loaded."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from fmtbench.bench.check import CheckError
from fmtbench.core import processes
from fmtbench.core.errors import Error, UnsupportedError, WorkerError
from fmtbench.formats import FORMATS

T = TypeVar("T")
A = TypeVar("A")


class TrialError(Error):
    """Its message is the status of the case."""


def in_fresh_process(action: Callable[[A], T], argument: A, timeout: float) -> T:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["fmtbench.bench.trial", *(f"fmtbench.formats.{name}" for name in FORMATS)]
    )
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(action, argument, theirs))
    with ours, theirs:
        process.start()
        try:
            if not wait([ours, process.sentinel], timeout):
                raise TrialError(f"hung: no result after {timeout:.0f} s")
            if not ours.poll():
                process.join()
                raise TrialError(f"crashed: its process ended with status {process.exitcode}")
            result, status = ours.recv()
        finally:
            process.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.join()
    if status:
        raise TrialError(status)
    return result  # type: ignore[no-any-return]


def _child(action: Callable[[Any], Any], argument: Any, results: Connection) -> None:
    # A group of its own, so that it can be ended together with its workers.
    os.setsid()
    processes.end_with_parent()
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    try:
        results.send((action(argument), None))
    except Exception as error:
        kinds: dict[type, str] = {
            UnsupportedError: "unsupported",
            CheckError: "failed check",
            WorkerError: "crashed",
        }
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        results.send((None, f"{kinds.get(type(error), 'failed')}: {reason}"))
