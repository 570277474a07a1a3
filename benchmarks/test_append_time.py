"""The time of an append, against the size of the dataset that it adds to."""

from functools import partial
from itertools import count
from time import perf_counter

import numpy as np
import pytest

import fmtbench

NEW = 10_000
PIXELS = np.random.default_rng(0).integers(0, 256, (64, 32, 32, 3), dtype=np.uint8)


class Thumbnails:
    """They need no decoding, so whatever the earlier samples cost shows as much as it can."""

    def __init__(self, batch, size):
        self.keys = [f"class{n % 100:02d}/batch{batch}-{n:07d}.jpg" for n in range(size)]

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        return PIXELS[index % len(PIXELS)], index % 100


@pytest.mark.scale
def test_appending_does_not_depend_on_the_earlier_samples(alternate, target, tmp_path):
    batches = count()

    def milliseconds(out, size):
        source, start = Thumbnails(next(batches), size), perf_counter()
        assert fmtbench.convert(source, out, formats="hdf5", append=True).count == size
        return 1000 * (perf_counter() - start)

    sizes = {"large": 200_000, "small": 2_000}
    for name, size in sizes.items():
        milliseconds(tmp_path / name, size)
    times = alternate({name: partial(milliseconds, tmp_path / name, NEW) for name in sizes})
    target("ms onto 200,000 samples over 2,000", times["large"], times["small"], at_most=1.5)
