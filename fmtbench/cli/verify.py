"""`fmtbench verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fmtbench.cli.options import Charset, Columns, DrawnOn, Masks, Root
from fmtbench.core.errors import DatasetError
from fmtbench.core.text import counted, printable

_LISTED = 50


def verify(
    dataset: Annotated[str, Argument(help="A dataset, or the output of convert.")],
    source: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Also compare with the originals. Repeat it for several."),
    ] = None,
    columns: Columns = None,
    masks: Masks = None,
    root: Root = None,
    charset: Charset = None,
    drawn_on: DrawnOn = None,
) -> None:
    """Check that every byte of a dataset is as it was written.

    \b
    Example:
      fmtbench verify data --source photos
    """
    from fmtbench.conversion.folder.convert import damage_in_copy, differences_of_copy
    from fmtbench.conversion.verify import damage_in, differences_from
    from fmtbench.core.manifest import COPY, is_copy
    from fmtbench.core.urls import Place, place_of
    from fmtbench.sources.options import SourceOptions
    from fmtbench.storage.stores import store_at

    options = SourceOptions(None, columns, masks, root, charset, None, drawn_on, lenient=True)
    failed, place = 0, place_of(dataset)
    nearby = (place, place / COPY) if isinstance(place, Path) else ()
    copies: list[Place] = [each for each in nearby if is_copy(each)]
    for folder in [*copies, *store_at(place).datasets(place not in copies)] or [place]:
        problems = damage_in_copy(Path(folder)) if folder in copies else damage_in(folder)
        if source and not problems:
            compare = differences_of_copy if folder in copies else differences_from
            problems = compare(folder, source, options)
        failed += bool(problems)
        verdict = counted(len(problems), "problem") if problems else "ok"
        lines = problems[:_LISTED] + ["..."] * (len(problems) > _LISTED)
        print(printable("\n  ".join([f"{folder}: {verdict}", *lines])))
    if failed:
        raise DatasetError(
            f"{counted(failed, 'dataset')} failed. Restore a copy, or convert with --overwrite."
        )
