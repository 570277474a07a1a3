"""The one way from a path to what it holds, and `fmtbench.open`."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from fmtbench.core.errors import DatasetError, SourceError, UsageError, require_choice
from fmtbench.core.schema import Resize, Size
from fmtbench.core.urls import Place, place_of
from fmtbench.dataset.converted import ConvertedDataset, ForeignDataset
from fmtbench.dataset.stored import FolderDataset, StoredDataset
from fmtbench.formats import READERS
from fmtbench.formats.discovery.catalog import Catalog, catalogs_of
from fmtbench.formats.discovery.find import identify
from fmtbench.images.orientation import UPRIGHT
from fmtbench.sources.classes import Classes
from fmtbench.sources.options import FieldMap, PathLike, SourceOptions
from fmtbench.sources.resolve import tables_of
from fmtbench.sources.samples.fields import fields_of
from fmtbench.sources.samples.pillow import as_torchvision_reads
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import in_order


@dataclass(frozen=True)
class Reading:
    """What some paths hold: converted datasets, or else the splits of a source."""

    converted: Sequence[Place]
    # Loose files or another tool's, by the name of each split, or by "" where there are none.
    splits: Mapping[str, Table | Catalog]
    options: SourceOptions
    mode: str | None

    @property
    def main(self) -> str:
        """The split to train on."""
        return in_order(self.splits)[0]

    @property
    def paths(self) -> dict[str, str]:
        """The path that gives each split by itself."""
        return {name: split.alone for name, split in self.splits.items()}

    @property
    def notes(self) -> list[str]:
        """How it was read, for the user to check."""
        each = (
            s.notes if isinstance(s, Table) else s.notes + s.reading for s in self.splits.values()
        )
        return [*dict.fromkeys(chain(*each))]

    def warn(self, stacklevel: int = 2) -> None:
        """Of what may not be meant, for a caller that shows no notes."""
        tables = (split for split in self.splits.values() if isinstance(split, Table))
        for doubt in dict.fromkeys(doubt for table in tables for doubt in table.doubts):
            warnings.warn(doubt, stacklevel=stacklevel)

    def dataset(
        self, name: str, reader: str = "direct", resize: Resize | None = None
    ) -> StoredDataset:
        split, mode = self.splits[name], self.mode
        if isinstance(split, Table):
            if self.options.ignore_annotations:
                return FolderDataset(*as_torchvision_reads(split), reader)
            return FolderDataset(split, fields_of(split, mode, resize), reader)
        if resize is not None:
            raise UsageError(f"To resize the images of {split.alone}, give size= to the Loader.")
        return ForeignDataset(split, reader)

    def datasets(self) -> list[StoredDataset]:
        """Every format of a conversion's output, or every split of a source."""
        return [*map(ConvertedDataset, self.converted), *map(self.dataset, self.splits)]


def read_source(
    paths: Sequence[PathLike],
    options: SourceOptions,
    mode: str | None = None,
    *,
    exclude: Collection[Path] = (),
    search: bool = True,
    single: bool = False,
) -> Reading:
    """Every command and function that takes a path reads it here.

    Args:
        paths: The sources, which are merged.
        options: What the user has said of how to read them.
        mode: The colour mode of images.
        exclude: Folders to pass over, such as the output.
        search: Whether to look for converted datasets further down, as in a conversion's output.
        single: Whether to refuse a source of several splits.
    """
    contents, splits = identify(paths, options.charset, search), dict[str, Table | Catalog]()
    if contents.foreign and options.captions == "all":
        raise UsageError(f"{paths[0]} has its samples already. --captions is for a list or COCO.")
    if contents.foreign:
        # Before the scan, which may take long.
        if single:
            _require_one(
                paths[0], {name: files.pattern for name, files in contents.foreign.items()}
            )
        # torchvision's way never delivers masks, so they raise no doubt.
        own = replace(options, drawn_on=UPRIGHT) if options.ignore_annotations else options
        splits.update(catalogs_of(contents.foreign, own, mode))
    elif not contents.converted:
        splits.update(tables_of(paths, options, exclude))
    reading = Reading(contents.converted, splits, options, mode)
    if single:
        _require_one(paths[0], reading.paths)
    return reading


def _require_one(path: PathLike, splits: Mapping[str, str]) -> None:
    if len(splits) > 1:
        main = splits[in_order(splits)[0]]
        raise SourceError(f"{path} holds the splits {', '.join(splits)}. Open one, such as {main}.")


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
    captions: str = "each",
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
        columns: The fields of a list file. For any source, "label:skip" takes no labels, and
            "image:image" takes a folder's images without their annotations.
        masks: A folder of masks, named as their images are.
        root: Where the paths in a list or an annotation file start.
        charset: Of text files that are not Unicode.
        fields: Our name for each column of another tool's dataset.
        drawn_on: Whether masks and boxes were drawn on the "stored" pixels of an image that has
            an orientation, or on the "upright" picture.
        captions: An image with several gives a sample for "each", or one with a list of "all".
        **options: For a library reader, such as LMDB's `readahead`.
    """
    source = SourceOptions(classes, columns, masks, root, charset, fields, drawn_on, captions)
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
    try:
        reading = read_source([place], source, mode, single=True)
    except SourceError as error:
        if source.ignore_annotations and " --" in str(error):
            way = (
                "Give such an option to open, as in ImageFolder(fmtbench.open(path, columns=...))."
            )
            error.args = (f"{error} {way}",)
        raise
    dataset: StoredDataset
    if len(reading.converted) == 1:
        if size is not None or mode is not None or source != SourceOptions():
            raise UsageError(
                f"{place} is converted, so its fields, classes and size are set. "
                "To resize while loading, give size= to the Loader."
            )
        dataset = ConvertedDataset(reading.converted[0], reader, options)
    elif inside := reading.converted:
        raise DatasetError(f"{place} holds converted datasets. Open one, such as {inside[0]}.")
    elif options:
        raise UsageError(f"Unconverted files take no option {min(options)!r}.")
    else:
        dataset = reading.dataset(
            reading.main, reader, None if size is None else Resize.of(size, fit)
        )
    if (
        mode is not None
        and isinstance(dataset, ForeignDataset)
        and mode not in (f.mode for f in dataset.fields.values())
    ):
        raise UsageError(f"{place} has no image files to decode as {mode}. Convert it with --mode.")
    if source.ignore_annotations and "label" not in dataset.fields:
        raise SourceError(
            f"{place} has no labels, so every target would be -1. Give a folder for each class or "
            "a list file, or transforms= for masks and boxes. For the images alone, use "
            f"fmtbench.ImageFolder(fmtbench.open({str(place)!r}))."
        )
    reading.warn(stacklevel=4)
    if dataset.reader != reader:
        warnings.warn(f"{place}: {dataset.notes[0]}", stacklevel=3)
    return dataset
