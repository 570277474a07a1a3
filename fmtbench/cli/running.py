"""What `fmtbench run` does once its arguments are read."""

from dataclasses import replace
from itertools import count
from pathlib import Path

from typer import Exit

from fmtbench.bench.results.file import RESULTS, Results
from fmtbench.bench.results.machine import world_size
from fmtbench.bench.schedule.run import Run
from fmtbench.bench.schedule.torchrun import TorchrunGroup
from fmtbench.bench.settings import RunSettings
from fmtbench.cli.progress import Progress, console
from fmtbench.core.errors import Error, UsageError
from fmtbench.core.text import printable
from fmtbench.core.units import show_bytes, show_seconds
from fmtbench.report import files, terminal
from fmtbench.report.document import Table


def carry_out(
    settings: RunSettings, out: Path | None, *, overwrite: bool, resume: bool, dry_run: bool
) -> None:
    if world_size() == 1:
        _lead(settings, out, None, overwrite, resume, dry_run)
    elif settings.clients != (1,):
        raise UsageError("Under torchrun the ranks are the clients. Leave out --clients.")
    elif (group := TorchrunGroup()).rank:
        group.follow()
    else:
        _lead(replace(settings, clients=(world_size(),)), out, group, overwrite, resume, dry_run)
        group.finish()


def _lead(
    settings: RunSettings,
    out: Path | None,
    group: TorchrunGroup | None,
    overwrite: bool,
    resume: bool,
    dry_run: bool,
) -> None:
    if resume and out is None:
        raise UsageError("--resume needs the --out of the run to finish.")
    out = out or _new_folder()
    job = Run(settings, Results.read(out) if resume and (out / RESULTS).exists() else None)
    if dry_run:
        described = [case.describe() for case in job.forecast.cases]
        rows = [[str(value or "") for value in case.values()] for case in described]
        terminal.show_parts([Table([*described[0]], rows)], console())
        print(_estimate(job), *map(printable, job.reading), sep="\n")
        return
    made = not out.exists()
    files.claim(out, [RESULTS, files.ADVICE, *files.REPORTS])
    if (out / RESULTS).exists() and not (overwrite or resume):
        raise Error(
            f"{out / RESULTS} already exists. Pass --resume or --overwrite, or give another --out."
        )
    print(_estimate(job), *map(printable, job.reading), sep="\n", flush=True)
    stopped = False
    try:
        with Progress() as progress:
            job.measure(out, progress, group)
    except KeyboardInterrupt:
        stopped = True
    finally:
        if job.results is None and made and not any(out.iterdir()):
            out.rmdir()
    if job.results is not None:
        runs = {out.name: job.results}
        job.results.write(out / RESULTS)
        files.write_report(runs, out)
        terminal.show(files.document_of(runs), console())
        print(printable(f"\nThe full report is {out / 'report.html'}"))
        if failure := job.results.job.failure:
            raise Error(failure)
        if not stopped and not job.succeeded:
            raise Error("Some cases failed, or none could be measured. See 'Not measured' above.")
    if stopped:
        raise Exit(130)


def _new_folder() -> Path:
    names = (f"fmtbench-results{f'-{number}' if number > 1 else ''}" for number in count(1))
    return next(Path(name) for name in names if not Path(name).exists())


def _estimate(job: Run) -> str:
    forecast, budget = job.forecast, job.settings.budget
    own = sum(not (case.extra or case.copy.control) for case in forecast.cases)
    text = (
        f"Estimate: {own} cases and {len(forecast.cases) - own} for comparison, in about "
        f"{show_seconds(min(job.seconds, budget or job.seconds))}, "
        f"with {show_bytes(forecast.disk_bytes)} of data on each disk."
    )
    if budget and job.seconds > budget:
        text += (
            f" All would take {show_seconds(job.seconds)}, which is over the budget, so the run "
        )
        text += "will stop early. The cases that decide come first"
        too_few = forecast.deciding_seconds > budget
        text += f", and need {show_seconds(forecast.deciding_seconds)}." if too_few else "."
    return text
