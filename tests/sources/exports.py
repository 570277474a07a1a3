"""Datasets laid out as people and other tools lay them out.

A writer takes a folder and, for each split, the class of each image. It returns, for each split,
the paths beside the advised one that lead to it. Every image has pixels of its own.
"""

import json
import re

import numpy as np
import pyarrow as pa
from others import png, write_hdf5, write_tar
from pyarrow import parquet

import fmtbench

CLASSES = ["ant", "bee", "cat"]
BOX, YOLO_BOX = [2, 2, 6, 4], "0.5 0.375 0.5 0.25"


def put(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def pixels(number):
    return np.full((8, 8, 3), number, np.uint8)


def image(path, number=0):
    return put(path, png(pixels(number)))


def each(splits):
    """The split, the number and the class of each image."""
    pairs = [(split, name) for split, names in splits.items() for name in names]
    return [(split, number, name) for number, (split, name) in enumerate(pairs)]


def own(splits, split):
    return [(number, name) for other, number, name in each(splits) if other == split]


def seen(dataset):
    """For each sample: the number of its image, and its class."""
    found = []
    for sample in dataset:
        label = sample["label"] if "label" in sample else sample["labels"][0]
        found.append((int(sample["image"][0, 0, 0]), dataset.classes[label]))
        if "boxes" in sample:
            np.testing.assert_allclose(sample["boxes"], [BOX], atol=1e-4)
    return sorted(found)


def refusal(source, opener=fmtbench.open, **options):
    try:
        opener(source, **options)
    except fmtbench.Error as error:
        return str(error)
    raise AssertionError(f"{source} was not refused")


def advised_path(message):
    return re.search(r"(?:such as|[Gg]ive|by itself, as) (/\S+?)(?:[.,]?$|[.,]? )", message)[1]


def class_folders(root, splits):
    for split, number, name in each(splits):
        image(root / split / name / f"{number}.png", number)
    return {split: [root / split] for split in splits}


def one_level_down(root, splits):
    return class_folders(root / "images", splits)


def metadata_on_top(root, splits):
    rows = [{"file_name": f"{s}/{n}.png", "label": c, "text": f"a {c}"} for s, n, c in each(splits)]
    put(root / "metadata.jsonl", "\n".join(map(json.dumps, rows)))
    return _flat(root, splits)


def _flat(root, splits):
    for split, number, _ in each(splits):
        image(root / split / f"{number}.png", number)
    return {split: [root / split] for split in splits}


def _listed(name, header, row):
    def write(root, splits):
        for split in splits:
            rows = [row.format(*pair) for pair in own(splits, split)]
            put(root / split / name, "\n".join([header, *rows]))
        return _flat(root, splits)

    return write


def _coco(pairs):
    names = sorted({name for _, name in pairs})
    box = {"bbox": [2, 2, 4, 2]}
    return json.dumps(
        {
            "images": [{"id": n, "file_name": f"{n}.png"} for n, _ in pairs],
            "annotations": [{"image_id": n, "category_id": names.index(c)} | box for n, c in pairs],
            "categories": [{"id": id_, "name": name} for id_, name in enumerate(names)],
        }
    )


def coco(root, splits, inner=""):
    for split in splits:
        put(root / f"annotations/instances_{split}.json", _coco(own(splits, split)))
    return _flat(root / inner, splits)


def coco_of_roboflow(root, splits):
    for split in splits:
        put(root / split / "_annotations.coco.json", _coco(own(splits, split)))
    return _flat(root, splits)


def _yolo(root, splits, images, labels):
    for split, number, name in each(splits):
        image(root / images.format(split) / f"{number}.png", number)
        put(root / labels.format(split) / f"{number}.txt", f"{CLASSES.index(name)} {YOLO_BOX}\n")
    return {split: [root / images.format(split)] for split in splits}


def yolo_of_roboflow(root, splits):
    places = "".join(f"{split}: pets-1/{split}/images\n" for split in splits)
    path = put(root / "data.yaml", f"names: {CLASSES}\nnc: 3\nroboflow:\n  version: 1\n{places}")
    ways = _yolo(root, splits, "{}/images", "{}/labels")
    return {split: [*ways[split], root / split, path / split] for split in splits}


def yolo_of_cvat(root, splits):
    for split in splits:
        lines = (f"data/images/{split}/{number}.png" for number, _ in own(splits, split))
        put(root / f"{split}.txt", "\n".join(lines))
    names = "".join(f"  {number}: {name}\n" for number, name in enumerate(CLASSES))
    put(
        root / "dataset.yml", "".join(f"{s}: {s}.txt\n" for s in splits) + f"names:\n{names}path: ."
    )
    ways = _yolo(root, splits, "images/{}", "labels/{}")
    return {split: [*ways[split], root / f"{split}.txt"] for split in splits}


def darknet(root, splits):
    for split in splits:
        lines = (f"data/obj_{split}_data/{number}.png" for number, _ in own(splits, split))
        put(root / f"{split}.txt", "\n".join(lines))
    lists = "".join(f"{split} = data/{split}.txt\n" for split in splits)
    put(root / "obj.data", f"classes = 3\n{lists}names = data/obj.names\nbackup = backup/\n")
    put(root / "obj.names", "\n".join(CLASSES))
    return _yolo(root, splits, "obj_{}_data", "obj_{}_data")


def darknet_of_roboflow(root, splits):
    for split in splits:
        put(root / split / "_darknet.labels", "\n".join(CLASSES))
    return _yolo(root, splits, "{}", "{}")


def yolo_with_no_settings(root, splits):
    put(root / "classes.txt", "\n".join(CLASSES))
    return _yolo(root, splits, "images/{}", "labels/{}")


def _xml(name):
    corners = zip(("xmin", "ymin", "xmax", "ymax"), BOX, strict=True)
    box = "".join(f"<{side}>{value}</{side}>" for side, value in corners)
    return f"<annotation><object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>"


def voc(root, splits):
    for split in splits:
        put(root / f"ImageSets/Main/{split}.txt", "\n".join(str(n) for n, _ in own(splits, split)))
    for _, number, name in each(splits):
        image(root / f"JPEGImages/{number}.png", number)
        put(root / f"Annotations/{number}.xml", _xml(name))
    return {split: [] for split in splits}


def voc_of_roboflow(root, splits):
    for split, number, name in each(splits):
        put(root / split / f"{number}.xml", _xml(name))
    return _flat(root, splits)


def labelme(root, splits):
    for split, number, name in each(splits):
        shape = {"label": name, "points": [[6, 4], [2, 2]], "shape_type": "rectangle"}
        document = {"version": "5.4.1", "shapes": [shape], "imageHeight": 8, "imageWidth": 8}
        put(root / split / f"{number}.json", json.dumps(document))
    return _flat(root, splits)


def cvat(root, splits):
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    # Upright, and turned by a quarter.
    box = 'xtl="3" ytl="1" xbr="5" ybr="5" rotation="90"'
    images = "".join(
        f'<image name="{n}.png" subset="{s}" width="8" height="8"><box label="{c}" {box}/></image>'
        for s, n, c in each(splits)
    )
    meta = f"<meta><project><labels>{labels}</labels></project></meta>"
    put(
        root / "annotations.xml", f"<annotations><version>1.1</version>{meta}{images}</annotations>"
    )
    return _flat(root / "images", splits)


def hdf5(root, splits):
    root.mkdir()
    for split in splits:
        numbers, names = zip(*own(splits, split), strict=True)
        write_hdf5(root / f"{split}.h5", {"x": [*map(pixels, numbers)], "y": [*names]})
    return {split: [root / f"{split}.h5", root / f"{split}.*"] for split in splits}


def hdf5_side_by_side(root, splits):
    root.mkdir()
    for split in splits:
        numbers, names = zip(*own(splits, split), strict=True)
        write_hdf5(root / f"{split}_x.h5", {"data": [*map(pixels, numbers)]})
        write_hdf5(root / f"{split}_y.h5", {"data": [*names]})
    return {split: [root / f"{split}_x.h5"] for split in splits}


def shards(root, splits):
    for split in splits:
        samples = [{"png": png(pixels(n)), "cls": name.encode()} for n, name in own(splits, split)]
        (root / split).mkdir(parents=True)
        write_tar(root / split / "00000.tar", samples)
        # As img2dataset leaves them.
        parquet.write_table(pa.table({"status": ["success"]}), root / split / "00000.parquet")
        put(root / split / "00000_stats.json", "{}")
    return {split: [root / split, root / split / "*.tar"] for split in splits}


# These take any name for a split's folder.
FOLDERS = {
    "class folders": class_folders,
    "class folders in images": one_level_down,
    "metadata on top": metadata_on_top,
    "metadata in each": _listed("metadata.csv", "file_name,label", "{}.png,{}"),
    "Roboflow's CSV": _listed(
        "_annotations.csv",
        "filename,width,height,class,xmin,ymin,xmax,ymax",
        "{}.png,8,8,{},2,2,6,4",
    ),
    "Roboflow's COCO": coco_of_roboflow,
    "Roboflow's VOC": voc_of_roboflow,
    "Roboflow's Darknet": darknet_of_roboflow,
    "YOLO with no settings": yolo_with_no_settings,
    "labelme": labelme,
    "CVAT": cvat,
    "HDF5": hdf5,
    "img2dataset": shards,
}
WRITERS = FOLDERS | {
    "COCO": coco,
    "COCO in images": lambda root, splits: coco(root, splits, "images"),
    "Roboflow's YOLO": yolo_of_roboflow,
    "CVAT's YOLO": yolo_of_cvat,
    "Darknet": darknet,
    "VOC": voc,
    "HDF5 side by side": hdf5_side_by_side,
}
