"""`fmtbench report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fmtbench.core.errors import Error, UsageError
from fmtbench.core.text import counted, printable


def report(
    results: Annotated[
        list[Path], Argument(help="A results.json or its folder. Several are compared.")
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also write CSV, Markdown and HTML here.")
    ] = None,
    fail_on_regression: Annotated[
        bool, Option("--fail-on-regression", help="Exit with 1 if a later run is slower.")
    ] = False,
) -> None:
    """Show the report of a run again, or compare runs.

    \b
    Example:
      fmtbench report fmtbench-results --out report
    """
    from fmtbench.bench.results.file import Results
    from fmtbench.cli.progress import console
    from fmtbench.report import files, terminal
    from fmtbench.report.compare import regressions

    if fail_on_regression and len(results) < 2:
        raise UsageError("--fail-on-regression compares runs. Give the earlier, then the later.")
    repeated = len(set(results)) < len(results)
    runs = {
        f"{path} ({number})" if repeated else str(path): Results.read(path)
        for number, path in enumerate(results, 1)
    }
    terminal.show(files.document_of(runs), console())
    if out is not None:
        files.write_report(runs, out)
        print(printable(f"\nThe full report is {out / 'report.html'}"))
    if fail_on_regression and (worse := regressions(runs)):
        raise Error(f"{counted(len(worse), 'case')} regressed.")
