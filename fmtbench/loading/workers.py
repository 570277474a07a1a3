"""A pool that calls the methods of one object, in threads or in processes.

Every worker is a thread with its own queue. A process worker is such a thread that passes each
call on to a child process and waits for the answer.
"""

import contextlib
import os
import pickle
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from queue import SimpleQueue
from typing import Any

from fmtbench.core import processes
from fmtbench.core.errors import UsageError, WorkerError
from fmtbench.loading.channel import Channel
from fmtbench.storage.handles import anonymous_file

# A thread cannot be killed. One that is stuck for longer than this is left to itself.
_PATIENCE_SECONDS = 5.0


class Workers:
    def __init__(self, job: Any, count: int, use_processes: bool, forkable: bool = True) -> None:
        self._threads: list[_Thread] = []
        self._children: list[_Child] = []
        self.close = weakref.finalize(self, _stop, self._threads, self._children, os.getpid())
        try:
            # All forks come before the first thread.
            self._children.extend(
                _Child(job, forkable) for _ in range(count if use_processes else 0)
            )
            for child in self._children:
                child.connect()
            targets = self._children if use_processes else [_Local(job)] * count
            self._threads.extend(_Thread(target) for target in targets)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._threads)

    def submit(self, method: str, *arguments: Any, lane: int | None = None) -> Future[Any]:
        """Calls in one lane go to one worker, in order. Others go to whichever has least to do."""
        if lane is None:
            thread = min(self._threads, key=lambda each: each.submitted - each.finished)
        else:
            thread = self._threads[lane % len(self._threads)]
        future: Future[Any] = Future()
        thread.submitted += 1
        thread.queue.put((future, method, arguments))
        return future


def in_worker_thread() -> bool:
    return isinstance(threading.current_thread(), _Thread)


def _stop(threads: "list[_Thread]", children: "list[_Child]", owner: int) -> None:
    if owner != os.getpid():  # A forked copy of another process's pool.
        return
    for thread in threads:
        thread.stopping = True
        thread.queue.put(None)
    for child in children:
        child.process.kill()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))
    for child in children:
        child.process.join(_PATIENCE_SECONDS)
        child.clear_up()
    threads.clear()
    children.clear()


class _Local:
    def __init__(self, job: Any) -> None:
        self._job = job

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self._job, method)(*arguments)


class _Thread(threading.Thread):
    def __init__(self, target: "_Local | _Child") -> None:
        super().__init__(name="fmtbench-worker", daemon=True)
        self.queue: SimpleQueue[tuple[Future[Any], str, tuple[Any, ...]] | None] = SimpleQueue()
        self.submitted = self.finished = 0
        self.stopping = False
        self._call = target.call
        self.start()

    def run(self) -> None:
        while (task := self.queue.get()) and not self.stopping:
            self._run(*task)
            del task

    def _run(self, future: Future[Any], method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = self._call(method, arguments)
        except BaseException as error:
            self.finished += 1
            future.set_exception(error)
        else:
            self.finished += 1
            future.set_result(result)


class _Child:
    def __init__(self, job: Any, forkable: bool) -> None:
        context = processes.context(forkable)
        ours, theirs = context.Pipe()
        self._started = time.time()
        self.process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        try:
            self.process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"Worker processes need a dataset and functions that can be pickled: {error}. "
                "Define them at the top level of a module, or pass executor='thread'."
            ) from error
        finally:
            theirs.close()
        self._descriptor = anonymous_file()
        self.channel = Channel(ours, self._descriptor)

    def connect(self) -> None:
        with self._alive():
            send_handle(self.channel.connection, self._descriptor, self.process.pid)
        self._answer()

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        with self._alive():
            self.channel.send((method, arguments))
        return self._answer()

    def clear_up(self) -> None:
        self.channel.close()
        # LLVM's OpenMP, as in conda's torch, leaves this behind for each process that is killed.
        # An older one is of another process that had the same number. File times lag the clock.
        mark = f"/dev/shm/__KMP_REGISTERED_LIB_{self.process.pid}_{os.getuid()}"
        with contextlib.suppress(OSError):
            if os.stat(mark).st_mtime > self._started - 0.1:
                os.unlink(mark)

    def _answer(self) -> Any:
        with self._alive():
            if self.channel.connection not in wait(
                [self.channel.connection, self.process.sentinel]
            ):
                raise EOFError
            result, trace = self.channel.receive()
        if trace:
            result.add_note(f"In worker process {self.process.pid}:\n{trace}")
            raise result
        return result

    @contextlib.contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self.process.join(1)
            code = self.process.exitcode or 0
            end = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise WorkerError(
                f"Worker process {self.process.pid} {end}. Usual causes are a lack of memory, "
                "storage that failed under a mapped file, and a script that lacks "
                "`if __name__ == '__main__':`. Try fewer workers."
            ) from None


def _serve(job: Any, connection: Connection) -> None:
    processes.become_worker()
    with contextlib.suppress(EOFError, ConnectionError):
        channel = Channel(connection, recv_handle(connection))
        channel.send((None, None))
        while True:
            method, arguments = channel.receive()
            try:
                channel.send((getattr(job, method)(*arguments), None))
            except Exception as error:
                channel.send((_portable(error), traceback.format_exc()))


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return WorkerError(f"{type(error).__name__}: {error}")
    return error
