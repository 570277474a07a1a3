"""Where a run's data comes from: a source, the generated sample, or datasets converted before."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fmtbench.bench.data import Say, SourceData
from fmtbench.bench.existing import chosen_datasets, existing_data, stored_subject
from fmtbench.bench.forecast import Outline
from fmtbench.bench.recipe import Recipe
from fmtbench.bench.scratch import local_home, require_space, scratch_folder
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.subjects import Data
from fmtbench.core.manifest import Manifest
from fmtbench.core.schema import MODES, Resize
from fmtbench.sources import synthetic
from fmtbench.sources.folder import scan_folder
from fmtbench.sources.resolve import SourceOptions, tables_of
from fmtbench.sources.walk import converted_in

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
        require_space(work, sum(subject.bytes_on_disk for subject in self.outline.subjects))
        return work


def origin_of(settings: RunSettings) -> Origin:
    if settings.source is None:
        return _Generated(settings)
    found = converted_in(Path(settings.source))
    return _Converted(found, settings) if found else _Files(Path(settings.source), settings)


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
        copies = Recipe.of(settings, resized=True, small_encoding="jpeg").copies()
        self.outline = Outline.of_source(
            settings.limit or SAMPLE.count, copies, 6000, raw_bytes, 3e-4
        )

    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        work = self._work_folder(None, out, stack)
        say("Generating the sample images")
        synthetic.generate(replace(SAMPLE, count=self.outline.count), work / "sample")
        return SourceData(scan_folder(work / "sample"), self._settings).build(work / "data", say)


class _Converted(Origin):
    def __init__(self, paths: list[Path], settings: RunSettings) -> None:
        split = _main_split([path.parent.name for path in paths])
        self._paths = chosen_datasets(
            [path for path in paths if path.parent.name == split], settings
        )
        self.name, self._settings = str(settings.source), settings
        subjects = [stored_subject(path, path.name) for path in self._paths]
        self.outline = Outline(Manifest.read(self._paths[0]).count, subjects, 0)

    def make(self, out: Path, stack: ExitStack, say: Say) -> Data:
        say("Reading the data once, to know what it holds")
        return existing_data(self._paths, self._settings)
