"""Thin commands over the rest. Each imports what it needs only when it runs."""

import io
import multiprocessing
import signal
import sys
from typing import Annotated

import typer

from fmtbench.cli import convert, exec, inspect, probe, report, run, verify
from fmtbench.core.errors import Error, UsageError, require_posix
from fmtbench.core.text import printable

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings=exec.CONTEXT)(exec.exec)
for command in (
    convert.convert,
    run.run,
    report.report,
    inspect.inspect,
    verify.verify,
    probe.probe,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fmtbench {version('fmtbench')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Find the fastest format and loader settings for your images and your storage.

    \b
    Example:
      fmtbench exec train.py
      fmtbench run photos --transform train
    """


def _answer_help() -> None:
    """Parsing the root's options first would load typer's validators, which doubles the wait."""
    for each in app.registered_commands:
        if each.callback and sys.argv[1:] == [each.callback.__name__, "--help"]:
            alone = typer.Typer(add_completion=False, rich_markup_mode=None)
            alone.command()(each.callback)
            alone(["--help"], prog_name=f"fmtbench {sys.argv[1]}")


def main() -> None:
    # So that a scheduler's SIGTERM cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
    try:
        require_posix()
        _answer_help()
        app(prog_name="fmtbench")
    except (Error, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
