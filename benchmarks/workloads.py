"""The data that benchmarks read, and how they time it."""

import mmap
import os
import shutil
import tomllib
from pathlib import Path
from time import perf_counter

import numpy as np
from photographs import photographs
from PIL import Image

import fmtbench
from fmtbench.sources.synthetic import Recipe, generate

DATASETS = Path(__file__).parents[1] / "datasets"
# A rehearsal divides each count by this, and keeps its data apart.
DIVISOR = int(os.environ.get("FMTBENCH_DIVISOR", 1))
GENERATED = DATASETS / "generated" / (f"divided-by-{DIVISOR}" if DIVISOR > 1 else "")
# The source of each workload, how it is converted, and the size that the loader resizes to.
WORKLOADS = {
    "W1": ("thumbnails", {"size": 64}, None),
    "W2": ("thumbnails", {"size": 64, "encoding": "jpeg"}, None),
    "W3": ("photographs", {}, 224),
}
STORED = WORKLOADS | {"W5": ("squares", {"size": 256}, None)}


def _recipe(count, **rest):
    return Recipe(count=count // DIVISOR, **rest)


def made_once(name, make):
    folder, unfinished = GENERATED / name, GENERATED / f"{name}.unfinished"
    if not folder.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        make(unfinished)
        unfinished.rename(folder)
    return folder


def source(name):
    def make(folder):
        recipes = tomllib.loads((DATASETS / "recipes.toml").read_text())[name]
        if isinstance(recipes, dict):
            generate(_recipe(**recipes), folder)
        for number, recipe in enumerate(recipes if isinstance(recipes, list) else ()):
            generate(_recipe(**recipe), folder / str(number))

    real = {"real": real_photographs, "real-squares": real_squares}
    return real[name]() if name in real else made_once(name, make)


def real_photographs():
    return made_once("real", lambda folder: photographs(folder, 3072))


def from_real(name, suffix, change):
    """A folder with what `change` makes of each real photograph."""

    def make(folder):
        for path in real_photographs().glob("*/*.jpg"):
            (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            target = folder / path.parent.name / (path.stem + suffix)
            change(Image.open(path)).save(target, quality=96, subsampling=0)

    return made_once(name, make)


def real_squares():
    return from_real("real-squares", ".jpg", lambda image: image.resize((256, 256)))


def converted(workload, name):
    images, settings, _ = STORED[workload]
    if not (GENERATED / workload / name).exists():
        fmtbench.convert(
            source(images), GENERATED / workload, formats=name, resume=True, **settings
        )
    return GENERATED / workload / name


def bare_gather(path, sample_bytes=64 * 64 * 3):
    """One fancy index for each batch into one mapped file, on one core, and nothing else."""
    with open(path, "rb") as file:
        pixels = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, sample_bytes)
    total, rng = len(pixels) // sample_bytes, np.random.default_rng(0)

    def rate():
        start = perf_counter()
        offsets = rng.permutation(total) * sample_bytes
        count = sum(len(windows[offsets[at : at + 128]]) for at in range(0, total, 128))
        return count / (perf_counter() - start)

    return rate


def epoch_rate(loader):
    """Samples a second over a whole epoch, with the start and the end of its workers."""
    start = perf_counter()
    count = sum(len(batch["index"]) for batch in loader)
    return count / (perf_counter() - start)
