"""Readings that are probably not meant. Training on one would fail with no error."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fmtbench.core.columns import Array, spread
from fmtbench.core.errors import SourceError
from fmtbench.sources.files.lines import first_bytes
from fmtbench.sources.files.walk import Walk, stem_of
from fmtbench.sources.options import IMAGES_ALONE, NO_LABELS, Request
from fmtbench.sources.roles import is_folder_of, names_a_mask, role_in
from fmtbench.sources.samples.table import Table

# Fewer samples are often of one class by chance.
_FEWEST_ALIKE = 4
_TEXT = (".csv", ".tsv", ".txt", ".lst", ".list", ".json", ".jsonl", ".xml")
_OTHER = (".mat", ".xlsx", ".xls", ".parquet", ".pkl", ".cls", ".pts")
_MOST_OPENED = _PROBED = 64


def require_varied(name: object, labels: Sequence[Array], classes: Sequence[str]) -> None:
    """The `labels` of each split. With several `classes`, a part may well have only one."""
    if not labels or any(each.ndim != 1 or each.dtype.kind not in "iuf" for each in labels):
        return
    found = np.concatenate(labels)
    missing = not (found >= 0).any() and len(np.unique(found)) == 1
    if len(found) < _FEWEST_ALIKE or not (missing or (len(classes) < 2 and np.ptp(found) == 0)):
        return
    label = repr(classes[0]) if classes and not missing else str(found[0])
    inner = Path(str(name), *classes[:1])
    raise SourceError(
        f"All {len(found):,} samples of {name} have the label {label}. "
        + f"If that folder is no class, give {inner} as the source. "
        * (bool(classes) and inner.is_dir())
        + "If that is meant, name the classes with --classes. " * (not missing)
        + f"For no labels, pass --columns {NO_LABELS}."
    )


def require_annotated(table: Table) -> None:
    if table.problems and table.problems.text:
        return  # They say more.
    no_boxes = table.boxes is not None and not len(table.boxes.corners)
    if no_boxes or ("text" in table.texts and not table.texts["text"].text):
        way_out = f"--columns {IMAGES_ALONE if no_boxes else 'text:skip'}"
        raise SourceError(
            f"The annotations of {table.name} are empty for every image, such as {table.keys[0]}. "
            f"Check them, or for the images alone, pass {way_out}."
        )


def require_no_stray_masks(table: Table) -> None:
    """For a scanned folder. A class may be named for masks, but then all its files are."""
    # Each with its neighbour, since masks and images often take turns.
    rows = spread(len(table), _PROBED)
    keys = [table.keys[row] for row in np.union1d(rows, rows[:-1] + 1).tolist()]
    homes = {key: key.partition("/")[0] if table.classes else "" for key in keys}
    stems = Counter(map(stem_of, keys))
    lossless = (key for key in keys if not key.lower().endswith((".jpg", ".jpeg")))
    named = {k for k in lossless if names_a_mask(k.removeprefix(homes[k])) or stems[stem_of(k)] > 1}
    with_images = {homes[key] for key in keys if key not in named}
    strays = sorted(key for key in named if homes[key] in with_images)
    if len(strays) > 1 and 4 * len(strays) >= len(keys):
        raise SourceError(
            f"Files such as {strays[0]} in {table.name} look like masks of its other images. Pair "
            "them in a list file, or move them to a folder for --masks. To read every file as an "
            f"image, pass --columns {IMAGES_ALONE}."
        )


def require_no_unused_labels(top: Path, tables: Sequence[Table], request: Request) -> None:
    """For a folder whose images got no labels."""
    keys = [os.path.basename(key) for table in tables for key in table.keys]
    for file in _like_labels(top, keys, request):
        is_own = stem_of(os.path.basename(file)) in map(stem_of, keys)
        raise SourceError(
            f"The images in {top} have no labels, and {file} looks as if it has them. "
            + "Give that as the source, if it is a list or in COCO's layout. "
            * (file.endswith(_TEXT) and not is_own)
            + "If fmtbench does not know its layout, write the labels as a list file or as COCO. "
            f"For the images alone, pass --columns {NO_LABELS}."
        )


def _like_labels(top: Path, keys: list[str], request: Request) -> Iterator[str]:
    names, stems = {*keys}, {*map(stem_of, keys)}
    walk = Walk(Path(os.path.abspath(top)), request.exclude)
    walk.others = files = list[str]()
    # `train_y.npy` beside `train_x.npy` is no second sample.
    arrays = [key for key in walk.files("") if len(keys) <= 8 and key.endswith(".npy")]
    yield from (str(top / key) for key in arrays if role_in(key)[0] == "label")
    if is_folder_of(walk.root.name, "images") and os.access(walk.root.parent, os.R_OK):
        files += map(str, walk.root.parent.iterdir())
    files = sorted(file for file in files if file.lower().endswith((*_TEXT, *_OTHER)))
    own = [file for file in files if stem_of(os.path.basename(file)) in stems]
    if 2 * len(own) > len(keys):
        worded = re.search(rb"label|class|categ|^\W*\d", first_bytes(first := Path(own[0])))
        if worded or is_folder_of(first.parent.name, "derived", "mask"):
            yield own[0]
    for file in sorted({*files} - {*own})[:_MOST_OPENED]:
        name = os.path.basename(file).lower()
        if name.endswith(_OTHER):
            yield from [file] * bool(re.search("label|annot", name))
        elif not re.match("readme|licen[cs]e|.*(sums?|submission)[._]", name):
            lines = first_bytes(Path(file)).decode(errors="replace").splitlines()
            # A line that has nothing but a path is of a list of a split's images.
            told = " ".join(line for line in lines if re.search(r"[,;\t|:<]|\.\w+ \S", line))
            words = {*re.findall(r"[^\s,;|\"'<>/\\]+", told)}
            known = words & names or (words & stems if name.endswith((".csv", ".tsv")) else ())
            yield from [file] * (len(known) >= min(2, len(names)))
