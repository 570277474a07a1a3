"""Mounting an emulated network disk."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Self

from fmtbench.core.errors import StorageError
from fmtbench.emulator.profiles import Profile
from fmtbench.emulator.shaper import Counters

_REMEDY = (
    "On Linux, install fuse3 (apt-get install fuse3) and make /dev/fuse accessible; in Docker, "
    "add --device /dev/fuse --cap-add SYS_ADMIN. Or measure a real mount with --storage NAME=PATH."
)


class EmulatedDisk:
    """Shows `root` at `self.path` with the delays of `profile`. A new mount has nothing cached."""

    def __init__(self, root: Path, profile: Profile) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="fmtbench-disk-"))
        arguments = [str(root), str(self.path), json.dumps(asdict(profile))]
        # A process, since a thread would deadlock with a reader that faults in a mapped page.
        # Its own session keeps Ctrl-C from ending it before it has unmounted.
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", "fmtbench.emulator.server", *arguments],
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        if not self._read_line():
            lines = self._server.communicate()[1].strip().splitlines() or ["its server failed"]
            with contextlib.suppress(OSError):
                self.path.rmdir()
            raise StorageError(f"Cannot mount the emulated disk: {lines[-1]}. {_REMEDY}")

    def _read_line(self) -> str:
        assert self._server.stdout is not None
        return str(self._server.stdout.readline())

    def counters(self) -> Counters:
        assert self._server.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(self._server.stdin.fileno(), b"\n")
        line = self._read_line()
        if not line:
            raise StorageError("The emulated disk's server died. Run again.")
        return Counters(**json.loads(line))

    def close(self) -> None:
        # Forked workers may hold the pipe open, so the end of input cannot be the only signal.
        if self._server.returncode is None:
            self._server.communicate("q")
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
