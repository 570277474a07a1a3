"""What each release stored in fixtures/stored-COMMIT.zip. To add a release, run its own code:

git archive COMMIT fmtbench | tar -x -C DIR
PYTHONPATH=DIR python tests/released/stored.py COMMIT

Never write a release's file again. A test that fails means that users have lost data.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image

import fmtbench

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
FIRST, SECOND = "fc4c07c", "cba40d1"
COUNT, CLASSES = 12, ["ant", "bee", "cat"]
RUN = (
    "run photos --size 8 --storage ssd --format folder,hdf5 --reader direct --reuse 1 "
    "--shuffle global --page-cache warm --cache none,ram --repeats 1 --seconds 0.05 --out results"
)


def conversions(release):
    """By name: the source, the options that say how to read it, and those of the output."""
    every = ["hdf5", "lmdb", "pickle", "webdataset", "zarr", "tfrecord", "mindrecord"]
    every += ["parquet"] * (release != FIRST)
    found = {
        "files": ("photos", {}, {"formats": every, "shards": 2}),
        "raw": ("photos", {}, {"formats": [*every, "caffe"], "encoding": "raw", "seed": 3}),
        "jpeg": ("photos", {}, {"formats": "lmdb", "size": (8, 10), "encoding": "jpeg"}),
        "gray": ("photos", {}, {"formats": "zarr", "size": 8, "mode": "gray", "keep_order": True}),
        "resized": ("photos", {}, {"formats": "hdf5", "size": 8, "encoding": "original"}),
        "masks": ("photos", {"masks": "masks"}, {"formats": every[3:5], "encoding": "png"}),
        "list": ("list.csv", {}, {"formats": "pickle", "size": 8, "pickle_protocol": 2}),
    }
    later = {
        "text": ("text.jsonl", {}, {"formats": every}),
        "boxes": ("boxes.csv", {"columns": "boxes:boxes"}, {"formats": every}),
        "moved boxes": ("boxes.csv", {"columns": "boxes:boxes"}, {"formats": "lmdb", "size": 8}),
        "bands": ("tiles", {}, {"formats": every, "mode": "bands"}),
        "appended": ("photos", {}, {"formats": every[:2], "encoding": "raw"}),
    }
    return found if release == FIRST else found | later


def key_of(number):
    return f"{CLASSES[number % 3]}/{number:02}.{'jpg' if number % 2 else 'png'}"


def values_of(number):
    """All but the picture, which is 16 x 20."""
    ramp = np.arange(16 * 20).reshape(16, 20)
    return {
        "label": number % 3,
        "mask": (ramp // 50 + number).astype(np.uint8),
        "values": [number / 4, number + 0.5],
        "text": f"l'été n° {number}",
        "boxes": [[1, 2, 6 + number, 10], [5, 4, 15, 14]][: 1 + number % 2],
        "labels": [number % 3, 0][: 1 + number % 2],
        "bands": np.stack([ramp * band - 300 * number for band in range(5)]).astype(np.int16),
    }


def write_sources(count):
    """Files that are there stay, since another Pillow might encode them otherwise."""
    table, lines, boxes = ["path,label,x,y"], [], ["file,class,xmin,ymin,xmax,ymax"]
    for number in range(count):
        key, values = key_of(number), values_of(number)
        photo, mask, tile = (Path(folder, key) for folder in ("photos", "masks", "tiles"))
        if not photo.exists():
            for path in (photo, mask, tile):
                path.parent.mkdir(parents=True, exist_ok=True)
            coarse = np.random.default_rng(number).integers(0, 256, (2, 2, 3), np.uint8)
            Image.fromarray(coarse).resize((20, 16), Image.Resampling.BILINEAR).save(photo)
            Image.fromarray(values["mask"]).save(mask.with_suffix(".png"))
            tifffile.imwrite(tile.with_suffix(".tif"), values["bands"], photometric="minisblack")
        table.append(",".join(map(str, [photo, CLASSES[number % 3], *values["values"]])))
        lines.append(json.dumps({"file_name": str(photo), "text": values["text"]}))
        for label, box in zip(values["labels"], values["boxes"], strict=True):
            boxes.append(",".join(map(str, [photo, CLASSES[label], *box])))
    for name, rows in (("list.csv", table), ("text.jsonl", lines), ("boxes.csv", boxes)):
        Path(name).write_text("\n".join(rows))


def _raw(name="hdf5", reader="direct"):
    return fmtbench.open(f"written/raw/{name}", reader)


def _loader(dataset=_raw, **options):
    options = {"batch_size": 2, "workers": 0, "device": "cpu"} | options
    return lambda: fmtbench.Loader(dataset(), **options)


def _data_loader(**options):
    return lambda: fmtbench.DataLoader([{"index": n} for n in range(COUNT)], 2, **options)


def _distributed():
    return torch.utils.data.DistributedSampler(range(COUNT), num_replicas=2, rank=1)


LOADERS = {
    "defaults": _loader(),
    "seeded": _loader(seed=2),
    "in order": _loader(shuffle=False),
    "blocks": _loader(shuffle="block", seed=2),
    "a stream": _loader(lambda: _raw("webdataset", "library"), shuffle="block", seed=2),
    "a folder": _loader(lambda: fmtbench.open("photos", size=8), seed=2),
    "a subset": _loader(lambda: fmtbench.subset(_raw(), range(1, 11)), seed=2),
    "a split": _loader(lambda: fmtbench.split(_raw(), [0.75, 0.25], seed=1)[0], seed=2),
    "weighted": _loader(sampler=fmtbench.WeightedSampler(np.arange(1, 13), 8), seed=2),
    "reuse": _loader(reuse=fmtbench.Reuse(2, 8), seed=2),
    "ranks": _loader(rank=1, world_size=2, seed=2),
    "ranks in order": _loader(rank=1, world_size=2, shuffle=False),
    "DataLoader": _data_loader(shuffle=True),
    "DataLoader in order": _data_loader(),
    "DataLoader with a sampler": lambda: _data_loader(sampler=[*range(COUNT)][::-1])(),
    "DataLoader on ranks": lambda: _data_loader(sampler=_distributed())(),
}


def indices_of(batches):
    return [batch["index"].tolist() for batch in batches]


def _saved(make):
    """The state after the second epoch's first batch, and what that epoch had left."""
    loader = make()
    indices_of(loader)
    next(batches := iter(loader))
    return {"state": loader.state_dict(), "left": indices_of(batches)}


def _store(release):
    wanted, keys = conversions(release), {}
    if "appended" in wanted:
        write_sources(COUNT // 2)
        fmtbench.convert("photos", "written/appended", **wanted["appended"][2])
    write_sources(COUNT)
    for name, (source, reading, options) in wanted.items():
        options |= {"append": True} if name == "appended" else {}
        result = fmtbench.convert(source, Path("written", name), **reading, **options)
        keys[name] = [*fmtbench.open(next(iter(result.datasets.values()))).keys]
    Path("keys.json").write_text(json.dumps(keys))
    names = (name for name in LOADERS if release != FIRST or "DataLoader" not in name)
    Path("states.json").write_text(json.dumps({name: _saved(LOADERS[name]) for name in names}))
    subprocess.run([sys.executable, "-m", "fmtbench", *RUN.split()], check=True)
    Path("results/results.json").rename("results.json")
    shutil.rmtree("results")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        _store(sys.argv[1])
        shutil.make_archive(str(FIXTURES / f"stored-{sys.argv[1]}"), "zip")
