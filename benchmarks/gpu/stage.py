"""Whether the device stage gives the right pixels, also under load, and keeps to its memory."""

import random
import shutil
from contextlib import closing

import numpy as np
import recipes
import torch

import fmtbench
from fmtbench import transforms as T
from fmtbench.images import jpeg
from fmtbench.loading import placement
from fmtbench.loading.device import synchronize
from fmtbench.transforms.cuda import decoder, driver
from gpu import feeds
from gpu.content import Checker
from gpu.part import attempt

MOST_BYTES = 10**9


def complete():
    assert decoder.is_installed(), "nvImageCodec is missing, so the CPU would decode"
    return {"result": f"the kernel has {len(driver.compiled((9, 0))):,} bytes for sm_90"}


def images_of(transform, size, count, **options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    with closing(feeds.loader(transform, size, count, **options)) as loader:
        for images, _ in loader:
            yield images if isinstance(images, list) else [images]


def as_on_the_cpu(recipe, on_gpu):
    given, level = (feeds.RECIPES[recipe](), 32 if on_gpu else 2, 6), 1 / 255 / min(recipes.STD)
    ours = [
        view.cpu()
        for views in images_of(*given, device="cuda", process_on="device")
        for view in views
    ]
    theirs = [view for views in images_of(*given) for view in views]
    found = torch.cat(
        [placement.differences(*pair, level) for pair in zip(ours, theirs, strict=True)]
    )
    result = f"levels off: {found.median():.2f} in the median image, {found.max():.2f} in the worst"
    assert placement.are_tolerable(found), result
    return {"result": result}


def under_load(device, on_gpu):
    """One epoch on an idle GPU, and then the same again and again on a busy one."""
    steps = [T.RandomResizedCrop(128), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4)]
    dataset, (size, count, passes) = (
        fmtbench.open(feeds.folder()),
        (64, 50, 20) if on_gpu else (2, 5, 2),
    )
    sampler = np.random.default_rng(0).integers(len(dataset), size=size * count).tolist()
    options = {"sampler": sampler, "transform": steps, "device": "cuda", "process_on": "device"}
    load, wrong = Checker(np.zeros((1, 1, 1, 1)), device), 0
    with fmtbench.Loader(dataset, size, **options) as loader:
        idle = [(batch["image"], synchronize(device))[0] for batch in loader]
        for _ in range(passes):
            loader.set_epoch(0)
            for batch, wanted in zip(loader, idle, strict=True):
                load.occupy()
                wrong += (batch["image"] != wanted).sum()
    assert not wrong, f"{int(wrong):,} values differ"
    return {"result": f"no wrong pixel in {passes * count:,} batches"}


def memory(device, on_gpu):
    """By the driver's count, which has the decoder's memory and the batches in it."""

    def used():
        return -torch.cuda.mem_get_info(device)[0] if on_gpu else 0

    torch.cuda.empty_cache()
    before, given = used(), (256, 60) if on_gpu else (2, 4)
    batches = images_of(recipes.flat(), *given, device="cuda", process_on="device")
    taken = [used() - before for _ in batches]
    early, late = max(taken[: len(taken) // 2]), max(taken)
    result = f"{early / 1e6:,.0f} MB halfway, and {late / 1e6:,.0f} at the end"
    assert late <= min(MOST_BYTES, 1.05 * early), result
    return {"result": result}


DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "with its middle missing": lambda data: data[: len(data) // 2] + data[-len(data) // 4 :],
}


def damaged(kind, work):
    files = (path for path in sorted(feeds.folder().rglob("*")) if path.is_file())
    sound = next(path for path in files if jpeg.is_whole_baseline(path.read_bytes()))
    (root := work / kind).mkdir()
    for number in range(8):
        shutil.copy(sound, root / f"{number}.jpg")
    (root / "damaged.jpg").write_bytes(DAMAGE[kind](sound.read_bytes()))
    options = {"shuffle": False, "size": 64, "workers": 0, "device": "cuda", "process_on": "device"}
    try:
        list(fmtbench.Loader(fmtbench.open(root), 1, **options))
    except fmtbench.SourceError as error:
        assert "damaged.jpg" in str(error), error
        return {"result": "it is named in an error"}
    raise AssertionError("the GPU's decoder took it for a sound file")


def rows(device, work):
    on_gpu = device.type == "cuda"
    feeds.with_stage(device)
    yield attempt({"check": "the libraries"}, complete)
    # First, while the decoder has taken no memory yet.
    yield attempt({"check": "GPU memory"}, memory, device, on_gpu)
    for recipe in feeds.RECIPES:
        yield attempt({"check": f"against the CPU: {recipe}"}, as_on_the_cpu, recipe, on_gpu)
    yield attempt({"check": "under load"}, under_load, device, on_gpu)
    # The library's CPU decoder, which a rehearsal has, is known to pass the second.
    for kind in DAMAGE if on_gpu else ["cut short"]:
        yield attempt({"check": f"a file {kind}"}, damaged, kind, work)
