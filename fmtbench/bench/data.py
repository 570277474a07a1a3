"""Making the data that a run measures: a copy of the source, its conversions, and controls."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from fmtbench.bench.check import checksum, checksums_of
from fmtbench.bench.scratch import require_space
from fmtbench.bench.settings import RunSettings
from fmtbench.bench.subjects import Data, Subject
from fmtbench.conversion.convert import convert
from fmtbench.conversion.prepare import BadSampleError, prepare
from fmtbench.conversion.settings import Settings
from fmtbench.core.columns import Array
from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.core.processes import usable_cores
from fmtbench.core.schema import Fields, Resize
from fmtbench.core.strings import Strings
from fmtbench.dataset.stored import ConvertedDataset
from fmtbench.formats import FOLDER, FORMATS
from fmtbench.images import codec
from fmtbench.loading.loader import Loader
from fmtbench.sources.fields import fields_of
from fmtbench.sources.table import Table
from fmtbench.storage.files import read_whole

# Unless --limit says otherwise, a larger source is sampled.
MOST_SAMPLES = 40_000
MOST_BYTES = 2_000_000_000
# For images of several sizes, when no size is given.
FALLBACK_SIZE = 224

Say = Callable[[str], None]


class SourceData:
    """The part of a source that is measured, and how it will be stored."""

    def __init__(self, whole: Table, settings: RunSettings) -> None:
        self.settings, self.whole, self.notes = settings, whole, list[str]()
        self.resize = None if settings.size is None else Resize.of(settings.size, settings.fit)
        self.encodings = settings.encodings or ("raw" if self.resize else "original",)
        self.fields = fields_of(whole, settings.mode, self.resize)
        if not self.resize and any(f.picture and f.shape is None for f in self.fields.values()):
            self.resize = Resize.of(FALLBACK_SIZE, settings.fit)
            self.fields = fields_of(whole, settings.mode, self.resize)
            self.notes.append(f"The images differ in size, so they are resized to {self.resize}.")
        self.formats = tuple(name for name in settings.formats or FORMATS if name != FOLDER)
        self.decoded_bytes = sum(field.nbytes for field in self.fields.values())
        largest = max(whole.stored_bytes(), self.decoded_bytes * ("raw" in self.encodings), 1)
        self.count = min(len(whole), settings.limit or min(MOST_SAMPLES, int(MOST_BYTES / largest)))

    def build(self, folder: Path, say: Say) -> Data:
        require_space(folder.parent, self.count * self.whole.stored_bytes())
        say(f"Copying {self.count:,} samples")
        # In the order that `convert` would store them, so that an index means one sample in all.
        chosen = np.random.default_rng(0).permutation(len(self.whole))[: self.count]
        original = self.whole.take(chosen)
        # From the source itself, so that a bad file is named where it really is.
        expected = {"original": self._expected(original, "original")}
        table = _copy(original, folder / FOLDER)
        subjects = [_loose("original", table, self.fields, expected["original"])]
        for encoding in self.encodings if self.formats else ():
            say(f"Converting to {', '.join(self.formats)} ({encoding})")
            lossy = encoding == "jpeg"
            checksums = self._expected(table, encoding) if lossy else expected["original"]
            subjects += self._converted(table, folder, encoding, checksums)
        if self.formats and "library" in self.settings.readers:
            say("Writing the controls")
            subjects += self._controls(table, folder)
        return Data(
            folder,
            subjects,
            self.count,
            len(self.whole),
            len(table.classes),
            self.decoded_bytes,
            next(iter(self.fields.values())).shape,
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
            return checksum(codec.decode(values[n], f, fast=False) for n, f in stored.items())

        with ThreadPoolExecutor(usable_cores()) as pool:
            try:
                return np.fromiter(pool.map(one, range(len(table))), np.uint32)
            except BadSampleError as error:
                raise SourceError(f"{error} Repair or remove the file.") from error
            finally:
                pool.shutdown(cancel_futures=True)

    def _converted(self, table: Table, folder: Path, encoding: str, sums: Array) -> list[Subject]:
        result = convert(
            table,
            folder / encoding,
            formats=self.formats,
            size=str(self.resize) if self.resize else None,
            fit=self.settings.fit,
            mode=self.settings.mode,
            encoding=encoding,
            keep_order=True,
        )
        return [
            replace(
                _stored_subject(path, f"{encoding}/{name}", sums),
                encoding=encoding,
                conversion_seconds=result.seconds * result.shares[name],
            )
            for name, path in result.datasets.items()
        ]

    def _controls(self, table: Table, folder: Path) -> list[Subject]:
        """Loose files, resized and then re-encoded, to tell those gains from a format's."""
        steps = {e: "encoding" for e in self.encodings if e != "original"}
        image = next((field for field in self.fields.values() if field.kind == "image"), None)
        if steps and image and self.resize:
            source_type = codec.suffix_of(read_whole(table.path(image.name, 0)))
            lossy = source_type == "jpg" and image.dtype == "uint8"
            steps["jpeg" if lossy else "png"] = "resizing"
        return [self._control(table, folder, encoding, step) for encoding, step in steps.items()]

    def _control(self, table: Table, folder: Path, encoding: str, step: str) -> Subject:
        copy = replace(table, root=folder / f"loose-{encoding}", mean_bytes=None)

        def keep(name: str, index: int, data: bytes) -> None:
            path = Path(copy.path(name, index))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)

        checksums = self._expected(table, encoding, keep)
        fields = {n: replace(field, resize=None) for n, field in self.fields.items()}
        return replace(_loose(encoding, copy, fields, checksums), control=step)


def _copy(table: Table, root: Path) -> Table:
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


def _loose(encoding: str, table: Table, fields: Fields, checksums: Array) -> Subject:
    files = [os.stat(table.path(n, i)) for n in table.paths for i in range(len(table))]
    mean = sum(status.st_size for status in files) / len(table)
    return Subject(
        FOLDER,
        encoding,
        table.root.name,
        checksums,
        bytes_on_disk=sum(max(status.st_size, status.st_blocks * 512) for status in files),
        sample_bytes=mean,
        table=replace(table, mean_bytes=mean),
        fields=fields,
    )


def _stored_subject(path: Path, folder: str, checksums: Array) -> Subject:
    manifest = Manifest.read(path)
    encoding = next(iter(manifest.fields.values())).encoding
    sample_bytes = manifest.payload / manifest.count
    return Subject(manifest.format, encoding, folder, checksums, manifest.size, sample_bytes)


def existing_data(paths: list[Path], settings: RunSettings) -> Data:
    """Datasets that were converted before, measured where they are."""
    datasets = [ConvertedDataset(path, "library", {}) for path in paths]
    datasets = [d for d in datasets if d.format in (settings.formats or FORMATS)]
    if not datasets:
        raise UsageError(f"{settings.source} holds none of: {', '.join(settings.formats)}.")
    first = datasets[0]
    if any(dataset.fingerprint != first.fingerprint for dataset in datasets):
        raise UsageError(
            f"The datasets in {settings.source} hold different samples, so they cannot be "
            "compared. Convert them together, or choose among them with --format."
        )
    if settings.encodings or settings.limit:
        raise UsageError("--encoding and --limit apply to a source, and this is already converted.")
    notes = ["The data was already converted, so there is no plain folder to compare with."]
    size = settings.size
    if size is None and any(f.picture and f.shape is None for f in first.fields.values()):
        size = str(FALLBACK_SIZE)
        notes.append(f"The images differ in size, so they are resized to {Resize.of(size)}.")
    checksums = []
    with first:
        for batch in Loader(first, shuffle=False, size=size, device="cpu"):
            checksums.append(checksums_of(batch, first.fields))
    sample = [batch[name][0] for name in first.fields]
    is_image = next(iter(first.fields.values())).kind == "image"
    shape = (sample[0].permute(1, 2, 0) if is_image else sample[0]).shape
    return Data(
        first.path.parent,
        [_stored_subject(d.path, d.path.name, np.concatenate(checksums)) for d in datasets],
        len(first),
        len(first),
        len(first.classes),
        sum(value.nbytes for value in sample),
        tuple(shape),
        size,
        tuple(notes),
    )
