"""Which kind of annotation a file is, or a folder has."""

from collections.abc import Collection
from itertools import islice
from pathlib import Path

from fmtbench.core.errors import SourceError, UsageError
from fmtbench.sources.annotations import beside, coco, voc, yolo
from fmtbench.sources.files.walk import is_litter
from fmtbench.sources.folders import layouts
from fmtbench.sources.folders.scan import count_unread, scan_folder
from fmtbench.sources.options import SourceOptions
from fmtbench.sources.samples.table import Table

SUFFIXES = (".json", ".yaml", ".yml")
# With more than this, a folder has a JSON file for each image, and not one for all.
_MOST_JSON_FILES = 32


def annotated_splits(
    path: Path, options: SourceOptions, fixed: list[str] | None
) -> dict[str, Table] | None:
    """Of COCO's JSON, YOLO's YAML, or a folder that is laid out as VOC's or has such a YAML."""
    charset, root = options.charset, None if options.root is None else Path(options.root)
    if path.is_dir() and yolo.is_yolo(path / "data.yaml", charset):
        path = path / "data.yaml"
    if not (voc.is_voc(path) if path.is_dir() else path.suffix.lower() in SUFFIXES):
        return None
    if options.columns is not None:
        raise UsageError(f"--columns describes a list file, and {path} is not one.")
    if path.is_dir():
        tables = voc.read_voc(path, charset, fixed)
    elif path.suffix.lower() == ".json":
        tables = {"": coco.read_coco(path, root, charset, fixed)}
    else:
        tables = yolo.read_yolo(path, root, charset, fixed)
    return {"": next(iter(tables.values()))} if len(tables) == 1 else tables


def _coco_in(folder: Path, split: str = "") -> Path | None:
    """With `split`, one whose name ends with that."""
    files = (file for each in ("", "annotations/") for file in folder.glob(f"{each}*.json"))
    few = sorted(islice((f for f in files if not is_litter(f.name)), _MOST_JSON_FILES + 1))
    named = [file for file in few if file.stem.endswith(split) and len(few) <= _MOST_JSON_FILES]
    # COCO itself has captions and keypoints beside its objects.
    preferred = [file for file in named if file.name.startswith("instances")] or named
    found = [*filter(coco.is_coco, preferred)]
    if len(found) > 1:
        raise SourceError(f"{folder} has both {found[0]} and {found[1]}. Give one as the source.")
    return found[0] if found else None


def read_folder(
    top: Path,
    split: str,
    options: SourceOptions,
    fixed: list[str] | None,
    exclude: Collection[Path],
) -> Table:
    """The images of a folder or of one of its splits, with whatever describes them."""
    folder, charset = top / split, options.charset
    if options.images_alone:
        table = scan_folder(folder, exclude)
    elif described := _described(top, split, options, fixed):
        table = described
    else:
        table = beside.with_partners(scan_folder(folder, exclude), charset, fixed)
        listed = folder / f"{table.root.name}_annotations.txt"
        if layouts.only_holds_images(table) and listed.is_file():
            table = beside.read_annotations(listed, table, charset)
        elif fixed is None and not table.boxes:
            layouts.require_classes(table)
    if table.described_by:
        del table.left_out["image with no caption"]  # It is among those that are not named.
        reason = f"image that {Path(table.described_by[0]).name} does not name"
        count_unread(folder, [table], exclude, reason)
    return table


def _described(
    top: Path, split: str, options: SourceOptions, fixed: list[str] | None
) -> Table | None:
    """By Hugging Face's metadata, or COCO's JSON."""
    folder, charset, columns = top / split, options.charset, options.columns
    for home, inner in dict.fromkeys([(folder, ""), (top, split)]):
        if metadata := beside.metadata_in(home):
            return beside.read_metadata(metadata, inner, options, fixed)
    if columns is not None:
        raise UsageError(f"--columns and --root describe a list file, and {top} is a folder.")
    if described := _coco_in(folder) or (_coco_in(top, split) if split else None):
        table = coco.read_coco(described, None, charset, fixed)
        table.notes.insert(0, f"Of {folder}, only the images that {described} names are read.")
        return table
    return None
