"""`fmtbench run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fmtbench.cli import options
from fmtbench.cli.options import listed, whole_numbers
from fmtbench.core.text import names_in
from fmtbench.core.units import parse_seconds
from fmtbench.formats import EVERY_FORMAT

Listed = list[str] | None


def run(
    source: Annotated[
        str | None,
        Argument(help="A folder, a list file, or a dataset in any format. Default: a sample."),
    ] = None,
    storage: Annotated[
        list[str] | None,
        Option(
            metavar="SPEC",
            help="ssd, network, network:PROFILE, network:latency=2ms,bandwidth=125MB/s,iops=3000, "
            "[NAME=]PATH or [NAME=]s3://BUCKET. Repeat it for several. Default: ssd and network.",
        ),
    ] = None,
    format: Annotated[
        Listed, listed(f"Of folder, {', '.join(EVERY_FORMAT)}. Default: the first six.")
    ] = None,
    reader: Annotated[Listed, listed("Of direct, library. Default: both.")] = None,
    reuse: Annotated[Listed, listed("Deliveries for each read. Default: 1,4.")] = None,
    shuffle: Annotated[
        Listed, listed("Of global, block. Default: block, and global in one format.")
    ] = None,
    page_cache: Annotated[Listed, listed("Of cold, warm. Default: cold.")] = None,
    cache: Annotated[
        Listed,
        listed("Across epochs, of none, ram, disk, preload; ram:65% limits it. Default: none."),
    ] = None,
    size: options.Size = None,
    fit: options.Fit = "stretch",
    mode: options.Mode = None,
    classes: options.Classes = None,
    columns: options.Columns = None,
    masks: options.Masks = None,
    root: options.Root = None,
    charset: options.Charset = None,
    fields: options.Fields = None,
    pickle_protocol: options.PickleProtocol = None,
    encoding: Annotated[
        Listed, listed("Of raw, original, jpeg, png. Default: raw with --size, else original.")
    ] = None,
    clients: Annotated[
        Listed, listed("How many read at once, as in 1,2,4. Default: 1, or torchrun's ranks.")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Default: 128, or less for little data.")] = None,
    repeats: Annotated[int, Option(help="Trials of each case.")] = 3,
    seconds: Annotated[
        float | None,
        Option(help="The length that a trial aims for. Default: 1, or 0.5 with no SOURCE."),
    ] = None,
    limit: Annotated[
        int | None, Option(help="Measure this many samples. Default: up to 40,000 or 2 GB.")
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="Such as 10m. Samples and trials are cut to fit.")
    ] = None,
    step_time: Annotated[
        str | None, Option(metavar="TIME", help="Feed a simulated accelerator: 50ms a batch, say.")
    ] = None,
    device: Annotated[str, Option(metavar="NAME", help="Where batches go.")] = "auto",
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the report. Default: a new folder here.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results.")] = False,
    resume: Annotated[bool, Option("--resume", help="Finish the run in --out.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List cases, time and disk space.")] = False,
) -> None:
    """Measure each format on each storage, and report what to use.

    \b
    Example:
      fmtbench run photos --size 64 --storage ssd --storage nas=/mnt/nas
    """
    from fmtbench.bench.settings import SAMPLE_SECONDS, SECONDS, RunSettings

    default = RunSettings()
    given = {
        "classes": classes,
        "columns": columns,
        "masks": masks,
        "root": root,
        "charset": charset,
        "fields": fields,
    }
    settings = RunSettings(
        source=source,
        source_options={name: value for name, value in given.items() if value is not None},
        storages=tuple(storage or default.storages),
        formats=names_in(format or ()),
        readers=names_in(reader or default.readers),
        reuse=whole_numbers("--reuse", reuse) if reuse else default.reuse,
        shuffles=names_in(shuffle or ()),
        page_caches=names_in(page_cache or default.page_caches),
        caches=names_in(cache or default.caches),
        size=size,
        fit=fit,
        mode=mode or default.mode,
        encodings=names_in(encoding or ()),
        batch_size=batch_size,
        repeats=repeats,
        seconds=(SECONDS if source else SAMPLE_SECONDS) if seconds is None else seconds,
        limit=limit,
        device=device,
        step_time=None if step_time is None else parse_seconds(step_time),
        budget=None if budget is None else parse_seconds(budget),
        clients=whole_numbers("--clients", clients) if clients else default.clients,
        pickle_protocol=pickle_protocol,
    )
    from fmtbench.cli.running import carry_out

    carry_out(settings, out, overwrite=overwrite, resume=resume, dry_run=dry_run)
