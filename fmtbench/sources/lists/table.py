"""From a list file to a source."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.sources.files.lines import at_line
from fmtbench.sources.lists import numbers
from fmtbench.sources.lists.box_rows import add_row_boxes, box_table, headed_box
from fmtbench.sources.lists.columns import (
    BOX_TYPES,
    FILE_KINDS,
    Assignment,
    Wanted,
    assign,
    parse_columns,
    unskipped,
)
from fmtbench.sources.lists.grid import Column, Grid, read_grid
from fmtbench.sources.lists.json_lines import read_json_lines
from fmtbench.sources.lists.labels import doubt_of
from fmtbench.sources.lists.numbers import CellError
from fmtbench.sources.options import NO_LABELS, Request
from fmtbench.sources.roles import is_folder_of, suggests
from fmtbench.sources.samples.labels import numbered
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import is_split, split_of
from fmtbench.sources.summary import some_of


def read_list(path: Path, request: Request, by_heading: bool = False, under: str = "") -> Table:
    """`by_heading` is `assign`'s. With `under`, only the images in that folder are taken."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".parquet")
    grid = (read_json_lines if is_json else read_grid)(path, request.root, request.charset)
    wanted, blank = ([], None) if request.columns is None else parse_columns(request.columns)
    if under:
        paths = map(grid.files.path, next(c for c in grid.columns if c.holds_files).cells)
        grid = grid.take(np.flatnonzero([each.startswith(f"{under}/") for each in paths]))
        if not grid.lines:
            raise SourceError(f"{path} names no image in {under}. Add them, or move that away.")
    # A test set's labels are often withheld.
    labels = [column.cells.text for column in grid.columns if suggests(column.name, "label", True)]
    is_test = any(
        split_of(n) == "test" and is_split(n) for n in (under, path.stem, path.parent.name)
    )
    if labels and not any(labels) and is_test and not wanted:
        wanted = parse_columns(NO_LABELS)[0]
    for column in grid.columns:
        if blank and not column.holds_files and numbers.mostly_numeric(column.cells):
            column.cells = Strings.of(blank if c in numbers.MISSING else c for c in column.cells)
    try:
        if any(each.type in BOX_TYPES for each in wanted):
            table, assigned = box_table(grid, wanted, request.classes)
        else:
            table, assigned = _rows(
                grid, wanted, blank, by_heading or is_json, request.finds_targets
            )
    except CellError as error:
        raise at_line(path, grid.lines[error.row], error.problem) from None
    own = {each.name: columns for each, columns in assigned}
    if request.root is None and "image" in own:
        _require_no_derived(path, table, own["image"][0].cells[0])
    for doubt in filter(None, _doubts(grid, own, {each.name for each in wanted})):
        table.doubt(doubt)
    used = {column for columns in own.values() for column in columns}
    kept = [] if "labels" in table.kinds else unskipped(grid, wanted)
    table.columns = {column.name: _typed(column, grid) for column in kept}
    if others := [str(column) for column in kept if column not in used]:
        table.notes.append(
            f"Kept beside the samples, in dataset.columns: {some_of(others)}. "
            "--columns NAME:skip leaves one out."
        )
    table.notes.append(_reading(grid, own))
    table.described_by = [str(path)]
    named = {name: [column.name for column in columns] for name, columns in own.items()}
    table.headings = {
        n: h
        for n, h in named.items()
        if all(h) and len({*h}) == len(h) and n != "boxes" and "labels" not in table.kinds
    }
    used.update(kept)
    table.left_out += grid.left_out + Counter(str(c) for c in grid.columns if c not in used)
    return table


def _require_no_derived(path: Path, table: Table, cell: str) -> None:
    """Masks have their images' names, so a search for those may find the masks instead."""
    ends = (os.path.dirname(table.path("image", row)) for row in (0, len(table) - 1))
    folder = os.path.commonpath([*ends])
    searched = (
        step for step in Path(os.path.relpath(folder, path.parent)).parts if step not in cell
    )
    if any(is_folder_of(step, "derived") for step in searched):
        raise SourceError(
            f"The files that {path} names were found in {folder}, which looks as if it holds what "
            "was made from the images. Give the images' folder with --root, even if it is that one."
        )


def _doubts(grid: Grid, fields: dict[str, list[Column]], asked: set[str]) -> Iterator[str]:
    if "label" in fields.keys() - asked:
        yield doubt_of(fields["label"][0], "text" in fields)
    axes = [column.name for column in fields.get("values", ()) if column.name in [*"xyzwh"]]
    if "values" not in asked and axes != sorted(axes, key="xyzwh".index):
        yield f"The `values` of {grid.path} are {', '.join(axes)}, in that order."
    for column in (c for c in grid.columns if suggests(c.name, "no label", heading=True)):
        if len(names := {*column.cells}) > 1 and all(map(split_of, names)):
            yield (
                f"The {column} of {grid.path} names the splits {some_of(sorted(names))}, and all "
                "its rows were read as one dataset. To keep them apart, make a list for each."
            )


def _typed(column: Column, grid: Grid) -> Array | Strings:
    for dtype in ("int64", "float64"):
        with suppress(CellError):
            mark = numbers.decimal_mark([column.cells], grid.delimiter)
            return numbers.parse(column.cells, mark, dtype)
    return column.texts


def _rows(
    grid: Grid, wanted: list[Wanted], blank: str | None, by_heading: bool, finds_boxes: bool
) -> tuple[Table, Assignment]:
    """A sample for each row. Unless fields are asked for, columns headed as a box are one."""
    of_files = [each for each in wanted if each.type in FILE_KINDS]
    files = assign(replace(grid, columns=[c for c in grid.columns if c.holds_files]), of_files)
    has_image = any((each.name, each.type) == ("image", "image") for each, _ in files)
    unasked = all(
        each in of_files or (each.name, each.type) == ("label", "skip") for each in wanted
    )
    box = headed_box(grid) if finds_boxes and has_image and unasked else None
    rest = [column for column in grid.columns if not box or column not in box[0]]
    assigned = assign(replace(grid, columns=rest), wanted, by_heading)
    table = _table(grid, assigned, blank)
    if box is None:
        return table, assigned
    add_row_boxes(table, grid, *box)
    if len({*table.keys}) < len(table):
        table.notes.append(
            "Each row is a sample with one box. For a sample for each image, with all its boxes, "
            "pass --columns boxes:boxes."
        )
    return table, [*assigned, (Wanted("boxes", "boxes"), box[0])]


def _reading(grid: Grid, fields: dict[str, list[Column]]) -> str:
    header = f", whose header is line {grid.header_line}" if grid.header_line else ""
    parts = (f"{name} from {some_of([*map(str, own)])}" for name, own in fields.items())
    where = "were found by their names, anywhere under" if grid.files.by_name else "start in"
    return (
        f"Read {grid.path}{header}: {some_of([*parts], 12, '; ')}. "
        f"Its paths {where} {grid.files.root}."
    )


def _table(grid: Grid, assigned: Assignment, blank: str | None) -> Table:
    table = Table(str(grid.path), grid.files.root, Strings.of([]), {}, {}, {})
    worded = (*FILE_KINDS, "str", "text")
    numeric = (c for w, columns in assigned if w.type not in worded for c in columns)
    mark = numbers.decimal_mark((column.cells for column in numeric), grid.delimiter)
    for wanted, columns in assigned:
        name, cells = wanted.name, columns[0].cells
        if columns[0].declared is dict:
            raise CellError(0, f"its {columns[0].name} is nested. Pass --columns {name}:skip.")
        table.kinds[name] = wanted.type if wanted.type in (*FILE_KINDS, "text") else "array"
        if wanted.type in (*FILE_KINDS, "str") or (name == "label" and not cells.text):
            for row in np.flatnonzero(np.diff(cells.offsets) == 0)[:1].tolist():
                way = f" For no labels, pass --columns {NO_LABELS}." * (name == "label")
                raise CellError(row, f"its {name} is missing. Fill it in, or remove the line.{way}")
        if wanted.type in FILE_KINDS:
            for row, cell in enumerate(cells):
                if (doubt := grid.files.doubt(cell)) or not grid.files.is_file(cell):
                    wrong = f"{cell!r:.200} is not a file. Correct it, or remove the line"
                    raise CellError(row, f"{doubt or wrong}.")
            table.paths[name] = Strings.of(map(grid.files.path, cells))
        elif wanted.type == "text":
            table.texts[name] = columns[0].texts
            table.kinds[name] = "texts" if columns[0].declared is list else "text"
            if empty := int((np.diff(table.texts[name].offsets) == 0).sum()):
                table.notes.append(f"The {name} is empty for {counted(empty, 'sample')}.")
        elif wanted.type == "str":
            table.classes, table.values[name] = numbered([normalize("NFC", cell) for cell in cells])
        else:
            gaps = (blank == "nan" or name != "label") and re.search(rb"(?i)nan|inf", cells.text)
            dtype = wanted.type or ("float32" if gaps else None)
            parsed = [numbers.parse(column.cells, mark, dtype) for column in columns]
            table.values[name] = np.stack(parsed, axis=1) if wanted.count else parsed[0]
    return replace(table, keys=next(iter(table.paths.values())))
