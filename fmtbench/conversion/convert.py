"""`fmtbench.convert`."""

import os
from collections.abc import Iterable
from pathlib import Path

from fmtbench.conversion.execute import Progress
from fmtbench.conversion.settings import Settings
from fmtbench.conversion.staging import Staging
from fmtbench.conversion.transaction import Conversion, Transaction
from fmtbench.core.errors import (
    require_choice,
    require_whole,
)
from fmtbench.core.processes import usable_cores
from fmtbench.core.schema import FITS, Resize, Size
from fmtbench.core.text import names_in
from fmtbench.formats import FORMATS
from fmtbench.sources.base import Source
from fmtbench.sources.folder import scan_folder


def convert(
    source: str | os.PathLike[str] | Source,
    out: str | os.PathLike[str],
    *,
    formats: str | Iterable[str] = FORMATS,
    size: Size | None = None,
    fit: str = "stretch",
    encoding: str | None = None,
    mode: str = "rgb",
    keep_order: bool = False,
    seed: int = 0,
    shards: int | None = None,
    on_error: str = "fail",
    resume: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Write `source` to `out/<format>/` for each format. docs/converting.md has the arguments."""
    require_choice("fit", fit, FITS)
    require_choice("value of on_error", on_error, ("fail", "skip"))
    workers = usable_cores() if workers is None else workers
    require_whole("workers", workers, 0)
    resize = None if size is None else Resize.of(size, fit)
    encoding = encoding or ("raw" if resize else "original")
    settings = Settings(names_in(formats), resize, encoding, mode, keep_order, seed, shards)
    splits = {"": source if isinstance(source, Source) else scan_folder(Path(source))}
    run = Transaction(Staging(Path(out)), on_error == "skip", resume, overwrite, max(1, workers))
    return run.convert(splits, settings, progress or (lambda done, total: None))
