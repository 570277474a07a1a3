"""`fmtbench.open`."""

from pathlib import Path
from typing import Any

from fmtbench.core.errors import DatasetError, SourceError, UsageError, require_choice
from fmtbench.core.manifest import is_dataset
from fmtbench.core.schema import Resize, Size
from fmtbench.dataset.stored import ConvertedDataset, FolderDataset, StoredDataset
from fmtbench.formats import READERS
from fmtbench.sources.classes import Classes
from fmtbench.sources.fields import fields_of
from fmtbench.sources.resolve import PathLike, SourceOptions, tables_of
from fmtbench.sources.walk import converted_in


def open(
    path: PathLike,
    reader: str = "direct",
    *,
    size: Size | None = None,
    fit: str = "stretch",
    mode: str | None = None,
    classes: Classes | None = None,
    columns: str | None = None,
    masks: PathLike | None = None,
    root: PathLike | None = None,
    charset: str | None = None,
    **options: Any,
) -> StoredDataset:
    """Open a converted dataset, or an image folder or list file as it is.

    `reader` is "direct", which reads byte ranges itself, or "library", which goes through the
    format's own library. Both give the same samples. The other named arguments apply to
    unconverted files, and mean what they do in `convert`. `options` go to a library reader.
    """
    require_choice("reader", reader, READERS)
    folder, source = Path(path), SourceOptions(classes, columns, masks, root, charset)
    if is_dataset(folder):
        if size is not None or mode is not None or source != SourceOptions():
            raise UsageError(
                f"{folder} is converted, so its fields, classes and size are set. "
                "To resize while loading, give size= to the Loader."
            )
        return ConvertedDataset(folder, reader, options)
    if inside := converted_in(folder):
        raise DatasetError(f"{folder} holds converted datasets. Open one, such as {inside[0]}.")
    if options:
        raise UsageError(f"Unconverted files take no option {min(options)!r}.")
    tables = tables_of([folder], source)
    if "" not in tables:
        raise SourceError(
            f"{folder} holds the splits {', '.join(tables)}. "
            f"Open one, such as {folder / next(iter(tables))}."
        )
    resize = None if size is None else Resize.of(size, fit)
    return FolderDataset(tables[""], fields_of(tables[""], mode or "rgb", resize), reader)
