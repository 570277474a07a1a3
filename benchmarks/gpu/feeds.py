"""Real recipes over unconverted photographs, through each loader that is compared."""

import os
import warnings
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import recipes
import torch
from photographs import ORIGINALS, photographs
from torch.utils.data import RandomSampler
from workloads import GENERATED, made_once, source

import fmtbench
from fmtbench.storage import pagecache
from gpu import timing

CARRIED = Path(__file__).resolve().parents[2] / ".gpu-wheels" / "photographs"
RECIPES = {
    "crop, flip, normalise": recipes.flat,
    "timm's": recipes.timms,
    "multi-crop": lambda: recipes.multi_crop,
}
CORES = 2


def folder():
    """The one that was given, or that was carried, or that can be made here."""
    if given := os.environ.get("FMTBENCH_PHOTOGRAPHS"):
        return Path(given)
    if CARRIED.exists():
        return CARRIED
    if ORIGINALS.exists():
        return made_once("few-real", lambda root: photographs(root, 240))
    return source("photographs")


def are_generated():
    return folder().name == "photographs" and folder().is_relative_to(GENERATED)


def hold_to_few_cores():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    torch.set_num_threads(CORES)


def with_stage(device):
    """What to call the device, where a fall back to the CPU is a failure.

    A rehearsal gets the tests' stand-in, which runs the same kernel and decoder on the CPU.
    """
    warnings.filterwarnings("error", ".*(so the CPU does|nothing to leave)")
    if device.type == "cpu":
        from stand_in import as_gpu

        as_gpu(SimpleNamespace(setattr=setattr))
    return "cuda"


def loader(transform, size, count, **options):
    """A pass of `count` batches, which goes through the photographs as often as that takes."""
    dataset = fmtbench.ImageFolder(folder(), transform)
    sampler = RandomSampler(dataset, num_samples=count * size)
    return fmtbench.DataLoader(dataset, size, sampler=sampler, num_workers=CORES, **options)


def feeds(recipe, device, size):
    """What makes each loader's feed, by its name."""

    def ours(process_on):
        made = loader(RECIPES[recipe](), size, 1000, device=named, process_on=process_on)
        return timing.Feed(made, CORES, device)

    def dali():
        from gpu.dali import batches

        return timing.Feed(batches(recipe, folder(), size, CORES, device), CORES, device)

    pagecache.load(islice(pagecache.files_under(folder()), 20_000))
    named, with_dali = with_stage(device), find_spec("nvidia") and find_spec("nvidia.dali")
    return {
        "fmtbench, on the device": lambda: ours("device"),
        **({"DALI": dali} if with_dali else {}),
        "fmtbench, auto": lambda: ours("auto"),
        "torch": lambda: timing.torchs(folder(), device, size, RECIPES[recipe](), CORES),
    }
