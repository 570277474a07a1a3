"""A fresh process for each client of a trial, forked from a server with the libraries loaded."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

from fmtbench.bench.trial.checks import CheckError
from fmtbench.core import forks, processes
from fmtbench.core.errors import Error, UnsupportedError, WorkerError
from fmtbench.formats import EVERY_FORMAT

T = TypeVar("T")
A = TypeVar("A")

# In a client's process, its line to the launcher.
_launcher: list[Connection] = []


class TrialError(Error):
    """Its message is the status of the case."""


class Word(NamedTuple):
    """What a client says. With neither a result nor a failure, it is waiting for the others."""

    result: Any = None
    failure: str | None = None
    done: bool = False


def in_fresh_process(action: Callable[[A], T], argument: A, timeout: float) -> T:
    return together(action, [argument], timeout)[0]


def together(
    action: Callable[[A], T],
    arguments: Sequence[A],
    timeout: float,
    exchange: Callable[[list[Word]], list[Word]] = list,
) -> list[T]:
    """`exchange` is called whenever all have spoken, and adds the words of clients elsewhere."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(_client(action, argument)) for argument in arguments]
        while True:
            words = exchange([_listen(*client, deadline, timeout) for client in clients])
            for word in (word for word in words if word.failure):
                raise TrialError(word.failure)
            if all(word.done for word in words):
                return [word.result for word in words]
            for _, line in clients:
                with contextlib.suppress(ConnectionError):  # Listening will find that it crashed.
                    line.send(None)


def meet() -> None:
    """In a client: wait until every client has come this far."""
    for line in _launcher:
        line.send(Word())
        line.recv()


@contextlib.contextmanager
def _client(action: Callable[[A], T], argument: A) -> Iterator[tuple[BaseProcess, Connection]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["fmtbench.bench.trial.client", *(f"fmtbench.formats.{name}" for name in EVERY_FORMAT)]
    )
    ours, theirs = context.Pipe()
    process = context.Process(target=_child, args=(action, argument, theirs))
    with ours, theirs:
        process.start()
        try:
            yield process, ours
        finally:
            process.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.join()


def _listen(process: BaseProcess, line: Connection, deadline: float, timeout: float) -> Word:
    if not wait([line, process.sentinel], max(0.0, deadline - time.monotonic())):
        return Word(failure=f"hung: no result after {timeout:.0f} s")
    if not line.poll():
        process.join()
        return Word(failure=f"crashed: its process ended with status {process.exitcode}")
    word: Word = line.recv()
    return word


def _child(action: Callable[[Any], Any], argument: Any, line: Connection) -> None:
    # A group of its own, so that it can be ended together with its workers.
    os.setsid()
    processes.end_with_parent()
    # The fork server has computed nothing, so a trial may use threads as any program does.
    forks.trust_openmp()
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    _launcher.append(line)
    # Ctrl-C may have ended the launcher while this process was starting.
    with contextlib.suppress(ConnectionError):
        line.send(_outcome(action, argument))


def _outcome(action: Callable[[Any], Any], argument: Any) -> Word:
    try:
        return Word(action(argument), done=True)
    except Exception as error:
        kinds: dict[type, str] = {
            UnsupportedError: "unsupported",
            CheckError: "failed check",
            WorkerError: "crashed",
        }
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        # DataLoader puts a worker's whole traceback into the message.
        reason = reason.strip().splitlines()[-1] if "Traceback" in reason else reason
        return Word(failure=f"{kinds.get(type(error), 'failed')}: {reason}")
