import gc
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from fmtbench import formats

CLASSES = ["ant", "bee", "cat"]


def picture(seed, height=24, width=32):
    """Smooth enough for JPEG, and different for every seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def make_photos(root, count, height=24, width=32):
    for number in range(count):
        suffix = "png" if number % 5 == 0 else "jpg"
        save(root / CLASSES[number % 3] / f"{number:04d}.{suffix}", picture(number, height, width))
    return root


def make_coco(root, boxes, images=None, **options):
    """For each image, its boxes as corners. They take turns among three classes, in no order."""
    ids = {"zebra": 3, "ant": 10, "bee": 25}
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": id_, "name": name} for name, id_ in reversed(ids.items())]
    for number, own in enumerate(boxes):
        image, name = images[number] if images else picture(number), f"{number}.png"
        save(root / "val2017" / name, image, **options)
        size = {"width": image.width, "height": image.height}
        document["images"].append({"id": 100 + number, "file_name": name} | size)
        for place, (x1, y1, x2, y2) in enumerate(own):
            document["annotations"].append(
                {
                    "id": len(document["annotations"]) + 1,
                    "image_id": 100 + number,
                    "category_id": [*ids.values()][place % 3],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                }
            )
    path = root / "annotations" / "instances_val2017.json"
    path.parent.mkdir()
    path.write_text(json.dumps(document))
    return path


def pillow_pixels(path):
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def readers_of(name):
    """A library reader that needs a framework is tested where that is installed."""
    package = formats.load(name).framework or "os"
    return formats.READERS if find_spec(package.partition(".")[0]) else ("direct",)


def indices_of(loader):
    return [batch["index"].tolist() for batch in loader]


def flat(batches):
    return [index for batch in batches for index in batch]


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def command(*arguments):
    return [sys.executable, "-m", "fmtbench", *map(str, arguments)]


def forking(code):
    """For a program that needs forks, which are not the default from Python 3.14 on."""
    return f"import multiprocessing; multiprocessing.set_start_method('fork')\n{code}"


def run_python(code, *arguments, cwd=None):
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shared_memory():
    """What this process has mapped. Other programs and other tests use /dev/shm too."""
    return sorted(re.findall(r"/dev/shm/.*|/memfd:.*", Path("/proc/self/maps").read_text()))


def resources():
    """What a loader could leak."""
    if gc.isenabled():  # Loaders of earlier tests may be waiting for it.
        gc.collect()
    return {
        "threads": {t.name for t in threading.enumerate() if t.name.startswith("fmtbench")},
        "children": {child.pid for child in psutil.Process().children()},
        "shared": shared_memory(),
    }


def our_mounts():
    """Each test process has a temporary folder of its own, and the emulator mounts there."""
    mounts = (part.mountpoint for part in psutil.disk_partitions(True) if part.device == "fmtbench")
    return [mount for mount in mounts if Path(mount).is_relative_to(tempfile.gettempdir())]


def photograph(seed, height, width):
    """With edges and grain, which show a filter or a shift that `picture` would not."""
    rng = np.random.default_rng(seed)
    patches = np.asarray(picture(seed + 1, 5, 7).resize((width, height), Image.Resampling.NEAREST))
    pixels = 0.6 * np.asarray(picture(seed, height, width)) + 0.4 * patches
    return Image.fromarray((pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8))


def psnr(one, other, peak=None):
    """Of two Pillow images or tensors, in decibels."""
    one, other = (x if torch.is_tensor(x) else torch.from_numpy(np.array(x)) for x in (one, other))
    assert (one.shape, one.dtype) == (other.shape, other.dtype)
    error = (one.double() - other.double()).square().mean().item()
    peak = peak or (1 if one.is_floating_point() else 255)
    return 10 * np.log10(peak**2 / error) if error else np.inf
