import numpy as np
import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def samples():
    """Every kind of field, in more than one MindRecord page for each of three shards."""
    rng = np.random.default_rng(0)
    return [
        {
            "image": rng.integers(0, 256, (200, 180, 3), dtype=np.uint8),
            "mask": rng.integers(0, 4, (200, 180), dtype=np.uint8),
            "label": number - 5,
            "box": rng.random(4, dtype=np.float32),
            "ids": rng.integers(-(2**40), 2**40, 30),
            "small": np.int16(number),
            "weight": rng.random(),
        }
        for number in range(150)
    ]
