"""A fresh process for each client of a trial, forked from a server with the libraries loaded."""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fmtbench.bench.trial.checks import CheckError
from fmtbench.core import forks, processes
from fmtbench.core.errors import Error, UnsupportedError, WorkerError
from fmtbench.formats import EVERY_FORMAT

T = TypeVar("T")
A = TypeVar("A")

_OUTCOMES: dict[type[Exception], str] = {
    UnsupportedError: "unsupported",
    CheckError: "failed check",
    WorkerError: "crashed",
}
# Their code may load a model, or list a million files.
_USERS_TIMEOUT_SECONDS = 600
_SLOW_TO_IMPORT = ("albumentations", "cv2", "pandas", "timm")
# In a client's process, its connection to the launcher.
_launcher: list[Connection] = []
_preloaded = [f"fmtbench.bench.trial.{name}" for name in ("client", "compiler")]
_preloaded += [f"fmtbench.formats.{name}.read" for name in EVERY_FORMAT]


class TrialError(Error):
    """Its message is the status of the case."""


class Message(NamedTuple):
    """What a client sends. With neither a result nor a failure, it is waiting for the others."""

    result: Any = None
    failure: str | None = None
    done: bool = False


def preload_frameworks(files: Iterable[str]) -> None:
    """torchvision, and those that these files import. It takes effect if no trial has run yet."""
    _preloaded.append("fmtbench.bench.trial.frameworks")
    for file in filter(os.path.isfile, files):
        text = Path(file).read_text(errors="replace")
        _preloaded.extend(
            re.findall(rf"(?m)^(?:import|from) ({'|'.join(_SLOW_TO_IMPORT)})\b", text)
        )


def tried(action: Callable[[A], T], argument: A) -> T:
    """The user's code runs in other processes alone, where it may crash, hang or start CUDA."""
    try:
        return in_fresh_process(action, argument, _USERS_TIMEOUT_SECONDS)
    except TrialError as error:
        outcome, _, reason = str(error).partition(": ")
        ours = outcome in ("failed", "unsupported")
        raise Error(reason if ours else f"A first try of the job {outcome}: {reason}.") from error


def in_fresh_process(action: Callable[[A], T], argument: A, timeout: float) -> T:
    return run_together(action, [argument], timeout)[0]


def run_together(
    action: Callable[[A], T],
    arguments: Sequence[A],
    timeout: float,
    exchange: Callable[[list[Message]], list[Message]] = list,
) -> list[T]:
    """`exchange` gets a message from each client at a time, and adds those of other machines."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(_client(action, argument)) for argument in arguments]
        while True:
            messages = exchange([_receive(*client, deadline, timeout) for client in clients])
            for message in (message for message in messages if message.failure):
                raise TrialError(message.failure)
            if all(message.done for message in messages):
                return [message.result for message in messages]
            for _, pipe in clients:
                with contextlib.suppress(ConnectionError):  # `_receive` will find that it crashed.
                    pipe.send(None)


def barrier() -> None:
    """In a client: wait until every client has come this far."""
    for pipe in _launcher:
        pipe.send(Message())
        pipe.recv()


@contextlib.contextmanager
def _client(action: Callable[[A], T], argument: A) -> Iterator[tuple[BaseProcess, Connection]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_preloaded)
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


def _receive(process: BaseProcess, pipe: Connection, deadline: float, timeout: float) -> Message:
    if not wait([pipe, process.sentinel], max(0.0, deadline - time.monotonic())):
        return Message(failure=f"hung: no result after {timeout:.0f} s")
    if not pipe.poll():
        process.join()
        return Message(failure=f"crashed: its process ended with status {process.exitcode}")
    message: Message = pipe.recv()
    return message


def _child(action: Callable[[Any], Any], argument: Any, pipe: Connection) -> None:
    # A group of its own, so that it can be ended together with its workers.
    os.setsid()
    processes.end_with_parent()
    # The fork server has computed nothing, so a trial may use threads as any program does.
    forks.trust_openmp()
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    # The report says it once, where each trial would.
    warnings.filterwarnings("ignore", ".* goes into steps that are not fused")
    _launcher.append(pipe)
    # Ctrl-C may have ended the launcher while this process was starting.
    with contextlib.suppress(ConnectionError):
        pipe.send(_outcome(action, argument))


def _outcome(action: Callable[[Any], Any], argument: Any) -> Message:
    try:
        return Message(action(argument), done=True)
    except Exception as error:
        return Message(failure=status_of(error))


def status_of(error: Exception) -> str:
    reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    # DataLoader puts a worker's whole traceback into the message.
    reason = reason.strip().splitlines()[-1] if "Traceback" in reason else reason
    return f"{_OUTCOMES.get(type(error), 'failed')}: {reason}"
