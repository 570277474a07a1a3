"""Epochs whose results must never change. As a script, it prints fixtures/epochs-1.json."""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np

import fmtbench
from fmtbench import Reuse
from fmtbench import transforms as T

AUGMENT = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
SETTINGS = {
    "global": {"transform": AUGMENT},
    "block": {"transform": AUGMENT, "shuffle": "block", "reuse": Reuse(1, 90)},
    "reuse": {"transform": AUGMENT, "size": 36, "reuse": Reuse(3, 100)},
    "encoded reuse": {"transform": AUGMENT, "reuse": Reuse(2, "400kB", "encoded")},
    "pairs": {"size": 20, "shuffle": "block", "reuse": Reuse(2, 100), "pairs": fmtbench.Pairs()},
    "ranks": {"transform": [T.Resize(28, "shorter"), T.CenterCrop(25)], "rank": 1, "world_size": 3},
    "a function": {"transform": [lambda sample, rng: sample, *AUGMENT]},
}
KINDS = ("one shape", "several shapes", "png")


def convert(folder, kind):
    rng = np.random.default_rng(0)
    heights = [40] * 200 if kind == "one shape" else rng.integers(30, 60, 200)
    samples = [(rng.integers(0, 256, (h, 48, 3), np.uint8), n % 3) for n, h in enumerate(heights)]
    encoding = "png" if kind == "png" else "raw"
    fmtbench.convert(samples, folder, formats="hdf5", encoding=encoding, shards=2)
    return fmtbench.open(Path(folder) / "hdf5")


def loader(dataset, name, **more):
    return fmtbench.Loader(dataset, batch_size=16, seed=5, device="cpu", **SETTINGS[name], **more)


def digest(batch):
    return zlib.crc32(
        b"".join(batch[name].contiguous().numpy().tobytes() for name in sorted(batch))
    )


def record(dataset, name):
    """The second epoch, and the state after two of its batches."""
    batches, digests = loader(dataset, name), []
    batches.set_epoch(1)
    for batch in batches:
        digests.append(digest(batch))
        if len(digests) == 2:
            state = batches.state_dict()
    return {"digests": digests, "state": state}


if __name__ == "__main__":
    lines = []
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            dataset = convert(folder, kind)
            # How many PNG files fit in a size depends on zlib's version.
            for name in (n for n in SETTINGS if (kind, n) != ("png", "encoded reuse")):
                lines.append(f'"{kind}, {name}": {json.dumps(record(dataset, name))}')
    print("{\n" + ",\n".join(lines) + "\n}")
