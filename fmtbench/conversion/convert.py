"""`fmtbench.convert`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmtbench.conversion.again import ConvertedSource
from fmtbench.conversion.execute import Progress
from fmtbench.conversion.settings import Settings
from fmtbench.conversion.staging import Staging
from fmtbench.conversion.transaction import Conversion, Transaction
from fmtbench.core.errors import (
    UsageError,
    require_choice,
    require_whole,
)
from fmtbench.core.manifest import is_dataset
from fmtbench.core.processes import usable_cores
from fmtbench.core.schema import FITS, Resize, Size
from fmtbench.core.text import names_in
from fmtbench.dataset.stored import ConvertedDataset
from fmtbench.formats import FORMATS
from fmtbench.sources.base import Source
from fmtbench.sources.classes import Classes, class_names
from fmtbench.sources.objects import ObjectSource
from fmtbench.sources.resolve import PathLike, SourceOptions, tables_of


def convert(
    source: Any,
    out: PathLike,
    *,
    formats: str | Iterable[str] = FORMATS,
    size: Size | None = None,
    fit: str = "stretch",
    encoding: str | None = None,
    mode: str | None = None,
    classes: Classes | None = None,
    columns: str | None = None,
    masks: PathLike | None = None,
    root: PathLike | None = None,
    charset: str | None = None,
    keep_order: bool = False,
    seed: int = 0,
    shards: int | None = None,
    on_error: str = "fail",
    resume: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Write `source` to `out/<format>/` for each format.

    `source` is an image folder, a list file, a list of those, a converted dataset, or any
    map-style dataset of arrays and numbers. docs/converting.md describes the other arguments.
    """
    require_choice("fit", fit, FITS)
    require_choice("value of on_error", on_error, ("fail", "skip"))
    workers = usable_cores() if workers is None else workers
    require_whole("workers", workers, 0)
    resize = None if size is None else Resize.of(size, fit)
    encoding = encoding or ("raw" if resize else "original")
    settings = Settings(
        names_in(formats), resize, encoding, mode or "rgb", keep_order, seed, shards
    )
    splits = _splits(source, SourceOptions(classes, columns, masks, root, charset), Path(out))
    settings = replace(settings, mode=mode or next(iter(splits.values())).mode)
    run = Transaction(Staging(Path(out)), on_error == "skip", resume, overwrite, max(1, workers))
    return run.convert(splits, settings, progress or (lambda done, total: None))


def _splits(source: Any, options: SourceOptions, out: Path) -> Mapping[str, Source]:
    if isinstance(source, Source):
        return {"": source}
    paths = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        converted = [path for path in paths if is_dataset(Path(path))]
        if not converted:
            return tables_of(paths, options, exclude=[out])
        if len(paths) > 1:
            raise UsageError(f"{converted[0]} is already converted, so it must be the only source.")
        source = ConvertedDataset(Path(paths[0]), "direct", {})
    objects = (ConvertedSource if isinstance(source, ConvertedDataset) else ObjectSource)(source)
    if replace(options, classes=None) != SourceOptions() or (options.classes and objects.classes):
        raise UsageError("classes, columns, masks, root and charset describe files, not a dataset.")
    if options.classes is not None:
        objects.classes = class_names(options.classes, None)
    return {"": objects}
