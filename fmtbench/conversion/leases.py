"""One writer at a time for a folder of datasets, with no help from file locks or clocks.

A writer enters its name in the folder, and holds the lease if it then finds no other name there.
It keeps rewriting a second entry, its pulse. The next writer removes the name of one that has
ended or whose pulse has stopped. That one may only have stalled, so a lease alone is not enough:
see `DiskLease.gate`, and `uploading.py` for buckets.
"""

import hashlib
import os
import random
import re
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from fmtbench.core import processes
from fmtbench.core.errors import DatasetError, StorageError
from fmtbench.core.urls import Place, Url
from fmtbench.storage import engine
from fmtbench.storage.bucket import Bucket

STAGING = ".fmtbench-partial"
PULSE_SECONDS = 2.0
SILENCE_SECONDS = 30.0
_NAME = r"writer-([0-9a-f]{12})-(\d+)-[0-9a-f]{12}"
_PULSE = ".pulse"
# The names of this process's writers.
_at_work: set[str] = set()


def is_lease(name: str) -> bool:
    return re.match(_NAME, name) is not None


def past_gate(path: Path) -> Path:
    """The same place, by a path that does not depend on a lease."""
    return Path(re.sub(rf"/{_NAME}/\.\.", "", str(path)))


class Lease(ABC):
    def __init__(self, place: Place) -> None:
        self.place, self._pid = place, os.getpid()
        self.name = f"writer-{_machine()}-{self._pid}-{secrets.token_hex(6)}"
        # Whether it was taken from a writer that may yet wake.
        self.ousted = False

    @abstractmethod
    def _entries(self) -> dict[str, object]:
        """By name, a value that changes when the entry is rewritten."""

    @abstractmethod
    def _enter(self) -> None: ...

    @abstractmethod
    def _remove(self, name: str) -> None:
        """A writer's name, and then its pulse."""

    @abstractmethod
    def _beat(self) -> None: ...

    @abstractmethod
    def _holding(self) -> AbstractContextManager[None]: ...

    @contextmanager
    def holding(self) -> Iterator[Self]:
        _at_work.add(self.name)
        try:
            with self._holding():
                yield self
        finally:
            _at_work.remove(self.name)

    def is_held(self) -> bool:
        return self.name in self._entries()

    def _take(self) -> bool:
        """Returns `ousted`."""
        watched, ousted = dict[str, tuple[object, float]](), False
        while True:
            entries, now = self._entries(), time.monotonic()
            others = {name.removesuffix(_PULSE) for name in entries if is_lease(name)}
            for name in others:
                pulse, since = watched.setdefault(name, (entries.get(name + _PULSE), now))
                if name not in entries or self._has_ended(name):
                    self._remove(name)
                elif entries.get(name + _PULSE) not in (pulse, None):
                    raise DatasetError(
                        f"Another conversion is writing to {self.place}. "
                        "Wait for it to end, and run this one again."
                    )
                elif now - since > SILENCE_SECONDS:
                    self._remove(name)
                    ousted = True
            if not others:
                self._enter()
                if [name for name in self._entries() if re.fullmatch(_NAME, name)] == [self.name]:
                    return ousted
                self._remove(self.name)
            # At random, so that two writers who both gave way do not meet again.
            time.sleep(random.SystemRandom().uniform(0.01, 0.1) * PULSE_SECONDS)

    def _has_ended(self, name: str) -> bool:
        """Whether that is certain, which it can be only on the writer's own machine."""
        found = re.match(_NAME, name)
        if not found or found[1] != _machine():
            return False
        if int(found[2]) == self._pid:
            return name not in _at_work
        try:
            return psutil.Process(int(found[2])).status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)

    def _beat_until(self, stop: threading.Event) -> None:
        while not stop.wait(PULSE_SECONDS):
            with suppress(OSError, StorageError):  # The conversion reports trouble itself.
                self._beat()

    @contextmanager
    def _beating(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._beat_until, args=(stop,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(PULSE_SECONDS)


class DiskLease(Lease):
    def __init__(self, place: Path) -> None:
        super().__init__(place)
        self._folder = place / STAGING

    @property
    def gate(self) -> Path:
        """The staging folder, by a path that stops working the moment that the lease is lost."""
        return self._folder / self.name / ".."

    def _entries(self) -> dict[str, object]:
        entries: dict[str, object] = {}
        with suppress(FileNotFoundError):
            entries = dict.fromkeys(filter(is_lease, os.listdir(self._folder)))
        # By its name, since a file server's listing may be a minute old.
        for name in {name.removesuffix(_PULSE) + _PULSE for name in entries}:
            with suppress(FileNotFoundError):
                entries[name] = (self._folder / name).read_bytes()
        return entries

    def _enter(self) -> None:
        # A writer that is leaving may remove the folders just as they are made.
        for _ in range(3):
            with suppress(FileNotFoundError, FileExistsError):
                return (self._folder / self.name).mkdir(parents=True)
        return (self._folder / self.name).mkdir(parents=True)

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self._folder / name).rmdir()
        (self._folder / (name + _PULSE)).unlink(missing_ok=True)

    def _beat(self) -> None:
        (self.gate / (self.name + _PULSE)).write_text(secrets.token_hex(8))

    @contextmanager
    def _holding(self) -> Iterator[None]:
        made = [folder for folder in self._folder.parents if not folder.exists()]
        try:
            self.ousted = self._take()
            with self._beating():
                yield
        finally:
            with suppress(OSError):
                self._remove(self.name)
                for folder in (self._folder, *made):
                    folder.rmdir()


class BucketLease(Lease):
    def __init__(self, place: Url) -> None:
        super().__init__(place)
        self._bucket = Bucket(place / STAGING)

    def _entries(self) -> dict[str, object]:
        return {**self._bucket.listing()}

    def _enter(self) -> None:
        self._bucket.put(self.name, b"")

    def _remove(self, name: str) -> None:
        for entry in (name, name + _PULSE):
            self._bucket.delete([entry])

    def _beat(self) -> None:
        self._bucket.put(self.name + _PULSE, secrets.token_bytes(8))

    def is_held(self) -> bool:
        return self.name in engine.in_subprocess(self._entries)

    @contextmanager
    def _beating(self) -> Iterator[None]:
        if not (engine.is_unused() and processes.can_fork()):
            with super()._beating():
                yield
            return
        # A thread that used obstore would keep this process from forking its workers.
        process = processes.start_worker("fork", self._beat_until, threading.Event())
        try:
            yield
        finally:
            process.kill()
            process.join()

    @contextmanager
    def _holding(self) -> Iterator[None]:
        self.ousted = engine.in_subprocess(self._take)
        try:
            with self._beating():
                yield
        finally:
            with suppress(StorageError):  # Its pulse has stopped, which serves as well.
                engine.in_subprocess(self._remove, self.name)


def _machine() -> str:
    """The same for processes that can see each other, and so not across containers."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(os.fsencode(os.uname().nodename + namespace)).hexdigest()[:12]
