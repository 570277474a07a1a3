"""An image folder: a subfolder for each class, or flat with no labels, or split into several."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, filterfalse
from pathlib import Path

import numpy as np

from fmtbench.core.errors import SourceError
from fmtbench.core.manifest import is_copy
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.sources.files.walk import CONTAINER_SUFFIXES, Walk, is_array, is_empty
from fmtbench.sources.options import Request
from fmtbench.sources.roles import is_folder_of
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import in_order, split_folders, split_of

# Among more folders than this, a name such as `mnist_te` is no split.
_MOST_SPLITS = 8


def filled_folders(walk: Walk, folders: Sequence[str]) -> Iterator[str]:
    # COCO keeps pictures of its segments beside its JSON files.
    own = (n for n in folders if n != "annotations" or not any((walk.root / n).glob("*.json")))
    return filter(walk.has_files, own)


def split_folders_in(root: Path, request: Request, strict: bool) -> list[Path]:
    """A lone `train` among other folders is a class of trains. `strict` minds those others."""
    walk = Walk(Path(os.path.abspath(root)), request.exclude)
    loose, folders = walk.entries("")
    if len(folders) > _MOST_SPLITS and not any(map(split_of, folders)):
        return []
    # What lies beside a split may be a whole disk, so only likely folders are looked into.
    likely = folders if strict else split_folders([*filter(split_of, folders)])
    names = [*filled_folders(walk, likely)]
    if request.classes is not None and {*names} <= {*request.classes}:
        return []
    splits = [name for name in split_folders(names) if not is_folder_of(name, "derived", "mask")]
    others = sorted({*names} - {*splits}) if strict else []
    if len(splits) < 2 and (others or (strict and loose)):
        return []
    if others:
        raise SourceError(
            f"{root} holds {', '.join(splits)}, which look like splits, beside {others[0]!r}, "
            f"which does not. Give each split by itself, as {root / in_order(splits)[0]}, or if "
            "all of them are classes, name them with --classes."
        )
    return [root / name for name in splits]


def unread_in(
    folder: Path, tables: Sequence[Table], exclude: Collection[Path], reason: str
) -> Counter[str]:
    """The files that no table reads, counted by their kind. `reason` is for images."""
    known = {path for table in tables for path, _ in table.files()}
    walk = Walk(Path(os.path.abspath(folder)), exclude, known)
    unread = Counter(".npy file" if key.endswith(".npy") else reason for key in walk.files(""))
    return walk.left_out + unread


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
    if not keys and is_copy(copy := root / "folder"):
        raise SourceError(f"{root} holds a converted folder. Give {copy} as the source.")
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
