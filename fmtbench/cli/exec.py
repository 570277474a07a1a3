"""`fmtbench exec`."""

import os
import re
import shutil
import signal
import sys
from typing import Annotated

from typer import Argument, Option

from fmtbench.core.errors import SourceError, UsageError

# All that follows the script is the script's.
CONTEXT = {"allow_interspersed_args": False}


def exec(
    script: Annotated[
        str, Argument(help="A Python file, or a command that starts some, such as torchrun.")
    ],
    arguments: Annotated[list[str] | None, Argument(help="The script's own.")] = None,
    observe: Annotated[bool, Option("--observe", help="Change nothing, and only measure.")] = False,
    device: Annotated[
        str,
        Option(metavar="cuda", help="Deliver batches on this device: cuda, cuda:N, mps or auto."),
    ] = "cpu",
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as for python -m.")] = False,
) -> None:
    """Run a training script as it is, with fmtbench's loader in place of torch's.

    As it ends, it says of each loader how long the loop waited, and what would help most.

    \b
    Example:
      fmtbench exec train.py --epochs 90
    """
    from fmtbench.compat.script.settings import environment

    if not re.fullmatch(r"cpu|auto|mps|meta|cuda(:\d+)?", device):
        raise UsageError(f"Unknown device {device!r}. Use auto, cpu, cuda, cuda:N or mps.")
    if observe and device != "cpu":
        raise UsageError("--observe changes nothing, so it takes no --device.")
    command = [*_command(script, module), *(arguments or ())]
    # Python has set these aside for itself, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # This process becomes the script, whose signals and exit status are then simply its own.
    os.execve(command[0], command, environment(observe, device))


def _command(script: str, module: bool) -> list[str]:
    python = [sys.executable, *_interpreter_options()]
    if module:
        return [*python, "-m", script]
    program = None if script.endswith(".py") else shutil.which(script)
    if program is not None and not (os.path.isfile(script) and _is_for_python(script)):
        return [program]
    if not os.path.exists(script):
        raise SourceError(f"{script} does not exist. Give a Python file, or -m and a module.")
    return [*python, *["--"] * script.startswith("-"), script]


def _is_for_python(path: str) -> bool:
    with open(path, "rb") as file:
        first = file.readline(256)
    return b"python" in first or not first.startswith((b"#!", b"\x7fELF", b"\xcf\xfa"))


def _interpreter_options() -> list[str]:
    """Those of `python -u -m fmtbench`, which is how torchrun starts it."""
    given = sys.orig_argv[1 : -len(sys.argv)]
    # These would keep Python from reading PYTHONPATH.
    return given[:-1] if given[-1:] == ["-m"] and not sys.flags.ignore_environment else []
