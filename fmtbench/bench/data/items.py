"""Looking at the user's own Dataset. All of this runs their code, and so in a fresh process."""

import gc
import math
import os
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from fmtbench.bench.data.mirror import Mirror, files_of
from fmtbench.bench.job.fidelity import fidelity_of, range_of
from fmtbench.bench.job.job import Job, picture_in
from fmtbench.bench.results.file import Fidelity
from fmtbench.compat.profile import profile
from fmtbench.core.columns import spread
from fmtbench.core.errors import UnsupportedError, UsageError
from fmtbench.core.randomness import seeded_globals
from fmtbench.storage import pagecache

_PROFILED, _COMPARED = 49, 64


def dataset_at(job: Job, path: str | Path) -> Any:
    assert job.dataset is not None
    dataset = job.dataset.load()(str(path))
    if isinstance(dataset, data.DataLoader):
        raise UsageError("it returns a loader. Return its dataset, or give it as --baseline")
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")) or isinstance(
        dataset, data.IterableDataset
    ):
        raise UsageError(
            f"it must return a Dataset with __len__ and __getitem__, not {type(dataset).__name__}"
        )
    if not len(dataset):
        raise UsageError(f"its Dataset over {path} has no samples")
    return dataset


class Survey(NamedTuple):
    job: Job
    copy: Mirror


def surveyed(asked: Survey) -> tuple[int, dict[str, float]]:
    """Its length over a copy, and the seconds of a sample by what they go into."""
    job, copy = asked
    assert job.dataset is not None and copy.top is not None
    torch.set_num_threads(1)  # As in a worker.
    with job.dataset.blamed():
        dataset = dataset_at(job, copy.source)
        with suppress(UnsupportedError):
            pagecache.evict(pagecache.files_under(copy.top))
        return len(dataset), profile(dataset, spread(len(dataset), _PROFILED).tolist())._asdict()


class Comparison(NamedTuple):
    job: Job
    # Three copies of the same few samples, which it overwrites. The last begins as the first.
    original: Mirror
    smaller: Mirror
    restored: Mirror


def compared(asked: Comparison) -> tuple[Fidelity | None, bool]:
    """What the smaller copy loses, and whether the Dataset keeps as much of each picture there.

    One seed takes another crop of a smaller picture. So that is enlarged again to be compared, and
    what is kept is judged on ramps from dark to light, by the spread of what is delivered.
    """
    job, *copies = asked
    assert job.dataset is not None
    files = zip(*map(_own_files, copies), strict=True)
    photographs, shrinking = [each for each in files if _is_photograph(each[0])], [1.0]
    for _, smaller, restored in photographs:
        with Image.open(smaller) as small, Image.open(restored) as large:
            enlarged = small.resize(large.size, Image.Resampling.BICUBIC)
            shrinking.append(large.width / small.width)
        _overwrite(restored, enlarged)
    with job.dataset.blamed():
        crops, again, *others = (_crops(job, copy) for copy in (copies[0], *copies))
        for path in (path for each in photographs for path in each[:2]):
            with Image.open(path) as image:
                ramp = np.linspace(32, 112, image.height)[:, None] + np.linspace(
                    32, 112, image.width
                )
            _overwrite(path, Image.fromarray(ramp.astype(np.uint8)).convert(image.mode))
        large_ramps, small_ramps = (_crops(job, copy) for copy in copies[:2])
    if not crops:
        return None, False
    repeats = all(map(torch.equal, crops, again))
    if repeats and photographs and all(map(torch.equal, crops, large_ramps)):
        raise UsageError("Your Dataset does not read its images from the path that it is given.")
    spreads = [median(float(each[0].std()) for each in r) for r in (large_ramps, small_ramps)]
    same_shapes = [each.shape for each in large_ramps] == [each.shape for each in small_ramps]
    keeps_view = same_shapes and spreads[1] <= max(1.05, math.sqrt(median(shrinking))) * spreads[0]
    ways = [[*each] for each in zip(*others, strict=True)]
    return fidelity_of(crops, ways, *range_of(crops + large_ramps)) if repeats else None, keeps_view


def _own_files(copy: Mirror) -> list[str]:
    """Never the user's, to which a list or a link in the copy might still lead."""
    files, top = files_of(copy.pictures()), os.path.realpath(str(copy.top))
    if not all(Path(os.path.realpath(file)).is_relative_to(top) for file in files):
        raise UsageError("A copy of the source still names the source's own images.")
    return files


def _is_photograph(path: str) -> bool:
    """As against a mask, whose values must stay."""
    with Image.open(path) as image:
        return image.format == "JPEG" or (image.mode in ("RGB", "L") and not image.getcolors(32))


def _overwrite(path: str, image: Image.Image) -> None:
    """Pillow and OpenCV tell a file's type by its content."""
    with Image.open(path) as old:
        exif = old.getexif()
    os.unlink(path)
    image.convert("L" if image.mode == "L" else "RGB").save(
        path, "PNG", compress_level=0, exif=exif
    )


def _crops(job: Job, copy: Mirror) -> list[torch.Tensor]:
    """One seed gives one crop."""
    with seeded_globals(np.random.default_rng(0)):
        dataset = dataset_at(job, copy.source)
    # Albumentations keeps a generator in each pipeline, wherever that is held.
    kinds = ("albumentations.core.composition",)
    pipelines = [each for each in gc.get_objects() if type(each).__module__ in kinds]
    crops = []
    for index in spread(len(dataset), _COMPARED).tolist():
        for pipeline in (each for each in pipelines if hasattr(each, "set_random_seed")):
            pipeline.set_random_seed(index)
        with seeded_globals(np.random.default_rng(index)):
            crops.append(picture_in(dataset[index]))
    return [crop for crop in crops if crop is not None]
