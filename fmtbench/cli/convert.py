"""`fmtbench convert`."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from fmtbench.cli import options
from fmtbench.cli.options import listed
from fmtbench.core.text import counted, printable
from fmtbench.core.units import show_bytes, show_seconds
from fmtbench.formats import EVERY_FORMAT, FOLDER

if TYPE_CHECKING:
    from fmtbench.conversion.transaction import Conversion


def convert(
    source: Annotated[
        list[str],
        Argument(help="Image folders, lists, COCO, VOC or YOLO, or a dataset in any format."),
    ],
    out: Annotated[str, Argument(help="A folder or s3:// URL. It gets a folder for each format.")],
    format: Annotated[
        list[str] | None,
        listed(
            f"Of {', '.join(EVERY_FORMAT)}, or folder for a copy that your own Dataset reads. "
            "Default: the first five."
        ),
    ] = None,
    size: options.Size = None,
    fit: options.Fit = "stretch",
    encoding: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="raw, original, jpeg or png. Default: raw with --size, else original.",
        ),
    ] = None,
    quality: Annotated[
        int | None, Option(metavar="1-100", help="Of JPEG, which it implies. Default: 90.")
    ] = None,
    mode: options.Mode = None,
    classes: options.Classes = None,
    columns: options.Columns = None,
    masks: options.Masks = None,
    root: options.Root = None,
    charset: options.Charset = None,
    fields: options.Fields = None,
    drawn_on: options.DrawnOn = None,
    captions: Annotated[
        str,
        Option(metavar="each|all", help="A sample for each caption, or one with a list of all."),
    ] = "each",
    pickle_protocol: options.PickleProtocol = None,
    as_is: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN", help="Files that the format folder copies unchanged. Repeatable."
        ),
    ] = None,
    keep_order: Annotated[
        bool,
        Option(
            "--keep-order", help="Lay the files out in the source's order. Numbering is the same."
        ),
    ] = False,
    seed: Annotated[int, Option(help="Of the order in the files.")] = 0,
    shards: Annotated[int | None, Option(help="How many. Default: by size.")] = None,
    on_error: Annotated[str, Option(metavar="fail|skip", help="For an unreadable image.")] = "fail",
    resume: Annotated[bool, Option("--resume", help="Finish an interrupted conversion.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier datasets.")] = False,
    append: Annotated[bool, Option("--append", help="Add the samples that OUT lacks.")] = False,
    workers: Annotated[int | None, Option(help="Default: one for each core.")] = None,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Convert on the Dask cluster at tcp://HOST:PORT."),
    ] = None,
) -> None:
    """Convert images to standard formats.

    \b
    Example:
      fmtbench convert photos data --format hdf5,lmdb --size 64
    """
    # Each flag is the function's argument of the same name.
    arguments: dict[str, Any] = locals() | {"formats": format or None, "as_is": as_is or ()}
    del arguments["format"]
    from fmtbench.cli.progress import Progress
    from fmtbench.conversion.convert import convert

    try:
        with Progress() as progress:
            converting = partial(progress, "Converting")
            result = convert(**arguments, progress=converting, say=progress.say)
    except KeyboardInterrupt:
        print("Stopped. Run the same command with --resume to finish.", file=sys.stderr)
        raise Exit(130) from None
    print(printable("\n".join(_summary(result, append))))


def _summary(result: "Conversion", appended: bool) -> list[str]:
    from fmtbench.sources.summary import classes_line, left_out_line, tally

    classes = counted(len(result.classes), "class", "classes") if result.classes else "no classes"
    samples = counted(result.count, "sample")
    lines = [f"Converted {samples} ({classes}) in {show_seconds(result.seconds)}."]
    if [*result.datasets] == [FOLDER]:
        lines = [f"Copied {counted(result.count, 'image')} in {show_seconds(result.seconds)}."]
    width = max(len(str(path)) for path in result.datasets.values())
    for name, path in result.datasets.items():
        lines.append(f"  {path!s:{width}}  {show_bytes(result.sizes[name]):>9}")
    moved = {old: new for old, new in result.copied.items() if new != result.datasets[FOLDER]}
    lines += [f"In place of {old}, use {new}." for old, new in moved.items()]
    lines += classes_line(result.classes) if appended else []
    if result.recoloured:
        lines.append(f"Brought to one colour mode: {tally(result.recoloured)}.")
    lines += left_out_line(result.left_out)
    if result.skipped:
        where = f"see {result.skipped_list}." if result.skipped_list else result.skipped[0][1]
        lines.append(f"Skipped {counted(len(result.skipped), 'unreadable sample')}: {where}")
    return lines
