"""An image folder: a subfolder for each class, or flat with no labels."""

import os
from pathlib import Path

import numpy as np

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.sources.table import Table
from fmtbench.sources.walk import Walk, is_array


def scan_folder(root: Path) -> Table:
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise SourceError(f"{root} {problem}. Give a folder of images.")
    walk = Walk(Path(os.path.abspath(root)))
    loose, folders = walk.entries("")
    classes = {name: Strings.of(walk.files(name)) for name in folders}
    classes = {name: files for name, files in classes.items() if len(files)}
    if len(classes) < len(folders):
        walk.left_out["folder with no images"] += len(folders) - len(classes)
    filed = sum(map(len, classes.values()))
    if filed and len(loose) >= filed:
        raise SourceError(
            f"{root} holds {counted(len(loose), 'image')} itself and {filed:,} in subfolders such "
            f"as {next(iter(classes))!r}, so it is neither flat nor sorted into classes. "
            "Move one group away, or name the images in a list file."
        )
    if filed and loose:
        walk.left_out["unlabelled image"] += len(loose)
    keys = Strings.of((key for files in classes.values() for key in files) if filed else loose)
    if not keys:
        others = ", ".join(f"{reason}: {count:,}" for reason, count in walk.left_out.items())
        raise SourceError(
            f"{root} holds no images{f' ({others})' if others else ''}. Give a folder of JPEG, "
            "PNG or other image files, with a subfolder for each class if they have labels."
        )
    kinds = {"image": "array" if is_array(keys[0]) else "image"}
    table = Table(str(root), walk.root, keys, kinds, {"image": keys}, {}, [*classes], walk.left_out)
    if filed:
        table.kinds["label"] = "array"
        table.values["label"] = np.repeat(np.arange(len(classes)), [*map(len, classes.values())])
    return table
