"""The data that benchmarks read, and how they time it."""

import shutil
import tomllib
from pathlib import Path
from time import perf_counter

import fmtbench
from fmtbench.sources.synthetic import Recipe, generate

DATASETS = Path(__file__).parents[1] / "datasets"
GENERATED = DATASETS / "generated"
# The source of each workload, how it is converted, and the size that the loader resizes to.
WORKLOADS = {
    "W1": ("thumbnails", {"size": 64}, None),
    "W2": ("thumbnails", {"size": 64, "encoding": "jpeg"}, None),
    "W3": ("photographs", {}, 224),
}


def source(name):
    folder, unfinished = GENERATED / name, GENERATED / f"{name}.unfinished"
    if not folder.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        generate(Recipe(**tomllib.loads((DATASETS / "recipes.toml").read_text())[name]), unfinished)
        unfinished.rename(folder)
    return folder


def converted(workload, name):
    images, settings, _ = WORKLOADS[workload]
    if not (GENERATED / workload / name).exists():
        fmtbench.convert(source(images), GENERATED / workload, overwrite=True, **settings)
    return GENERATED / workload / name


def epoch_rate(loader):
    """Samples a second over a whole epoch, with the start and the end of its workers."""
    start = perf_counter()
    count = sum(len(batch["index"]) for batch in loader)
    return count / (perf_counter() - start)
