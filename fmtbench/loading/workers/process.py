"""A worker that is a process: the parent's end, and the loop that the child runs."""

import contextlib
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from fmtbench.core import buffers, forks, processes
from fmtbench.core.columns import Array
from fmtbench.core.errors import UsageError, WorkerError, cause
from fmtbench.loading.workers.channel import Channel
from fmtbench.loading.workers.thread import Runner, Task


class ProcessWorker:
    """Tasks wait in its socket, so that it never waits for a parent that is busy training."""

    def __init__(self, runner: Runner, memory: buffers.Pool, method: str, needs_main: bool) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours, memory, in_worker=False)
        self._started, self._ending = time.time(), False
        self._failure: WorkerError | None = None
        # A future for each task under way, and the shared arrays that the task may still read.
        self._pending: deque[tuple[Future[Any], list[Array]]] = deque()
        self._listener = threading.Thread(target=self._listen, name="fmtbench-worker", daemon=True)
        try:
            self.process = processes.start_worker(
                method, _serve, runner, theirs, needs_main=needs_main
            )
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            ours.close()
            raise UsageError(
                f"Worker processes need a dataset and functions that can be pickled: {error}. "
                "Define them at the top level of a module, or use no worker processes."
            ) from error
        finally:
            theirs.close()
        forks.reset_in_forks(self)

    def start(self) -> None:
        self._listener.start()

    def reset_after_fork(self) -> None:
        processes.disown(self.process)

    @property
    def backlog(self) -> int:
        return len(self._pending)

    def submit(self, task: Task) -> Future[Any]:
        future: Future[Any] = Future()
        lent: list[Array] = []
        self._pending.append((future, lent))
        try:
            lent += self._channel.send(task)
        except ConnectionError:  # The listener finds out why.
            pass
        except Exception:
            self._pending.pop()
            raise
        if self._failure is not None:
            self._fail_pending(self._failure)
        return future

    def _listen(self) -> None:
        poller, ours = select.poll(), self._channel.connection.fileno()
        for descriptor in (ours, self.process.sentinel):
            poller.register(descriptor, select.POLLIN)
        try:
            while any(descriptor == ours for descriptor, _ in poller.poll()):
                self._answer(*self._channel.receive())
            raise EOFError
        except (EOFError, ConnectionError):
            self._failure = self._death()
        except Exception as error:
            self._failure = WorkerError(
                f"Cannot take a batch from a worker: {cause(error)}. Try fewer workers."
            )
        # This also ends a send that waits for room.
        with contextlib.suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        self._fail_pending(self._failure)

    def _answer(self, data: Any, arrays: list[Array]) -> None:
        # The task's arrays get no name here, since an unpickled traceback can keep this frame.
        future = self._pending.popleft()[0]
        try:
            result, trace = pickle.loads(data, buffers=arrays)
        except Exception as error:
            result, trace = error, "Its answer could not be unpickled."
        if trace:
            result.add_note(f"In worker process {self.process.pid}:\n{trace}")
            future.set_exception(result)
        else:
            future.set_result(result)

    def _fail_pending(self, failure: WorkerError) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._pending.popleft()[0].set_exception(failure)

    def _death(self) -> WorkerError:
        if self._ending:
            return WorkerError("The workers have been closed.")
        self.process.join(1)
        code = self.process.exitcode or 0
        # In torch's words, which programs and people search for.
        end = f"exited unexpectedly with exit code {code}"
        end = (
            f"is killed by signal: {signal.strsignal(-code)} (signal {-code})" if code < 0 else end
        )
        return WorkerError(
            f"DataLoader worker (pid {self.process.pid}) {end}. Usual causes are a lack of memory, "
            "storage that failed under a mapped file, and a script that lacks "
            "`if __name__ == '__main__':`. Try fewer workers."
        )

    def stop(self) -> None:
        self._ending = True
        self.process.kill()

    def join(self, seconds: float) -> None:
        with contextlib.suppress(OSError):
            self._channel.connection.shutdown(socket.SHUT_RDWR)
        if self._listener.is_alive() and self._listener is not threading.current_thread():
            self._listener.join(seconds)
        self.process.join(seconds)
        self._channel.close()
        # LLVM's OpenMP, as in conda's torch, leaves this behind for each process that is killed.
        # An older one is of another process that had the same number. File times lag the clock.
        mark = f"/dev/shm/__KMP_REGISTERED_LIB_{self.process.pid}_{os.getuid()}"
        with contextlib.suppress(OSError):
            if os.stat(mark).st_mtime > self._started - 0.1:
                os.unlink(mark)


def _serve(runner: Runner, connection: socket.socket) -> None:
    memory = buffers.Pool(shared=True)
    channel = Channel(connection, memory, in_worker=True)
    with contextlib.suppress(EOFError, ConnectionError), buffers.lent_by(memory):
        while True:
            _perform(runner.run, *channel.receive(), channel)


def _perform(run: Callable[[Task], Any], data: Any, arrays: list[Array], channel: Channel) -> None:
    try:
        result = run(pickle.loads(data, buffers=arrays))
        # A worker is killed when it is done with, and what it has printed must not be lost.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        channel.send((result, None))
    except CancelledError as error:
        channel.send((error, "It was cancelled."))
    except Exception as error:
        channel.send((_portable(error), traceback.format_exc()))


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return WorkerError(f"{type(error).__name__}: {error}")
    return error
