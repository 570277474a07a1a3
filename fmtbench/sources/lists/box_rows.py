"""A table with a row for each box, as a sample for each image or for each row."""

import re
from collections.abc import Sequence
from unicodedata import normalize

import numpy as np

from fmtbench.core.errors import UsageError
from fmtbench.sources.lists import numbers
from fmtbench.sources.lists.columns import BOX_TYPES, Assignment, Wanted, assign
from fmtbench.sources.lists.grid import Column, Grid
from fmtbench.sources.lists.labels import check_names
from fmtbench.sources.lists.numbers import CellError, mostly_numeric
from fmtbench.sources.roles import box_headings, suggests
from fmtbench.sources.samples.boxes import SHARES, Boxes, corners_of
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.labels import MOST_COUNTED, counting
from fmtbench.sources.samples.table import Table

_IN_SHARES = "No number of a box is above 1, so they are shares of its image."


def headed_box(grid: Grid) -> tuple[list[Column], bool] | None:
    """The four columns that are headed as a box, and whether they end in its size."""
    values = [c for c in grid.columns if not c.holds_files and numbers.mostly_numeric(c.cells)]
    names = [column.name for column in values]
    if not (headed := box_headings(names)):
        return None
    corners = [values[place] for place in headed[0]]
    # Beside x3 and y3, x1 to y2 are points too.
    points = {column for column in values if re.fullmatch(r"[xy]_?\d+", column.name)}
    return None if points > {*corners} else (corners, headed[1])


def add_row_boxes(table: Table, grid: Grid, corners: list[Column], sized: bool) -> None:
    """Each row stays a sample, with one box. Cells that are blank or span nothing give none."""
    mark = numbers.decimal_mark((column.cells for column in corners), grid.delimiter)
    cells = (("nan" if c in numbers.MISSING else c for c in column.cells) for column in corners)
    given = np.stack([numbers.parse(each, mark, "float32") for each in cells], axis=1)
    boxes, blank = corners_of(given, sized), ~np.isfinite(given)
    for row in np.flatnonzero(blank.any(1) & ~blank.all(1))[:1]:
        raise CellError(int(row), "its box lacks a number. Fill it in, or leave all four blank.")
    # Four like numbers, such as -1, stand for no box.
    for row in np.flatnonzero((boxes[:, 2:] < boxes[:, :2]).any(1) & (np.ptp(given, 1) > 0))[:1]:
        raise CellError(
            int(row),
            "its box ends before it begins. Correct it, or if these are plain numbers, say so as "
            f"in --columns values={corners[0].place}:float32:4.",
        )
    table.kinds["boxes"], table.boxes = "boxes", Boxes.of(np.arange(len(boxes) + 1), boxes)
    table.left_out["box of no size"] = len(boxes) - len(table.boxes.corners)
    if 0 < np.nanmax(given, initial=0) <= 1:
        table.boxes.sizes[:] = SHARES
        table.notes.append(_IN_SHARES)


def _chosen(grid: Grid, wanted: list[Wanted]) -> tuple[list[Column], bool, Column | None]:
    """The four columns of a box, whether they end in its size, and the column of its class."""
    [asked, *more] = [each for each in wanted if each.type in BOX_TYPES]
    rest = [each for each in wanted if each is not asked]
    if more or any(each.name != "label" and each.type != "skip" for each in rest):
        raise UsageError(
            "A table of boxes gives an image, its boxes and their labels. In --columns, name only "
            "the boxes, label:str, and NAME:skip for other columns."
        )
    values = [column for column in grid.columns if not column.holds_files]
    numeric = [column for column in values if mostly_numeric(column.cells)]
    if headed := box_headings([column.name for column in values]):
        corners, sized = [values[place] for place in headed[0]], headed[1]
        skipped = {each.name.lower() for each in rest if each.type == "skip"}
        values = [column for column in values if column.name not in skipped]
        if chosen := [each for each in rest if each.name == "label" and each.heading]:
            return corners, sized, assign(grid, chosen)[-1][1][0]
    elif len(numeric) == 4 == len(values) - 1 and not (rest or asked.heading or grid.header_line):
        corners, sized = numeric, asked.type == "xywh"
    else:
        given = {each.name: columns for each, columns in assign(grid, wanted)}
        corners, sized, values = given[asked.name], asked.type == "xywh", given.get("label", [])
    others = [column for column in values if column not in corners]
    labels = [c for c in others if not headed or suggests(c.name, "label", heading=True)]
    labels = labels or [column for column in others if column not in numeric]
    if len(labels) > 1:
        raise CellError(
            0,
            f"the class of a box could be its {labels[0].name} or its {labels[1].name}. Leave one "
            f"out, as in --columns boxes:boxes,{labels[1].name}:skip.",
        )
    return corners, sized, labels[0] if labels else None


def _names(
    label: Column | None, count: int, fixed: list[str] | None
) -> tuple[Sequence[str], list[str] | None]:
    """The name of each row's class, and the classes if they have an order of their own."""
    if label is None:
        return [fixed[0] if fixed else "object"] * count, None
    names = [normalize("NFC", cell) for cell in label.cells]
    given = {*names} - {""}
    numbered = all(name.isdecimal() and len(name) < len(str(MOST_COUNTED)) for name in given)
    if not (given and numbered) or given <= {*(fixed or ())}:
        return names, None
    classes = fixed or counting(max(map(int, given)) + 1)
    return [classes[int(n)] if n and int(n) < len(classes) else n for n in names], classes


def box_table(
    grid: Grid, wanted: list[Wanted], fixed: list[str] | None
) -> tuple[Table, Assignment]:
    corners, sized, label = _chosen(grid, wanted)
    if label and not any(each.name == "label" for each in wanted):
        check_names(label)
    files = next(column for column in grid.columns if column.holds_files)
    by_name = {c.name: c for c in grid.columns if c not in corners}
    sides = [by_name[name] for name in ("height", "width") if {"height", "width"} <= {*by_name}]
    mark = numbers.decimal_mark((c.cells for c in corners + sides), grid.delimiter)
    names, classes = _names(label, len(grid.lines), fixed)
    found = Collector(str(grid.path), grid.files.root, classes, fixed)
    rows, largest = dict[str, int](), 0.0
    numeric = (column.cells for column in corners + sides)
    for line, file, name, *cells in zip(grid.lines, files.cells, names, *numeric, strict=True):
        where = f"{grid.path}, line {line}"
        if file not in rows:
            rows[file] = found.image(grid.files.path(file))
            if (doubt := grid.files.doubt(file)) or not grid.files.exists(file):
                found.fail(rows[file], where, doubt or f"there is no image {file!r}")
        try:
            if sides and all(cells[4:]):
                found.state_size(rows[file], *numbers.each_number(cells[4:], mark))
            # A row with no numbers keeps an image that has no objects.
            if any(cells[:4]):
                box = [*numbers.each_number(cells[:4], mark)]
                found.box(rows[file], where, name, box, sized)
                largest = max(largest, *box)
        except CellError as error:
            found.fail(rows[file], where, error.problem.partition(". Correct")[0])
    table = found.table()
    if table.boxes and 0 < largest <= 1:
        table.boxes.sizes[:] = SHARES
        table.notes.append(_IN_SHARES)
    used = {"image": [files], "boxes": corners, "labels": [label] if label else [], "size": sides}
    return table, [(Wanted(name, "boxes"), own) for name, own in used.items() if own]
