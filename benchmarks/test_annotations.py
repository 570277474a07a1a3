"""What captions and boxes cost: beside the images alone, and at the size of COCO."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import pytest
from PIL import Image
from workloads import epoch_rate, source

import fmtbench
from fmtbench.transforms import RandomHorizontalFlip, RandomResizedCrop

# Those of COCO's training set.
IMAGES, BOXES, CLASSES, POLYGON_NUMBERS = 118_000, 860_000, 80, 56


def write_coco(path, names, size, polygons=False):
    """Its boxes are as many for an image as COCO's, and with `polygons` it is about as long."""
    rng, count = np.random.default_rng(0), round(len(names) * BOXES / IMAGES)
    sides = {"width": size[0], "height": size[1]}
    images = [{"id": number, "file_name": name} | sides for number, name in enumerate(names)]
    categories = [{"id": number, "name": f"class {number}"} for number in range(CLASSES)]
    boxes = (rng.uniform(0.05, 0.5, (count, 4)) * (*size, *size)).round(2).tolist()
    owners = rng.integers(len(names), size=count).tolist()
    outline = json.dumps([rng.uniform(100, 400, POLYGON_NUMBERS * polygons).round(2).tolist()])
    with open(path, "w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1])
        file.write(', "annotations": [')
        for id_, (image, box) in enumerate(zip(owners, boxes, strict=True)):
            file.write(
                f'{"," if id_ else ""}{{"segmentation": {outline}, '
                f'"area": 702.1057, "iscrowd": 0, "image_id": {image}, "bbox": {box}, '
                f'"category_id": {id_ % CLASSES}, "id": {id_}}}'
            )
        file.write("]}")
    return path


def test_beside_the_images_alone(alternate, target, tmp_path):
    photos = source("photographs")
    names = [str(path.relative_to(photos)) for path in sorted(photos.glob("*/*"))[:1024]]
    with Image.open(photos / names[0]) as first:
        write_coco(tmp_path / "boxes.json", names, first.size)
    rows = [{"file_name": name} for name in names]
    caption = {"text": "A man in a red jacket rides a bicycle down a street by the sea."}
    for name, more in (("images", {}), ("captions", caption)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps(row | more) for row in rows))
    loaders = {}
    for file in ("images.jsonl", "captions.jsonl", "boxes.json"):
        name = file.partition(".")[0]
        fmtbench.convert(tmp_path / file, tmp_path / name, formats="hdf5", root=photos)
        steps = [RandomResizedCrop(224), RandomHorizontalFlip()]
        loaders[name] = fmtbench.Loader(fmtbench.open(tmp_path / name / "hdf5"), transform=steps)
    rates = alternate({name: partial(epoch_rate, loader) for name, loader in loaders.items()}, 9)
    for name in ("captions", "boxes"):
        target(f"{name} against images alone", rates[name], rates["images"], at_least=0.85)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Every image is one tiny file, so that an epoch's time and memory are those of the boxes."""
    folder = tmp_path_factory.mktemp("coco")
    Image.new("RGB", (32, 24)).save(folder / "a.jpg")
    yield write_coco(folder / "instances.json", ["a.jpg"] * IMAGES, (32, 24), polygons=True)
    (folder / "instances.json").unlink()


OPEN = """
import resource, sys, time, fmtbench
start = time.perf_counter()
assert len(fmtbench.open(sys.argv[1])) == int(sys.argv[2])
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.mark.scale
def test_opening_a_file_the_size_of_cocos(benchmark, target, large):
    command = [sys.executable, "-c", OPEN, large, str(IMAGES)]
    seconds, peak = map(float, benchmark.pedantic(subprocess.check_output, (command,)).split())
    print(f"The file has {large.stat().st_size / 1e6:.0f} MB.")
    target("seconds", [seconds], 1, at_most=60)
    target("memory in GB", [peak / 1e6], 1000, at_most=3)


@pytest.mark.scale
def test_workers_do_not_copy_the_boxes(benchmark, target, large):
    """A fork does gain a few MB, as malloc writes to the gaps in the heap that it inherited."""
    others = {child.pid for child in psutil.Process().children()}

    def private_megabytes():
        workers = (child for child in psutil.Process().children() if child.pid not in others)
        return max(worker.memory_full_info().uss for worker in workers) / 1e6

    def epoch():
        flip = RandomHorizontalFlip()
        with fmtbench.Loader(fmtbench.open(large), 512, transform=flip, workers=2) as loader:
            return [private_megabytes() for number, _ in enumerate(loader) if number % 10 == 0]

    memory = benchmark.pedantic(epoch)
    # Four corners, a label, an area and a flag.
    of_boxes = BOXES * (16 + 8 + 4 + 8) / 1e6
    target("MB gained, against the boxes'", [memory[-1] - memory[2]], of_boxes, at_most=0.5)
