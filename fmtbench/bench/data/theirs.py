"""The data for the user's own Dataset: a copy of the source, and smaller ones like it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from time import thread_time
from typing import Any

import numpy as np
from PIL import Image

from fmtbench.bench.data.copies import Copy, Data
from fmtbench.bench.data.items import Comparison, Survey, compared, surveyed
from fmtbench.bench.data.loose import sizes_of
from fmtbench.bench.data.mirror import Mirror, files_of
from fmtbench.bench.data.plan import AS_IT_IS, Outline, sizes_to_store, unmade
from fmtbench.bench.data.source import MOST_BYTES, Say
from fmtbench.bench.job.job import Job
from fmtbench.bench.results.file import Fidelity, Variant, VariantInfo
from fmtbench.bench.settings import ORIGINAL, RunSettings
from fmtbench.core.columns import spread
from fmtbench.core.errors import Error, UsageError
from fmtbench.formats import FOLDER
from fmtbench.images.codec import JPEG_QUALITY
from fmtbench.sources.samples.table import Table

_LEAST_SAMPLES, _MOST_SAMPLES = 512, 10_000
# The samples on which a smaller copy is compared with its source.
_COMPARED = 64
# Calls a function with one argument in a fresh process, as the user's code must be.
Apart = Callable[[Callable[[Any], Any], Any], Any]


class TheirData:
    def __init__(self, settings: RunSettings, job: Job, apart: Apart) -> None:
        self._apart = apart
        self._settings, self._job, self._notes = settings, job, list[str]()
        self._pictures = pictures = Mirror.of(settings).pictures()
        few = files_of(pictures.take(spread(len(pictures), 16)))
        found = [*filter(None, map(_looked_at, few))] or [("", (1, 1), 0.0)]
        kinds, sizes, seconds = zip(*found, strict=True)
        self._shorter, pixels = median(map(min, sizes)), fmean(w * h for w, h in sizes)
        most = max(_LEAST_SAMPLES, min(_MOST_SAMPLES, int(MOST_BYTES / (3 * pixels))))
        self._whole, self._decoded_bytes = job.length or 1, round(3 * pixels)

        def raw_bytes(size: str | None) -> float:
            shrunk = int(size) / self._shorter if size and size.isdigit() else 1
            return self._decoded_bytes * min(1, shrunk) ** 2

        copies = [unmade(FOLDER, v) for v in (AS_IT_IS, *self._variants("JPEG" in kinds))]
        count, stored = min(self._whole, settings.limit or most), pictures.stored_bytes()
        self.outline = Outline.of_source(count, copies, stored, raw_bytes, median(seconds))

    def _variants(self, of_jpeg: bool) -> Iterator[Variant]:
        settings = self._settings
        if "raw" in settings.encodings:
            raise UsageError("Your Dataset reads image files. Leave out --encoding raw.")
        usual = ["jpeg" if of_jpeg or settings.qualities else "png"]
        for size in sizes_to_store(settings, self._job.side, self._shorter):
            # At the full size, there is only something to try if it was asked for.
            for encoding in settings.encodings or usual * bool(size or settings.qualities):
                qualities = settings.qualities or (JPEG_QUALITY,) if encoding == "jpeg" else [None]
                if encoding != ORIGINAL:
                    yield from (Variant(encoding, size, quality) for quality in qualities)

    def build(self, folder: Path, say: Say) -> Data:
        count = self.outline.count
        say(f"Copying about {count:,} samples")
        kept = _share_of(self._pictures, count / self._whole)
        plain = Mirror.of(self._settings).excerpt(kept, [], folder / FOLDER)
        try:
            length, split = self._apart(surveyed, Survey(self._job, plain))
        except Error as error:
            if len(kept) == len(self._pictures):
                raise
            raise Error(
                f"{error} That was on a copy of some of the images, with the lists cut to match. "
                f"To copy them all, pass --limit {self._whole}."
            ) from error
        source, *planned = (replace(c, checksums=np.zeros(length)) for c in self.outline.copies)
        copies, variants = (
            [_measured(plain, source, folder)],
            [VariantInfo(AS_IT_IS, None, [], split)],
        )
        for copy in planned:
            say(f"Converting to folder ({copy.variant.name})")
            out = folder / copy.variant.name.replace(" ", "-")
            try:
                fidelity = self._fidelity(plain, copy.variant, folder.parent / "compared")
                smaller, seconds = plain.converted(out, copy.variant, self._settings.fitting)
                found, split = self._apart(surveyed, Survey(self._job, smaller))
                if found != length:
                    raise Error(f"Your Dataset has {found:,} samples there, and not {length:,}.")
            except Error as error:
                self._notes.append(f"No copy as {copy.variant.name} is offered. {error}")
            else:
                copies.append(_measured(smaller, copy, folder, seconds))
                variants.append(VariantInfo(copy.variant, fidelity, [], split))
        whole = max(length, self._whole)
        return Data(
            *(folder, copies, length, whole, 0, self._decoded_bytes, None),
            notes=tuple(self._notes),
            variants=variants,
        )

    def _fidelity(self, plain: Mirror, variant: Variant, work: Path) -> Fidelity | None:
        """On a few samples, in copies that can be changed."""
        pictures = plain.pictures()
        kept = _share_of(pictures, _COMPARED / min(self._whole, self.outline.count))
        try:
            few = plain.excerpt(kept, [], work / "few")
            smaller = few.converted(work / "smaller", variant, self._settings.fitting)[0]
            restored = few.excerpt(files_of(few.pictures()), [], work / "restored")
            fidelity, keeps_view = self._apart(
                compared, Comparison(self._job, few, smaller, restored)
            )
        finally:
            shutil.rmtree(work, ignore_errors=True)
        if not keeps_view and not any(self._settings.sizes):
            raise Error("What your Dataset keeps of an image depends on the image's size.")
        return fidelity if isinstance(fidelity, Fidelity) else None


def _looked_at(path: str) -> tuple[str | None, tuple[int, int], float] | None:
    """Its kind, its size, and the seconds to decode it."""
    start = thread_time()
    with suppress(OSError), Image.open(path) as image:
        image.load()
        return image.format, image.size, thread_time() - start
    return None


def _share_of(pictures: Table, share: float) -> list[str]:
    """Pictures of one name stay together, as an image and its mask do. No folder is left empty."""
    paths = files_of(pictures)
    stems = [os.path.splitext(os.path.basename(path))[0] for path in paths]
    ranks = dict(
        zip(
            names := sorted({*stems}), np.random.default_rng(0).permutation(len(names)), strict=True
        )
    )
    order = sorted(range(len(paths)), key=lambda row: ranks[stems[row]])
    wanted = order[: max(1, round(share * len(paths)))]
    firsts = {os.path.dirname(paths[row]): row for row in reversed(order)}
    return [
        paths[row] for row in {*wanted, *(firsts.values() if len(firsts) <= _MOST_SAMPLES else ())}
    ]


def _measured(mirror: Mirror, copy: Copy, data: Path, seconds: float | None = None) -> Copy:
    files = files_of(mirror.pictures())
    on_disk, total = sizes_of(files)
    # The lesser, since a Dataset may use some of the pictures, or each of them several times.
    each = total / max(len(files), len(copy.checksums))
    return replace(mirror.as_copy(copy, data, seconds), bytes_on_disk=on_disk, sample_bytes=each)
