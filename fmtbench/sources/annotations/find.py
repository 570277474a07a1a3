"""The one file that describes a folder's images, if it has one."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fmtbench.core.errors import SourceError
from fmtbench.sources.annotations import coco, cvat, yolo
from fmtbench.sources.files.lines import first_bytes, read_document, text_of
from fmtbench.sources.files.walk import is_litter
from fmtbench.sources.lists.table import read_list
from fmtbench.sources.options import Request
from fmtbench.sources.samples.labels import numbered
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import split_of

# Of the files of annotations that can be given as a source, and are no lists.
SUFFIXES = (".json", ".xml", *yolo.SUFFIXES)
# With more than this, a folder has a JSON file for each image, and not one for all.
_MOST_JSON_FILES = 32


class Describer(NamedTuple):
    path: Path
    read: Callable[[], Table]
    # Whether it is a list, to which --columns applies.
    is_list: bool = False


def describer_of(folder: Path, top: Path, request: Request) -> Describer | None:
    """`top` is the dataset of which the folder is a split, or else the folder itself."""
    for home in dict.fromkeys([folder, top]):
        for path in (home / f"metadata.{suffix}" for suffix in ("jsonl", "csv", "parquet")):
            if path.is_file() and (
                path.suffix == ".parquet" or b"file_name" in first_bytes(path).lower()
            ):
                return Describer(path, partial(_read_metadata, path, folder, request), True)
    for name, columns_for in _LISTS.items():
        path = folder / name.format(os.path.basename(os.path.abspath(folder)))
        if path.is_file() and (columns := columns_for(first_bytes(path).partition(b"\n")[0])):
            own = replace(request, root=folder, columns=request.columns or columns)
            return Describer(path, partial(read_list, path, own), True)
    if cvat.is_cvat(path := top / "annotations.xml"):
        subset = None if folder == top else folder.name
        return Describer(path, partial(cvat.read_cvat, path, request, subset))
    if found := _coco_in(folder) or (_coco_in(top, folder.name) if folder != top else None):
        return Describer(found, partial(read_coco, found, request))
    return None


# The lists that exporters put among the images, each with the --columns for its first line.
_LISTS: dict[str, Callable[[bytes], str]] = {
    # Roboflow's: a row for each box.
    "_annotations.csv": lambda line: "boxes:boxes",
    # A column of 0 and 1 for each class. Beside masks, the file only names their ids.
    "_classes.csv": lambda line: f"label=2:float32:{line.count(b',')}" * (b"Pixel V" not in line),
    # Tiny ImageNet's.
    "{}_annotations.txt": lambda line: "label=2:str" * (line.count(b"\t") == 5),
}


def _read_metadata(path: Path, folder: Path, request: Request) -> Table:
    """Hugging Face's, for the images in `folder`. Class folders give labels if it has none."""
    under = "" if folder == path.parent else folder.relative_to(path.parent).as_posix()
    table = read_list(path, replace(request, root=path.parent), by_heading=True, under=under)
    folders = [key.removeprefix(f"{under}/").partition("/") for key in table.keys]
    sorted_in = all(slash for _, slash, _ in folders) and len({name for name, *_ in folders}) > 1
    if sorted_in and not ({"label", "labels"} & table.kinds.keys()):
        table.classes, table.values["label"] = numbered([name for name, *_ in folders])
        table.kinds = table.kinds | {"label": "array"}
    return table


def read_coco(path: Path, request: Request) -> Table:
    if re.match(rb'\W*\[\s*\{.*"(annotations|annotator)"', first_bytes(path), re.DOTALL):
        raise SourceError(
            f"{path} is a list of tasks or images, as Label Studio and CreateML write. Export the "
            "dataset as COCO, YOLO or Pascal VOC, or its classes as CSV."
        )
    return coco.read_coco(path, request.root, request.charset, request.classes)


def coco_classes(path: Path, charset: str | None) -> list[str]:
    """Without parsing its annotations, which takes long."""
    text = text_of(read_document(path, coco.MOST_BYTES), charset, path)
    for found in re.finditer(r'"categories"\s*:\s*(?=\[\s*\{)', text):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            categories = json.JSONDecoder().raw_decode(text, found.end())[0]
            categories.sort(key=lambda each: str(each["id"]).zfill(20))
            return [*dict.fromkeys(str(each["name"]) for each in categories)]
        break
    return []


def _coco_in(folder: Path, split: str = "") -> Path | None:
    """With `split`, one that is named after it."""
    files = (file for each in ("", "annotations/") for file in folder.glob(f"{each}*.json"))
    few = sorted(islice((f for f in files if not is_litter(f.name)), _MOST_JSON_FILES + 1))
    named = [file for file in few if file.stem.lower().endswith(split.lower())]
    if not named and (word := split_of(split)):
        # Those of val2014 are not for val2017.
        digits = re.findall(r"\d+", split)
        alike = (file for file in few if split_of(file.stem) == word)
        named = [
            file for file in alike if re.findall(r"\d+", file.stem) in ([], digits) or not digits
        ]
    # COCO itself has captions and keypoints beside its objects.
    preferred = [file for file in named if file.name.startswith("instances")] or named
    found = [*filter(coco.is_coco, preferred if len(few) <= _MOST_JSON_FILES else ())]
    if len(found) > 1:
        raise SourceError(f"{folder} has both {found[0]} and {found[1]}. Give one as the source.")
    return found[0] if found else None
