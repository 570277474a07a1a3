"""`fmtbench verify`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fmtbench.cli.options import Charset, Columns, DrawnOn, Masks, Root
from fmtbench.core.errors import DatasetError, SourceError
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
    from fmtbench.conversion.verify import damage_in, differences
    from fmtbench.core.manifest import COPY, is_copy
    from fmtbench.core.schema import name_of
    from fmtbench.core.urls import Place, place_of
    from fmtbench.dataset.converted import ConvertedDataset
    from fmtbench.sources.resolve import SourceOptions, tables_of
    from fmtbench.storage.stores import store_at

    failed, place = 0, place_of(dataset)
    nearby = (place, place / COPY) if isinstance(place, Path) else ()
    copies: list[Place] = [each for each in nearby if is_copy(each)]
    for folder in [*copies, *store_at(place).datasets(place not in copies)] or [place]:
        problems = damage_in_copy(Path(folder)) if folder in copies else damage_in(folder)
        if source and not problems and folder in copies:
            options = SourceOptions(None, columns, masks, root, charset)
            problems = differences_of_copy(Path(folder), source, options)
        elif source and not problems:
            stored = ConvertedDataset(folder)
            classes, plain = stored.classes or None, name_of("boxes", stored.fields) is None
            options = SourceOptions(classes, columns, masks, root, charset, None, drawn_on)
            splits = tables_of(source, replace(options, plain_columns=plain))
            table = splits.get("") or splits.get(Path(folder).absolute().parent.name)
            if table is None:
                raise SourceError(f"Which split is {folder}? Give that split's folder as --source.")
            problems = differences(folder, table)
        failed += bool(problems)
        verdict = counted(len(problems), "problem") if problems else "ok"
        lines = problems[:_LISTED] + ["..."] * (len(problems) > _LISTED)
        print(printable("\n  ".join([f"{folder}: {verdict}", *lines])))
    if failed:
        raise DatasetError(
            f"{counted(failed, 'dataset')} failed. Restore a copy, or convert with --overwrite."
        )
