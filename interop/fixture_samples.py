"""The samples that the make_*_fixture.py scripts write, and the zip that they go into."""

import shutil
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"


def sample(number):
    return {
        "image": (np.arange(6 * 8 * 3).reshape(6, 8, 3) + number).astype(np.uint8),
        "label": number % 3,
        "box": np.arange(4, dtype=np.float32) / 4 + number,
        # Integers of every width, which both formats pack.
        "ids": np.array([number, -1, 300, -70_000, 2**40]),
    }


def publish(folder, name):
    shutil.make_archive(FIXTURES / name, "zip", folder)
