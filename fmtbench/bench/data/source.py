"""Making the data that a run measures: a copy of the source, its conversions, and controls."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from time import perf_counter

import numpy as np

from fmtbench.bench.data.copies import Copy, Data, fallback_size, stored_copy
from fmtbench.bench.data.plan import Outline, plan_copies
from fmtbench.bench.settings import RunSettings
from fmtbench.conversion.convert import convert
from fmtbench.conversion.prepare import BadSampleError, prepare
from fmtbench.conversion.settings import Settings
from fmtbench.core.columns import Array, checksum
from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.core.resources import usable_cores
from fmtbench.core.schema import BANDS, Fields, Resize
from fmtbench.core.strings import Strings
from fmtbench.formats import FOLDER, FORMATS, with_option
from fmtbench.images import codec
from fmtbench.sources.base import fields_of
from fmtbench.sources.table import Table

# Unless --limit says otherwise, a larger source is sampled.
MOST_SAMPLES = 40_000
MOST_BYTES = 2_000_000_000

Say = Callable[[str], None]


class SourceData:
    """The part of a source that is measured, and how it will be stored."""

    def __init__(self, whole: Table, settings: RunSettings) -> None:
        self.settings, self.whole, self.notes = settings, whole, list[str]()
        self.resize = None if settings.size is None else Resize.of(settings.size, settings.fit)
        self.fields = fields_of(whole, settings.mode, self.resize)
        if not self.resize and (size := fallback_size(self.fields, self.notes)):
            self.resize = Resize.of(size, settings.fit)
            self.fields = fields_of(whole, settings.mode, self.resize)
        self.size = str(self.resize) if self.resize else None
        self.planned = plan_copies(settings, self.resize is not None, self._small_encoding())
        self.decoded_bytes = sum(field.nbytes for field in self.fields.values())
        if any(field.shape is None for field in self.fields.values()):
            raise UsageError(f"The arrays of {whole.name} differ in shape, so they do not batch.")
        has_raw = any(copy.encoding == "raw" for copy in self.planned)
        largest = max(whole.stored_bytes(), self.decoded_bytes * has_raw, 1)
        self.count = min(len(whole), settings.limit or min(MOST_SAMPLES, int(MOST_BYTES / largest)))

    def _small_encoding(self) -> str | None:
        image = next((field for field in self.fields.values() if field.kind == "image"), None)
        if image is None or image.mode == BANDS:
            return None
        lossy = False
        with suppress(OSError), open(self.whole.path(image.name, 0), "rb") as file:
            lossy = file.read(2) == b"\xff\xd8" and image.dtype == "uint8"
        return "jpeg" if lossy else "png"

    def outline(self) -> Outline:
        few = self.whole.take(np.unique(np.linspace(0, len(self.whole) - 1, 8).astype(int)))
        times = []
        for index in range(len(few)):
            start = perf_counter()
            with suppress(BadSampleError):
                prepare(few, index, self.fields, self._stored("original"))
            times.append(perf_counter() - start)
        sizes = (self.whole.stored_bytes(), self.decoded_bytes)
        return Outline.of_source(self.count, self.planned, *sizes, float(np.median(times)))

    def build(self, folder: Path, say: Say) -> Data:
        say(f"Copying {self.count:,} samples")
        # In the order that `convert` would store them, so that an index means one sample in all.
        chosen = np.random.default_rng(0).permutation(len(self.whole))[: self.count]
        original = self.whole.take(chosen)
        # From the source itself, so that a bad file is named where it really is.
        expected = {"original": self._expected(original, "original")}
        table = _copy_files(original, folder / FOLDER)
        copies, controls = [_loose(self.planned[0], table, self.fields, expected["original"])], []
        for control in (copy for copy in self.planned if copy.control):
            say("Writing the controls")
            controls.append(self._control(control, table, folder))
            expected[control.encoding] = controls[-1].checksums
        stored = (copy for copy in self.planned if copy.format != FOLDER)
        for (encoding, extra), alike in groupby(stored, lambda copy: (copy.encoding, copy.extra)):
            names = tuple(copy.format for copy in alike)
            say(f"Converting to {', '.join(names)} ({encoding})")
            if encoding not in expected:
                lossy = encoding == "jpeg"
                expected[encoding] = (
                    self._expected(table, encoding) if lossy else expected["original"]
                )
            converted = self._converted(table, folder, encoding, names)
            copies += [replace(s, checksums=expected[encoding], extra=extra) for s in converted]
        return Data(
            folder,
            copies + controls,
            self.count,
            len(self.whole),
            len(table.classes),
            self.decoded_bytes,
            next(iter(self.fields.values())).shape,
            size=self.size,
            notes=tuple(self.notes),
        )

    def _stored(self, encoding: str) -> Fields:
        settings = Settings(FORMATS, self.resize, encoding, self.settings.mode, True, 0, None)
        return {name: replace(settings.stored(f), shape=None) for name, f in self.fields.items()}

    def _expected(
        self, table: Table, encoding: str, keep: Callable[[str, int, bytes], None] | None = None
    ) -> Array:
        """Checksums by a route that shares no reader with the trials: file by file, with Pillow."""
        stored = self._stored(encoding)

        def one(index: int) -> int:
            values = prepare(table, index, self.fields, stored).values
            for name in table.paths if keep else ():
                assert keep is not None
                keep(name, index, values[name])
            return checksum(*(codec.decode(values[n], f, fast=False) for n, f in stored.items()))

        with ThreadPoolExecutor(usable_cores()) as pool:
            try:
                return np.fromiter(pool.map(one, range(len(table))), np.uint32)
            except BadSampleError as error:
                raise SourceError(f"{error} Repair or remove the file.") from error
            finally:
                pool.shutdown(cancel_futures=True)

    def _converted(
        self, table: Table, folder: Path, encoding: str, names: tuple[str, ...]
    ) -> list[Copy]:
        takes_protocol = with_option("pickle_protocol").intersection(names)
        result = convert(
            table,
            folder / encoding,
            formats=names,
            size=self.size,
            fit=self.settings.fit,
            mode=self.settings.mode,
            encoding=encoding,
            keep_order=True,
            pickle_protocol=self.settings.pickle_protocol if takes_protocol else None,
        )
        return [
            replace(
                stored_copy(Manifest.read(Path(path)), f"{encoding}/{name}"),
                encoding=encoding,
                conversion_seconds=result.seconds * result.shares[name],
            )
            for name, path in result.datasets.items()
        ]

    def _control(self, planned: Copy, table: Table, folder: Path) -> Copy:
        loose = replace(table, root=folder / f"loose-{planned.encoding}", mean_bytes=None)

        def keep(name: str, index: int, data: bytes) -> None:
            path = Path(loose.path(name, index))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)

        checksums = self._expected(table, planned.encoding, keep)
        fields = {n: replace(field, resize=None) for n, field in self.fields.items()}
        return _loose(planned, loose, fields, checksums)


def _copy_files(table: Table, root: Path) -> Table:
    """Files go into as many folders as they came from, under plain names of the run's own."""
    paths = {}
    for name in table.paths:
        sources = [table.path(name, index) for index in range(len(table))]
        parents = {path: n for n, path in enumerate(sorted({*map(os.path.dirname, sources)}))}
        for number in parents.values():
            (root / name / str(number)).mkdir(parents=True)
        targets = [f"{name}/{parents[os.path.dirname(path)]}/{n}" for n, path in enumerate(sources)]
        for source, target in sorted(zip(sources, targets, strict=True)):
            shutil.copyfile(source, root / target)
        paths[name] = Strings.of(targets)
    return replace(table, root=root, paths=paths)


def _loose(planned: Copy, table: Table, fields: Fields, checksums: Array) -> Copy:
    files = [os.stat(table.path(n, i)) for n in table.paths for i in range(len(table))]
    mean = sum(status.st_size for status in files) / len(table)
    return replace(
        planned,
        folder=table.root.name,
        checksums=checksums,
        bytes_on_disk=sum(max(status.st_size, status.st_blocks * 512) for status in files),
        sample_bytes=mean,
        table=replace(table, mean_bytes=mean),
        fields=fields,
    )
