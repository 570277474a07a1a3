"""`fmtbench.convert`."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmtbench.conversion.dataset_source import ConvertedSource
from fmtbench.conversion.execute import Progress, dask_executor
from fmtbench.conversion.settings import Settings
from fmtbench.conversion.transaction import Conversion, Transaction
from fmtbench.conversion.uploading import staging_for
from fmtbench.core.errors import UsageError, require_choice, require_whole
from fmtbench.core.resources import usable_cores
from fmtbench.core.schema import FITS, Resize, Size
from fmtbench.core.text import names_in
from fmtbench.core.urls import place_of
from fmtbench.dataset.converted import ContainerDataset, ConvertedDataset, ForeignDataset
from fmtbench.formats import FORMATS
from fmtbench.formats.discovery.catalog import catalogs_of
from fmtbench.formats.discovery.find import identify
from fmtbench.sources.base import Source
from fmtbench.sources.classes import Classes, class_names
from fmtbench.sources.objects import ObjectSource
from fmtbench.sources.resolve import FieldMap, PathLike, SourceOptions, tables_of


def convert(
    source: Any,
    out: PathLike,
    *,
    formats: str | Iterable[str] = FORMATS,
    size: Size | None = None,
    fit: str = "stretch",
    encoding: str | None = None,
    quality: int | None = None,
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
    fields: FieldMap | None = None,
    pickle_protocol: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
) -> Conversion:
    """Write `source` to `out/<format>/` for each format.

    `source` is an image folder, a list file, a list of those, a converted dataset, another
    tool's dataset, or any map-style dataset of arrays and numbers. `out` is a folder or a bucket's
    URL. docs/converting.md describes the other arguments.
    """
    require_choice("fit", fit, FITS)
    require_choice("value of on_error", on_error, ("fail", "skip"))
    workers = usable_cores() if workers is None else workers
    require_whole("workers", workers, 0)
    resize = None if size is None else Resize.of(size, fit)
    encoding = encoding or ("jpeg" if quality is not None else "raw" if resize else "original")
    settings = Settings(
        names_in(formats),
        resize,
        encoding,
        mode or "rgb",
        keep_order,
        seed,
        shards,
        pickle_protocol,
        quality,
    )
    if executor is not None and scheduler is not None:
        raise UsageError("Give an executor or a scheduler, and not both.")
    staging = staging_for(place_of(out), stragglers=executor is not None or scheduler is not None)
    options = SourceOptions(classes, columns, masks, root, charset, fields)
    with nullcontext(executor) if scheduler is None else dask_executor(scheduler) as executor:
        splits, notes = _splits(source, options, mode, staging.folder.parent)
        settings = replace(settings, mode=mode or next(iter(splits.values())).mode)
        run = Transaction(
            staging, on_error == "skip", resume, overwrite, executor or max(1, workers)
        )
        result = run.convert(splits, settings, progress or (lambda done, total: None))
    return replace(result, notes=notes)


def _splits(
    source: Any, options: SourceOptions, mode: str | None, out: Path
) -> tuple[Mapping[str, Source], list[str]]:
    if isinstance(source, Source):
        return {"": source}, []
    paths = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        contents = identify(paths, options.charset, search=False)
        if contents.converted:
            source = ConvertedDataset(contents.converted[0])
        elif contents.foreign:
            catalogs = catalogs_of(contents.foreign, options, mode)
            notes = dict.fromkeys(note for each in catalogs.values() for note in each.notes)
            datasets = {name: ForeignDataset(each) for name, each in catalogs.items()}
            return {name: ConvertedSource(each, out) for name, each in datasets.items()}, [*notes]
        else:
            return tables_of(paths, options, exclude=[out]), []
    stored = isinstance(source, ContainerDataset)
    objects = ConvertedSource(source, out) if stored else ObjectSource(source)
    if replace(options, classes=None) != SourceOptions() or (options.classes and objects.classes):
        raise UsageError(
            "classes, columns, masks, root, charset and fields describe files, not an open dataset."
        )
    if options.classes is not None:
        objects.classes = class_names(options.classes, None)
    return {"": objects}, []
