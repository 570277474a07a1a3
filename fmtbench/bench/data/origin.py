"""Where a run's data comes from: a source, the generated sample, or datasets converted before."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fmtbench.bench.data.copies import Copy, Data, size_of, stored_copy
from fmtbench.bench.data.existing import (
    chosen_datasets,
    existing_data,
    reference,
    refuse_conversion_options,
)
from fmtbench.bench.data.mirror import is_listed
from fmtbench.bench.data.plan import Outline, plan_copies, sizes_to_store
from fmtbench.bench.data.source import Say, SourceData
from fmtbench.bench.data.theirs import Apart, TheirData
from fmtbench.bench.job.job import Job
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.scratch import local_home, require_space, scratch_folder
from fmtbench.core.errors import Error, SourceError, UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import LOSSLESS, MODES, Field, Fields, Resize
from fmtbench.core.urls import place_of
from fmtbench.dataset.converted import ConvertedDataset
from fmtbench.dataset.opening import Reading, read_source
from fmtbench.dataset.stored import FolderDataset, StoredDataset
from fmtbench.formats.discovery.assembly import Catalog
from fmtbench.images.geometry import fitted
from fmtbench.sources import synthetic
from fmtbench.sources.files.archives import located
from fmtbench.sources.folders.scan import scan_folder
from fmtbench.sources.options import SourceOptions
from fmtbench.sources.samples.fields import fields_of
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import in_order, is_held_out, split_of
from fmtbench.sources.summary import classes_line, left_out_line
from fmtbench.storage.stores import store_at

SAMPLE = synthetic.Recipe(count=5120, height=96, width=128)
SAMPLE_SIZE = "64"
# For a transform: of the size and the quality that ImageNet's photographs have.
PHOTOGRAPHS = synthetic.Recipe(count=2048, height=375, width=500, quality=96)
_PREVIEWED = 32


class Origin(ABC):
    name: str
    # With the transform that its images need, if none was asked for.
    settings: RunSettings
    fields: Fields
    outline: Outline
    split = validation_split = ""
    split_paths: Mapping[str, str] = {}
    # How its source was read, for the user to check.
    reading: Sequence[str] = ()

    @abstractmethod
    def preview(self, stack: ExitStack) -> tuple[StoredDataset | None, str]:
        """To try the user's code on first: samples, and the path that it is given."""

    @abstractmethod
    def plan(self, job: Job) -> None:
        """Sets `outline`."""

    @abstractmethod
    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        """With as many samples as `outline` then has. `stack` removes whatever is made."""

    def _settle(self, settings: RunSettings, fields: Fields) -> None:
        differ = any(field.picture and field.shape is None for field in fields.values())
        self.settings, self.fields = settings.settled(differ), fields

    def _work_folder(self, beside: Path | None, out: Path, stack: ExitStack) -> Path:
        work = stack.enter_context(scratch_folder(local_home(beside, out)))
        require_space(work, size_of(self.outline.copies))
        return work


def origin_of(settings: RunSettings, apart: Apart) -> Origin:
    if settings.source is None:
        return _Generated(settings)
    if store_at(place_of(settings.source)).folder is None:
        raise UsageError(
            "The data to measure must be on a disk. To measure a bucket, give it as --storage."
        )
    if settings.dataset is not None:
        return _Theirs(settings, apart)
    reading = read_source(
        [settings.source], SourceOptions(**settings.source_options), settings.mode
    )
    if reading.converted:
        return _converted([*map(Path, reading.converted)], settings)
    main = reading.splits[reading.main]
    return (
        _Files(main, reading, settings)
        if isinstance(main, Table)
        else _foreign(main, reading, settings)
    )


def _validation_split(names: Iterable[str]) -> str:
    """A test split is none, since nothing should be tuned on it."""
    return next(
        (name for name in in_order(names)[1:] if is_held_out(name) and split_of(name) != "test"), ""
    )


class _Files(Origin):
    def __init__(self, table: Table, reading: Reading, settings: RunSettings) -> None:
        self.name, self.split, self._table = str(settings.source), reading.main, table
        self.validation_split, several = _validation_split(reading.splits), len(reading.splits) > 1
        self.split_paths = {
            name: os.path.relpath(path, self.name) if several else "."
            for name, path in reading.paths.items()
        }
        self.reading = [*table.notes, *classes_line(table.classes), *left_out_line(table.left_out)]
        # A size spares it a look at the files.
        size = next(filter(None, settings.sizes), None)
        self._settle(
            settings, fields_of(self._table, settings.mode, Resize.of(size) if size else None)
        )

    def preview(self, stack: ExitStack) -> tuple[StoredDataset, str]:
        if any(f.rule == LOSSLESS and f.dtype != "uint8" for f in self.fields.values()):
            stack.enter_context(_naming_the_depth())
        whole = is_listed(self._table, self.settings)
        path = located(Path(self.name)) if whole else self._table.root
        return _as_dataset(self._table, self.settings), str(path)

    def plan(self, job: Job) -> None:
        self._data = SourceData(self._table, self.settings, job.side, self.split_paths[self.split])
        self.outline = self._data.outline()
        if self.split:
            self._data.notes.append(f"Of the splits, {self.split} was measured.")

    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        self._data.count = self.outline.count
        return self._data.build(self._work_folder(self._table.root, out, stack) / "data", say)


class _Theirs(Origin):
    """The user's Dataset reads it, and fmtbench need not understand it."""

    def __init__(self, settings: RunSettings, apart: Apart) -> None:
        self.name, self._apart = str(settings.source), apart
        self._path = located(Path(self.name))
        if not self._path.exists():
            raise SourceError(f"{self.name} does not exist. Give the path that your Dataset reads.")
        self._settle(settings, {})

    def preview(self, stack: ExitStack) -> tuple[None, str]:
        return None, str(self._path)

    def plan(self, job: Job) -> None:
        self._data = TheirData(self.settings, job, self._apart)
        self.outline = self._data.outline

    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        self._data.outline = self.outline
        return self._data.build(self._work_folder(self._path, out, stack) / "data", say)


@contextmanager
def _naming_the_depth() -> Iterator[None]:
    """Code that was written for torchvision's ImageFolder has only ever seen 8-bit RGB."""
    try:
        yield
    except Error as error:
        raise Error(
            f"{error} The images have more than 8 bits. For 8-bit RGB, pass --mode rgb."
        ) from error


def _as_dataset(table: Table, settings: RunSettings) -> StoredDataset:
    return FolderDataset(table, fields_of(table, settings.mode, None), "direct")


class _Generated(Origin):
    def __init__(self, settings: RunSettings) -> None:
        self._mode = mode = settings.mode or "rgb"
        image = Field("image", "image", MODES[mode][0], (), mode=mode)
        self._settle(settings, {"image": image, "label": Field("label", "array", "int64", ())})
        self._recipe = PHOTOGRAPHS if self.settings.transform else SAMPLE
        self.name = f"generated {self._recipe.width}x{self._recipe.height} images"
        self._sized = self.settings
        if not self.settings.transform:
            self._sized = replace(self.settings, size=settings.size or SAMPLE_SIZE)

    def preview(self, stack: ExitStack) -> tuple[StoredDataset, str]:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="fmtbench-"))) / "sample"
        synthetic.generate(replace(self._recipe, count=_PREVIEWED), folder)
        return _as_dataset(scan_folder(folder), self.settings), str(folder)

    def plan(self, job: Job) -> None:
        settings, shape, side = self._sized, (self._recipe.height, self._recipe.width), job.side
        self._side = side

        def raw_bytes(size: str | None) -> float:
            size = size or settings.delivered_size
            sides = fitted(Resize.of(size, settings.fitting), *shape).size if size else shape
            return math.prod(sides) * MODES[self._mode][1]

        copies = plan_copies(settings, sizes_to_store(settings, side, min(shape)), "jpeg")
        count, pixels = settings.limit or self._recipe.count, math.prod(shape)
        self.outline = Outline.of_source(count, copies, pixels / 2, raw_bytes, 2e-4 + pixels * 8e-9)
        self.outline = replace(self.outline, generated=True)

    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        work = self._work_folder(None, out, stack)
        say("Generating the sample images")
        synthetic.generate(replace(self._recipe, count=self.outline.count), work / "sample")
        settings = replace(self._sized, source=str(work / "sample"))
        source = SourceData(scan_folder(work / "sample"), settings, self._side)
        return source.build(work / "data", say)


class _Existing(Origin):
    """It is measured as it is, in the folder that its copies start from."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        copies: list[Copy],
        settings: RunSettings,
        validation: str,
    ) -> None:
        self.name, self._folder = str(settings.source), folder
        self.outline = Outline(manifest.count, copies, 0, int(copies[0].sample_bytes))
        self.validation_split = validation if all(copy.validation_path for copy in copies) else ""
        notes = [*catalog.notes, *catalog.reading] if (catalog := copies[0].catalog) else []
        self.reading = [*notes, *classes_line(manifest.classes)]
        self._settle(settings, manifest.fields)
        if self.settings.transform and any(settings.sizes):
            raise UsageError(
                f"{settings.source} is already converted, so its stored size is set. Leave out "
                "--size, or measure the source that it was converted from."
            )

    def preview(self, stack: ExitStack) -> tuple[StoredDataset, str]:
        return stack.enter_context(reference(self.outline.copies[0], self._folder)), self.name

    def plan(self, job: Job) -> None:
        """There is nothing to choose."""

    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        say("Reading the data once, to know what it holds")
        return existing_data(self._folder, self.outline.copies, self.settings)


def _converted(paths: list[Path], settings: RunSettings) -> Origin:
    split = in_order(path.parent.name for path in paths)[0]
    found = chosen_datasets([path for path in paths if path.parent.name == split], settings)
    copies, validation = [], _validation_split({path.parent.name for path in paths})
    for path, manifest in found.items():
        real = Path(os.path.abspath(path))
        ConvertedDataset(real)  # So that a damaged one is named before the run.
        copy, other = stored_copy(manifest, real.parent, real.name), path.parent.parent / validation
        paired = str(other / path.name) if validation and other / path.name in paths else None
        copies.append(replace(copy, path=str(path), validation_path=paired))
    return _Existing(real.parent, manifest, copies, settings, validation)


def _foreign(catalog: Catalog, reading: Reading, settings: RunSettings) -> Origin:
    refuse_conversion_options(settings)
    if settings.formats not in ((), (catalog.manifest.format,)):
        raise UsageError(
            f"{settings.source} is measured as it is, in {catalog.manifest.format}. To compare "
            "other formats, convert it and run on the output."
        )
    path = catalog.alone if reading.main else settings.source
    copy = replace(stored_copy(catalog.manifest, catalog.root, ""), catalog=catalog, path=path)
    if validation := _validation_split(reading.splits):
        copy.validation_path = reading.paths[validation]
    return _Existing(catalog.root, catalog.manifest, [copy], settings, validation)
