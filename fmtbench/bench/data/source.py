"""Making the data that a run measures: a copy of the source, its conversions, and controls."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from time import thread_time
from typing import Any

import numpy as np

from fmtbench.bench.data.copies import Copy, Data, stored_copy
from fmtbench.bench.data.loose import copy_files, loose_copy
from fmtbench.bench.data.mirror import Mirror, files_of, in_order_of, is_listed
from fmtbench.bench.data.plan import AS_IT_IS, Outline, plan_copies, sizes_to_store
from fmtbench.bench.job.job import image_name
from fmtbench.bench.results.file import Variant
from fmtbench.bench.settings import RunSettings
from fmtbench.conversion.convert import convert
from fmtbench.conversion.prepare import BadSampleError, prepare
from fmtbench.conversion.settings import Settings
from fmtbench.core.columns import Array, checksum, spread
from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.manifest import Manifest
from fmtbench.core.resources import usable_cores
from fmtbench.core.schema import BANDS, Fields, Resize
from fmtbench.dataset.opening import read_source
from fmtbench.formats import FOLDER, FORMATS, with_option
from fmtbench.images import codec
from fmtbench.images.geometry import fitted
from fmtbench.sources.options import SourceOptions
from fmtbench.sources.samples.fields import fields_of
from fmtbench.sources.samples.table import Table

# Unless --limit says otherwise, a larger source is sampled.
MOST_SAMPLES = 40_000
MOST_BYTES = 2_000_000_000
_LEAST_SAMPLES = 512
# Under a transform the images are large, and decoding all for every reader would double the run.
MOST_CHECKED, _LEAST_CHECKED, _CHECKED_BYTES = 256, 32, 150_000_000

Say = Callable[[str], None]


class SourceData:
    """The part of a source that is measured, and how it will be stored."""

    def __init__(
        self, whole: Table, settings: RunSettings, side: int | None = None, split: str = ""
    ) -> None:
        """`side` is that which the transform delivers. `split` leads from the source to `whole`."""
        self._split = split
        self.settings, self.whole, self.notes = settings, whole, list[str]()
        size = settings.delivered_size
        self.size = size and str(Resize.of(size))
        self.fields = self._fields_at(None)
        if any(field.shape is None and field.kind == "array" for field in self.fields.values()):
            raise UsageError(f"The arrays of {whole.name} differ in shape, so they do not batch.")
        image, few = image_name(self.fields), spread(len(whole), 64)
        seen = whole.peek(image, few) if image and settings.transform else []
        self._shapes = [shape[:2] for shape, _ in seen] or [(1, 1)]
        sizes = sizes_to_store(settings, side, median(map(min, self._shapes)))
        self.planned = plan_copies(settings, sizes, self._small_encoding())
        self.decoded_bytes = self._raw_bytes(None)
        raw = [self._raw_bytes(copy.size) for copy in self.planned if copy.encoding == "raw"]
        most = min(MOST_SAMPLES, int(MOST_BYTES / max(whole.stored_bytes(), *raw, 1)))
        if settings.transform:
            # Each way of storing decodes the whole sample again.
            most = min(most, max(_LEAST_SAMPLES, int(MOST_BYTES / self.decoded_bytes)))
        self.count = min(len(whole), settings.limit or most)

    def _resize(self, size: str | None) -> Resize | None:
        size = size or self.size
        return Resize.of(size, self.settings.fitting) if size else None

    def _fields_at(self, size: str | None) -> Fields:
        return fields_of(self.whole, self.settings.mode, self._resize(size))

    def _raw_bytes(self, size: str | None) -> int:
        """Of a decoded sample, on average."""
        if not self.settings.transform:
            return sum(field.nbytes for field in self.fields.values())
        resize = self._resize(size)
        shapes = (fitted(resize, *shape).size if resize else shape for shape in self._shapes)
        pixels = round(fmean(map(math.prod, shapes)))
        return sum(
            replace(field, shape=(pixels, *field.channels)).nbytes
            if field.picture
            else field.nbytes
            for field in self.fields.values()
        )

    def _small_encoding(self) -> str | None:
        image = next((field for field in self.fields.values() if field.kind == "image"), None)
        if image is None or image.mode == BANDS:
            return None
        lossy = False
        with suppress(OSError), open(self.whole.path(image.name, 0), "rb") as file:
            lossy = file.read(2) == b"\xff\xd8" and image.dtype == "uint8"
        return "jpeg" if lossy else "png"

    def outline(self) -> Outline:
        few = self.whole.take(spread(len(self.whole), 8))
        times = []
        for index in range(len(few)):
            start = thread_time()
            with suppress(BadSampleError):
                prepare(few, index, self.fields, self._stored(AS_IT_IS, self.fields))
            times.append(thread_time() - start)
        sizes = (self.whole.stored_bytes(), self._raw_bytes)
        return Outline.of_source(self.count, self.planned, *sizes, median(times))

    def build(self, folder: Path, say: Say) -> Data:
        say(f"Copying {self.count:,} samples")
        # Shuffled here and stored in that order, so that loose files lie as mixed as the shards.
        chosen = np.random.default_rng(0).permutation(len(self.whole))[: self.count]
        original = self.whole.take(chosen)
        checked = np.arange(self.count)
        if self.settings.transform and len(self.planned) > 1:
            checked = spread(self.count, checked_of(self.decoded_bytes))

        def checksums(table: Table, variant: Variant) -> Array:
            found = np.zeros(self.count, np.uint32)
            found[checked] = self._expected(table.take(checked), variant)
            return found

        # From the source itself, so that a bad file is named where it really is.
        expected = {AS_IT_IS: checksums(original, AS_IT_IS)}
        loose = [copy for copy in self.planned[1:] if copy.format == FOLDER and not copy.control]
        first, theirs = self.planned[0], bool(self.settings.baseline)
        with self._naming_bad_files(original):
            if theirs and is_listed(self.whole, self.settings):
                mirror = self._excerpt(chosen, folder / FOLDER)
                first, table = mirror.as_copy(first, folder), self._table_of(mirror, original)
            else:
                table = copy_files(original, folder / FOLDER, keep_names=theirs)
        copies, controls = [loose_copy(first, table, self.fields, expected[AS_IT_IS])], []
        for control in (copy for copy in self.planned if copy.control):
            say("Writing the controls")
            controls.append(self._control(control, table, folder))
            expected[control.variant] = controls[-1].checksums
        stored = (copy for copy in self.planned if copy.format != FOLDER)
        for variant, alike in groupby(stored, lambda copy: copy.variant):
            planned = [*alike]
            names = ", ".join(copy.format for copy in planned)
            say(f"Converting to {names} ({variant.name})")
            if variant not in expected:
                same = variant.encoding != "jpeg" and variant.size is None
                expected[variant] = expected[AS_IT_IS] if same else checksums(table, variant)
            with self._naming_bad_files(original):
                converted = [*self._converted(table, folder, planned)]
            copies += [replace(copy, checksums=expected[variant]) for copy in converted]
        for planned_copy in loose:
            say(f"Converting to folder ({planned_copy.variant.name})")
            try:
                copies.append(self._folder_copy(planned_copy, chosen, checked, folder))
            except (SourceError, UsageError) as error:
                self.notes.append(f"The format folder could not be measured. {error}")
        if len(checked) < self.count:
            copies = [replace(copy, checked=checked) for copy in copies]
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

    def _excerpt(self, chosen: Array, top: Path) -> Mirror:
        others = self.whole.take(np.setdiff1d(np.arange(len(self.whole)), chosen))
        kept = files_of(self.whole.take(chosen))
        return Mirror.of(self.settings).excerpt(kept, {*files_of(others)} - {*kept}, top)

    def _table_of(self, mirror: Mirror, like: Table) -> Table:
        """Read afresh, since its lists and boxes are what the user's code will find."""
        assert mirror.top is not None
        path = os.path.normpath(os.path.join(mirror.source, self._split))
        options: dict[str, Any] = {"classes": like.classes or None} | mirror.options
        reading = read_source([path], SourceOptions(**options, lenient=True), search=False)
        table = reading.splits[reading.main]
        assert isinstance(table, Table)
        return in_order_of(table, like, mirror.top)

    def _folder_copy(self, planned: Copy, chosen: Array, checked: Array, folder: Path) -> Copy:
        variant = planned.variant._replace(size=planned.size or self.size)
        with TemporaryDirectory(dir=folder.parent) as work:
            out, plain = folder / f"copy-{_folder_name(variant)}", Path(work, FOLDER)
            fit = self.settings.fitting
            mirror, seconds = self._excerpt(chosen, plain).converted(out, variant, fit)
        table, found = (
            self._table_of(mirror, self.whole.take(chosen)),
            np.zeros(self.count, np.uint32),
        )
        fields = fields_of(table, self.settings.mode, self._resize(None))
        found[checked] = self._expected(table.take(checked), AS_IT_IS, fields=fields)
        return loose_copy(mirror.as_copy(planned, folder, seconds), table, fields, found)

    @contextmanager
    def _naming_bad_files(self, original: Table) -> Iterator[None]:
        """For a sample that was not checked: the user's own file, and not the run's copy of it."""
        try:
            yield
        except (SourceError, OSError):
            self._expected(original, AS_IT_IS)
            raise

    def _stored(self, variant: Variant, fields: Fields) -> Fields:
        settings = Settings(FORMATS, None, variant.encoding, self.settings.mode, True, 0, None)
        return {name: replace(settings.stored(f), shape=None) for name, f in fields.items()}

    def _expected(
        self,
        table: Table,
        variant: Variant,
        keep: Callable[[str, int, bytes], None] | None = None,
        fields: Fields | None = None,
    ) -> Array:
        """Checksums by a route that shares no reader with the trials: file by file, with Pillow."""
        fields = fields or (self._fields_at(variant.size) if variant.size else self.fields)
        stored = self._stored(variant, fields)

        def one(index: int) -> int:
            values = prepare(table, index, fields, stored, variant.quality).values
            for name in table.paths if keep else ():
                assert keep is not None
                keep(name, index, values[name])
            decoded = {
                n: codec.decode(values[n], f, fast=False) for n, f in stored.items() if not f.listed
            }
            return checksum(*(values | decoded).values())

        with ThreadPoolExecutor(usable_cores()) as pool:
            try:
                return np.fromiter(pool.map(one, range(len(table))), np.uint32)
            except BadSampleError as error:
                raise SourceError(f"{error} Repair or remove the file.") from error
            finally:
                pool.shutdown(cancel_futures=True)

    def _converted(self, table: Table, folder: Path, planned: list[Copy]) -> Iterator[Copy]:
        variant, names = planned[0].variant, [copy.format for copy in planned]
        takes_protocol = with_option("pickle_protocol").intersection(names)
        result = convert(
            table,
            folder / _folder_name(variant),
            formats=names,
            size=variant.size or self.size,
            fit=self.settings.fitting,
            mode=self.settings.mode,
            encoding=variant.encoding,
            quality=variant.quality,
            keep_order=True,
            pickle_protocol=self.settings.pickle_protocol if takes_protocol else None,
        )
        for copy in planned:
            manifest = Manifest.read(Path(result.datasets[copy.format]))
            yield replace(
                stored_copy(manifest, folder, f"{_folder_name(variant)}/{copy.format}"),
                **variant._asdict(),
                extra=copy.extra,
                conversion_seconds=result.seconds * result.shares[copy.format],
            )

    def _control(self, planned: Copy, table: Table, folder: Path) -> Copy:
        root = folder / f"loose-{_folder_name(planned.variant)}"
        loose = replace(table.as_stored(self._fields_at(planned.size)), root=root, mean_bytes=None)

        def keep(name: str, index: int, data: bytes) -> None:
            path = Path(loose.path(name, index))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)

        checksums = self._expected(table, planned.variant, keep)
        fields = {n: replace(field, resize=None) for n, field in self.fields.items()}
        return loose_copy(planned, loose, fields, checksums)


def checked_of(decoded_bytes: float) -> int:
    return min(MOST_CHECKED, max(_LEAST_CHECKED, int(_CHECKED_BYTES / max(1, decoded_bytes))))


def _folder_name(variant: Variant) -> str:
    return "-".join(map(str, filter(None, variant)))
