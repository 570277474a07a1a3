"""Where a run's data comes from: a source, the generated sample, or datasets converted before."""

import os
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fmtbench.bench.data.copies import Copy, Data, size_of, stored_copy
from fmtbench.bench.data.existing import chosen_datasets, existing_data, refuse_conversion_options
from fmtbench.bench.data.plan import Outline, plan_copies
from fmtbench.bench.data.source import Say, SourceData
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.storage.scratch import local_home, require_space, scratch_folder
from fmtbench.core.errors import UsageError
from fmtbench.core.schema import MODES, Resize
from fmtbench.core.urls import place_of
from fmtbench.dataset.converted import ConvertedDataset
from fmtbench.formats.discovery.catalog import catalogs_of
from fmtbench.formats.discovery.find import ForeignFiles, identify
from fmtbench.sources import synthetic
from fmtbench.sources.folder import scan_folder
from fmtbench.sources.resolve import SourceOptions, tables_of
from fmtbench.storage.stores import store_at

SAMPLE = synthetic.Recipe(count=5120, height=96, width=128)
SAMPLE_SIZE = "64"


class Origin(ABC):
    name: str
    outline: Outline
    split = ""

    @abstractmethod
    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        """With as many samples as `outline` then has. `stack` removes whatever is made."""

    def _work_folder(self, beside: Path | None, out: Path, stack: ExitStack) -> Path:
        work = stack.enter_context(scratch_folder(local_home(beside, out)))
        require_space(work, size_of(self.outline.copies))
        return work


def origin_of(settings: RunSettings) -> Origin:
    if settings.source is None:
        return _Generated(settings)
    if store_at(place_of(settings.source)).folder is None:
        raise UsageError(
            "The data to measure must be on a disk. To measure a bucket, give it as --storage."
        )
    contents = identify([settings.source], settings.source_options.get("charset"))
    if contents.converted:
        return _converted([*map(Path, contents.converted)], settings)
    if contents.foreign:
        return _foreign(contents.foreign, settings)
    return _Files(Path(settings.source), settings)


def _main_split(names: list[str]) -> str:
    return min(names, key=lambda name: not name.lower().startswith("train"))


class _Files(Origin):
    def __init__(self, path: Path, settings: RunSettings) -> None:
        tables = tables_of([path], SourceOptions(**settings.source_options))
        self.name, self.split = str(settings.source), _main_split([*tables])
        self._data = SourceData(tables[self.split], settings)
        self.outline = self._data.outline()
        if self.split:
            self._data.notes.append(f"Of the splits, {self.split} was measured.")

    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        self._data.count = self.outline.count
        return self._data.build(self._work_folder(self._data.whole.root, out, stack) / "data", say)


class _Generated(Origin):
    name = f"generated {SAMPLE.width}x{SAMPLE.height} images"

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings = replace(settings, size=settings.size or SAMPLE_SIZE)
        size = Resize.of(settings.size or SAMPLE_SIZE)
        raw_bytes = size.height * size.width * MODES[settings.mode][1]
        copies = plan_copies(settings, resized=True, small_encoding="jpeg")
        self.outline = Outline.of_source(
            settings.limit or SAMPLE.count, copies, 6000, raw_bytes, 3e-4
        )

    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        work = self._work_folder(None, out, stack)
        say("Generating the sample images")
        synthetic.generate(replace(SAMPLE, count=self.outline.count), work / "sample")
        return SourceData(scan_folder(work / "sample"), self._settings).build(work / "data", say)


class _Existing(Origin):
    """It is measured as it is, in the folder that its copies start from."""

    def __init__(self, folder: Path, count: int, copies: list[Copy], settings: RunSettings) -> None:
        self.name, self._folder, self._settings = str(settings.source), folder, settings
        self.outline = Outline(count, copies, 0)

    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        say("Reading the data once, to know what it holds")
        return existing_data(self._folder, self.outline.copies, self._settings)


def _converted(paths: list[Path], settings: RunSettings) -> Origin:
    split = _main_split([path.parent.name for path in paths])
    found = chosen_datasets([path for path in paths if path.parent.name == split], settings)
    copies = []
    for path, manifest in found.items():
        real = Path(os.path.abspath(path))
        ConvertedDataset(real)  # So that a damaged one is named before the run.
        copies.append(replace(stored_copy(manifest, real.name), path=str(path)))
    return _Existing(real.parent, manifest.count, copies, settings)


def _foreign(splits: dict[str, ForeignFiles], settings: RunSettings) -> Origin:
    refuse_conversion_options(settings)
    split, options = _main_split([*splits]), SourceOptions(**settings.source_options)
    catalog = catalogs_of({split: splits[split]}, options, settings.mode)[split]
    if settings.formats not in ((), (catalog.manifest.format,)):
        raise UsageError(
            f"{settings.source} is measured as it is, in {catalog.manifest.format}. To compare "
            "other formats, convert it and run on the output."
        )
    path = splits[split].pattern if split else settings.source
    copy = replace(stored_copy(catalog.manifest, ""), catalog=catalog, path=path)
    return _Existing(catalog.root, catalog.manifest.count, [copy], settings)
