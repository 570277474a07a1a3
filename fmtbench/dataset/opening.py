"""`fmtbench.open`."""

import os
from pathlib import Path
from typing import Any

from fmtbench.core.errors import DatasetError, UsageError, require_choice
from fmtbench.core.manifest import is_dataset
from fmtbench.core.schema import Resize, Size
from fmtbench.dataset.stored import ConvertedDataset, FolderDataset, StoredDataset
from fmtbench.formats import FORMATS, READERS
from fmtbench.sources.fields import fields_of
from fmtbench.sources.folder import scan_folder


def open(
    path: str | os.PathLike[str],
    reader: str = "direct",
    *,
    size: Size | None = None,
    fit: str = "stretch",
    mode: str | None = None,
    **options: Any,
) -> StoredDataset:
    """Open a converted dataset, or an image folder as it is.

    `reader` is "direct", which reads byte ranges itself, or "library", which goes through the
    format's own library. Both give the same samples. `size`, `fit` and `mode` mean what they do
    in `convert`, and apply to unconverted files. `options` go to a library reader.
    """
    require_choice("reader", reader, READERS)
    folder = Path(path)
    if is_dataset(folder):
        if size is not None or mode is not None:
            raise UsageError(
                f"{folder} is converted, so its size and mode are set. "
                "To resize while loading, give size= to the Loader."
            )
        return ConvertedDataset(folder, reader, options)
    if inside := datasets_in(folder):
        raise DatasetError(f"{folder} holds a dataset for each format. Open one, as {inside[0]}.")
    if options:
        raise UsageError(f"Unconverted files take no option {min(options)!r}.")
    table = scan_folder(folder)
    resize = None if size is None else Resize.of(size, fit)
    return FolderDataset(table, fields_of(table, mode or "rgb", resize), reader)


def datasets_in(folder: Path) -> list[Path]:
    """The dataset at `folder`, or those that `convert` wrote into it."""
    if is_dataset(folder):
        return [folder]
    return [folder / name for name in FORMATS if is_dataset(folder / name)]
