"""What lies beside a folder's images: a caption or an XML file for each, or one metadata file."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.sources.annotations import voc
from fmtbench.sources.files.lines import first_bytes, read_lines
from fmtbench.sources.lists.numbers import only_numbers
from fmtbench.sources.lists.table import read_list
from fmtbench.sources.options import SourceOptions
from fmtbench.sources.samples.labels import numbered
from fmtbench.sources.samples.table import Table


def _partners(table: Table, suffix: str) -> tuple[list[str], set[str]] | None:
    """Each image's file of this kind, and those that exist. None unless most images have one."""
    if table.kinds["image"] != "image" or not table.left_out[f"{suffix} file"]:
        return None
    for stem_of in (lambda key: os.path.splitext(key)[0], str):
        paths = [stem_of(key) + suffix for key in table.keys]
        found = {path for path in paths if os.path.isfile(os.path.join(table.root, path))}
        if 2 * sum(path in found for path in paths) > len(paths):
            return paths, found
    return None


def _holds_boxes(paths: list[Path]) -> bool:
    """Darknet keeps YOLO's lines of five numbers beside the images."""
    with suppress(SourceError):
        lines = [line for path in paths for _, line in read_lines(path, None)]
        return bool(lines) and all(only_numbers(n) and len(n.split()) >= 5 for n in lines)
    return False


def with_partners(table: Table, charset: str | None, fixed: list[str] | None) -> Table:
    """A scanned folder, with the boxes or else the captions that are named like its images."""
    root = table.root
    # Class folders have classes of their own, which those of objects would be mixed with.
    xml = _partners(table, ".xml") if len(table.classes) <= 1 else None
    if xml and voc.is_annotation(root / min(xml[1])):
        pairs = zip(table.keys, map(root.joinpath, xml[0]), strict=True)
        annotated = voc.annotated_images(root, pairs, charset, fixed)
        annotated.left_out = table.left_out - Counter({".xml file": len(xml[1])})
        return annotated
    if (captions := _partners(table, ".txt")) is None:
        return table
    paths, found = captions
    if _holds_boxes([root / path for path in sorted(found)[:: len(found) // 16 + 1]]):
        table.notes.append("The .txt files look like YOLO's boxes. For those, give a data.yaml.")
        return table
    table.kinds["text"], table.paths["text"], table.charset = "text", Strings.of(paths), charset
    table.left_out -= Counter({".txt file": len(found)})
    missing = (
        "{} is missing, and most images have such a caption (--columns image:image reads none)."
    )
    table.problems = Strings.of("" if p in found else missing.format(root / p) for p in paths)
    return table


def read_annotations(path: Path, images: Table, charset: str | None) -> Table:
    """Tiny ImageNet's `val_annotations.txt`: the name of each image, and then its class."""
    [inner] = images.classes
    table = read_list(path, "label=2:str", images.root / inner, charset)
    keys = Strings.of(os.path.join(inner, key) for key in table.keys)
    return replace(table, name=images.name, root=images.root, keys=keys, paths={"image": keys})


def metadata_in(folder: Path) -> Path | None:
    """Hugging Face's, which has a column `file_name`."""
    for path in (folder / "metadata.jsonl", folder / "metadata.csv"):
        if path.is_file() and b"file_name" in first_bytes(path).lower():
            return path
    return None


def read_metadata(path: Path, split: str, options: SourceOptions, fixed: list[str] | None) -> Table:
    """With `split`, only the images in that subfolder. Class folders give labels if it has none."""
    columns, charset = options.columns, options.charset
    table = read_list(path, columns, path.parent, charset, fixed, True, options.finds_targets)
    prefix = f"{split}/" if split else ""
    table = table.take(np.flatnonzero([key.startswith(prefix) for key in table.keys]))
    if not len(table):
        raise SourceError(f"{path} names no image in {prefix}. Add them, or move that folder away.")
    folders = [key.removeprefix(prefix).partition("/") for key in table.keys]
    sorted_in = all(slash for _, slash, _ in folders) and len({name for name, *_ in folders}) > 1
    if sorted_in and not ({"label", "labels"} & table.kinds.keys()):
        table.classes, table.values["label"] = numbered([name for name, *_ in folders])
        table.kinds = table.kinds | {"label": "array"}
    return table
