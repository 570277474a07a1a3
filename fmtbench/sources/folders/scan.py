"""An image folder: a subfolder for each class, or flat with no labels, or split into several."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain, filterfalse
from pathlib import Path

import numpy as np

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.sources.files.walk import CONTAINER_SUFFIXES, Walk, is_array, is_empty
from fmtbench.sources.samples.table import Table

_SPLIT = re.compile(
    r"(train(ing|val)?|val(id|idation)?|dev|eval|test(ing)?)([_-]?(set|\d+))?", re.I
)


def splits_in(root: Path, exclude: Collection[Path] = ()) -> list[str]:
    """The subfolders that are splits. A lone `train` among other folders is a class of trains."""
    walk = Walk(Path(os.path.abspath(root)), exclude)
    loose, folders = walk.entries("")
    if not any(map(_SPLIT.fullmatch, folders)):
        return []
    filled = [name for name in folders if next(walk.files(name), None)]
    splits = [name for name in filled if _SPLIT.fullmatch(name)]
    others = [name for name in filled if name not in splits]
    if len(splits) < 2 and (others or loose):
        return []
    if others:
        raise SourceError(
            f"{root} holds {', '.join(splits)}, which look like splits, beside {others[0]!r}, "
            f"which does not. Give each split by itself, as {root / splits[0]}, or if all of them "
            "are classes, name them with --classes."
        )
    return splits


def count_unread(
    folder: Path, tables: Sequence[Table], exclude: Collection[Path], reason: str
) -> None:
    """Adds to the first table's count each file that no table reads. `reason` is for images."""
    known = {os.path.abspath(file) for table in tables for file in table.described_by}
    for table in tables:
        files = chain(*table.paths.values()) if table.described_by else ()
        known.update(os.path.normpath(os.path.join(table.root, file)) for file in files)
    walk = Walk(Path(os.path.abspath(folder)), exclude, known)
    unread = sum(1 for _ in walk.files(""))
    tables[0].left_out += walk.left_out + Counter({reason: unread})


def _without_sidecars(
    walk: Walk, loose: list[str], found: dict[str, Strings]
) -> tuple[list[str], dict[str, Strings]]:
    """NIfTI and .npz files among as many other samples are left out, and make no class."""

    def is_sidecar(key: str) -> bool:
        return key.lower().endswith(CONTAINER_SUFFIXES)

    sidecars = [*filter(is_sidecar, chain(loose, *found.values()))]
    if not 0 < 2 * len(sidecars) <= len(loose) + sum(map(len, found.values())):
        return loose, found
    walk.left_out.update(f"{os.path.splitext(key)[1].lower()} file" for key in sidecars)
    kept = {name: Strings.of(filterfalse(is_sidecar, keys)) for name, keys in found.items()}
    return [*filterfalse(is_sidecar, loose)], kept


def scan_folder(root: Path, exclude: Collection[Path] = ()) -> Table:
    walk = Walk(Path(os.path.abspath(root)), exclude)
    loose, folders = walk.entries("")
    found = {name: Strings.of(walk.files(name)) for name in folders}
    loose, found = _without_sidecars(walk, loose, found)
    filed = sum(map(len, found.values()))
    # An empty folder keeps its number, or every later class would shift.
    classes = [name for name in folders if filed and (found[name] or is_empty(walk.root / name))]
    walk.left_out["folder with no images"] += len(folders) - len(classes)
    if filed and len(loose) > filed:
        raise SourceError(
            f"{root} holds {counted(len(loose), 'image')} itself and {filed:,} in subfolders such "
            f"as {classes[0]!r}, so it is neither flat nor sorted into classes. "
            "Move one group away, or name the images in a list file."
        )
    walk.left_out["image outside the class folders"] += len(loose) if filed else 0
    keys = Strings.of((key for name in classes for key in found[name]) if filed else loose)
    if not keys:
        others = ", ".join(f"{reason}: {count:,}" for reason, count in (+walk.left_out).items())
        raise SourceError(
            f"{root} holds no images{f' ({others})' if others else ''}. Give a folder of JPEG, "
            "PNG or other image files, with a subfolder for each class if they have labels."
        )
    table = Table(str(root), walk.root, keys, {"image": "image"}, {"image": keys}, {}, classes)
    if filed:
        table.kinds["label"] = "array"
        table.values["label"] = np.repeat(np.arange(len(classes)), [len(found[n]) for n in classes])
    # A folder is of images or of arrays, whichever it has more of.
    arrays = np.fromiter(map(is_array, keys), bool)
    of_arrays = 2 * arrays.sum() > len(keys)
    table.kinds["image"] = "array" if of_arrays else "image"
    strays = int((arrays != of_arrays).sum())
    walk.left_out["image among arrays" if of_arrays else ".npy file"] += strays
    table.left_out = +walk.left_out
    return table.take(np.flatnonzero(arrays == of_arrays)) if strays else table
