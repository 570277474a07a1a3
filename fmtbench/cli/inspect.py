"""`fmtbench inspect`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fmtbench.cli.options import Charset, Classes, Columns, DrawnOn, Fields, Masks, Mode, Root


def inspect(
    dataset: Annotated[
        str,
        Argument(
            help="A dataset in any format, the output of convert, an image folder or a list file."
        ),
    ],
    as_json: Annotated[
        bool,
        Option("--json", help="Print JSON: an object, or a list of them for several datasets."),
    ] = False,
    sheet: Annotated[
        Path | None, Option(metavar="FILE.png", help="Write a contact sheet of some samples.")
    ] = None,
    classes: Classes = None,
    columns: Columns = None,
    masks: Masks = None,
    root: Root = None,
    charset: Charset = None,
    fields: Fields = None,
    drawn_on: DrawnOn = None,
    mode: Mode = None,
) -> None:
    """Show a dataset's fields, classes, sizes and overhead.

    \b
    Example:
      fmtbench inspect data/lmdb --sheet samples.png
    """
    from fmtbench.cli.progress import console
    from fmtbench.dataset.opening import read_source
    from fmtbench.report import inspection, terminal
    from fmtbench.sources.resolve import SourceOptions

    options = SourceOptions(classes, columns, masks, root, charset, fields, drawn_on)
    opened = read_source([dataset], options, mode).datasets()
    if sheet is not None:
        inspection.write_sheet(opened[0], sheet)
    facts = [*map(inspection.facts_of, opened)]
    if as_json:
        print(json.dumps(facts if len(facts) > 1 else facts[0], indent=1))
    else:
        terminal.show_parts(
            [part for each in facts for part in inspection.parts_of(each)], console()
        )
