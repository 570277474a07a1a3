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
    transform: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="train[:224], eval[:224], or yours as FILE.py:NAME or MODULE:NAME, from "
            "torchvision or Albumentations, say. Default: train for images"
            " of several sizes with no --size, else none.",
        ),
    ] = None,
    dataset: Annotated[
        str | None,
        Option(
            metavar="FILE.py:NAME",
            help="A function from SOURCE, or a copy of it, to your own Dataset.",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="A function from a path to the loader you use now."),
    ] = None,
    step: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Your training step: a function of a batch."),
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
        Listed,
        listed(
            f"Of folder, {', '.join(EVERY_FORMAT)}. Default: the first six. Name folder to try "
            "a smaller copy of the files too."
        ),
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
    size: Annotated[
        Listed,
        listed(
            "Sizes to store, as in 160,256,original. Default under a transform: 8/7 of its crop, "
            "and original. With no transform, one size to resize to: 64 or HxW."
        ),
    ] = None,
    fit: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="stretch, crop, pad or shorter. Default: shorter under a transform, else stretch.",
        ),
    ] = None,
    quality: Annotated[Listed, listed("JPEG qualities, as in 75,90. Default: 90.")] = None,
    min_psnr: Annotated[
        float | None,
        Option(metavar="DB", help="Let the advice change pixels, down to this fidelity."),
    ] = None,
    mode: options.Mode = None,
    classes: options.Classes = None,
    columns: options.Columns = None,
    masks: options.Masks = None,
    root: options.Root = None,
    charset: options.Charset = None,
    fields: options.Fields = None,
    drawn_on: options.DrawnOn = None,
    pickle_protocol: options.PickleProtocol = None,
    encoding: Annotated[
        Listed, listed("Of raw, original, jpeg, png. Default: the usual two or three.")
    ] = None,
    clients: Annotated[
        Listed, listed("How many read at once, as in 1,2,4. Default: 1, or torchrun's ranks.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Default: 128, 32 under a transform, or that of --baseline.")
    ] = None,
    repeats: Annotated[
        int | None, Option(help="Trials of each case. Default: 1, and up to 10 of the leaders.")
    ] = None,
    seconds: Annotated[
        float | None,
        Option(help="The length that a trial aims for. Default: 1, or 0.5 for a bare run."),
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
    """Measure your job in each format on each storage, and report what to use.

    \b
    Example:
      fmtbench run photos --transform train --storage ssd --storage nas=/mnt/nas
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
        "drawn_on": drawn_on,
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
        size=",".join(size) if size else None,
        fit=fit,
        mode=mode,
        encodings=names_in(encoding or ()),
        batch_size=batch_size,
        repeats=default.repeats if repeats is None else repeats,
        adaptive=repeats is None,
        seconds=(SECONDS if source or transform else SAMPLE_SECONDS)
        if seconds is None
        else seconds,
        limit=limit,
        device=device,
        step_time=None if step_time is None else parse_seconds(step_time),
        budget=None if budget is None else parse_seconds(budget),
        clients=whole_numbers("--clients", clients) if clients else default.clients,
        pickle_protocol=pickle_protocol,
        transform=transform,
        dataset=dataset,
        baseline=baseline,
        step=step,
        qualities=whole_numbers("--quality", quality or []),
        min_psnr=min_psnr,
    )
    from fmtbench.cli.running import carry_out

    carry_out(settings, out, overwrite=overwrite, resume=resume, dry_run=dry_run)
