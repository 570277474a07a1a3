"""`fmtbench.open`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fmtbench.core.errors import DatasetError, SourceError, UsageError, require_choice
from fmtbench.core.schema import Resize, Size
from fmtbench.core.urls import Place, place_of
from fmtbench.dataset.converted import ConvertedDataset, ForeignDataset
from fmtbench.dataset.stored import FolderDataset, StoredDataset
from fmtbench.formats import READERS
from fmtbench.formats.discovery.catalog import catalogs_of
from fmtbench.formats.discovery.find import identify
from fmtbench.images.orientation import UPRIGHT
from fmtbench.sources.classes import Classes
from fmtbench.sources.options import FieldMap, PathLike, SourceOptions
from fmtbench.sources.resolve import tables_of
from fmtbench.sources.samples.fields import fields_of
from fmtbench.sources.samples.pillow import as_torchvision_reads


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
    fields: FieldMap | None = None,
    drawn_on: str | None = None,
    **options: Any,
) -> StoredDataset:
    """Open a converted dataset, another tool's dataset, or images and their annotations.

    Args:
        path: A folder, a file, a pattern, or the URL of a converted dataset in a bucket.
        reader: "direct" reads byte ranges itself, and "library" goes through the format's own
            library. Both give the same samples.
        size: As in `convert`, like all that follow. They apply to unconverted files.
        fit: How images of other proportions meet `size`.
        mode: The colour mode of images. The default is rgb, or for deeper images their own.
        classes: Fixes the numbers of classes.
        columns: The fields of a list file.
        masks: A folder of masks, named as their images are.
        root: Where the paths in a list or an annotation file start.
        charset: Of text files that are not Unicode.
        fields: Our name for each column of another tool's dataset.
        drawn_on: Whether masks and boxes were drawn on the "stored" pixels of an image that has
            an orientation, or on the "upright" picture.
        **options: For a library reader, such as LMDB's `readahead`.
    """
    source = SourceOptions(classes, columns, masks, root, charset, fields, drawn_on)
    return open_source(path, source, reader, size, fit, mode, options)


def open_source(
    path: PathLike,
    source: SourceOptions,
    reader: str = "direct",
    size: Size | None = None,
    fit: str = "stretch",
    mode: str | None = None,
    options: Mapping[str, Any] = {},
) -> StoredDataset:
    require_choice("reader", reader, READERS)
    place = place_of(path)
    contents = identify([place], source.charset)
    dataset: StoredDataset
    if contents.converted == [place]:
        if size is not None or mode is not None or source != SourceOptions():
            raise UsageError(
                f"{place} is converted, so its fields, classes and size are set. "
                "To resize while loading, give size= to the Loader."
            )
        dataset = ConvertedDataset(place, reader, options)
    elif inside := contents.converted:
        raise DatasetError(f"{place} holds converted datasets. Open one, such as {inside[0]}.")
    elif options:
        raise UsageError(f"Unconverted files take no option {min(options)!r}.")
    elif contents.foreign:
        if source.ignore_annotations:  # Its masks are never delivered, so they raise no doubt.
            source = replace(source, drawn_on=UPRIGHT)
        if size is not None:
            raise UsageError(f"To resize the images of {place}, give size= to the Loader.")
        _require_no_splits(place, {n: n and files.pattern for n, files in contents.foreign.items()})
        dataset = ForeignDataset(catalogs_of(contents.foreign, source, mode)[""], reader)
        if mode is not None and mode not in (field.mode for field in dataset.fields.values()):
            raise UsageError(
                f"{place} has no image files to decode as {mode}. Convert it with --mode."
            )
    else:
        resize = None if size is None else Resize.of(size, fit)
        tables = tables_of([place], source)
        _require_no_splits(place, {name: place / name for name in tables})
        if source.ignore_annotations:
            dataset = FolderDataset(*as_torchvision_reads(tables[""]), reader)
        else:
            dataset = FolderDataset(tables[""], fields_of(tables[""], mode, resize), reader)
    if dataset.reader != reader:
        warnings.warn(f"{place}: {dataset.notes[0]}", stacklevel=3)
    return dataset


def open_all(
    path: PathLike, source: SourceOptions, mode: str | None = None
) -> Sequence[StoredDataset]:
    """Every format of a conversion's output, or every split of a source."""
    contents = identify([path], source.charset)
    if contents.converted:
        return [ConvertedDataset(place) for place in contents.converted]
    if contents.foreign:
        return [*map(ForeignDataset, catalogs_of(contents.foreign, source, mode).values())]
    tables = tables_of([path], source).values()
    return [FolderDataset(table, fields_of(table, mode, None), "direct") for table in tables]


def _require_no_splits(folder: Place, paths: dict[str, object]) -> None:
    if "" not in paths:
        first = next(iter(paths.values()))
        raise SourceError(
            f"{folder} holds the splits {', '.join(paths)}. Open one, such as {first}."
        )
