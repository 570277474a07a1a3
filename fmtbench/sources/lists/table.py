"""From a list file to a source."""

from collections import Counter
from pathlib import Path
from unicodedata import normalize

import numpy as np

from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.sources.classes import numbered
from fmtbench.sources.lines import at_line
from fmtbench.sources.lists import numbers
from fmtbench.sources.lists.box_rows import box_table
from fmtbench.sources.lists.columns import BOX_TYPES, FILE_KINDS, Assignment, assign, parse_columns
from fmtbench.sources.lists.grid import Grid, read_grid
from fmtbench.sources.lists.json_lines import read_json_lines
from fmtbench.sources.lists.numbers import CellError
from fmtbench.sources.roles import box_headings
from fmtbench.sources.table import Table


def read_list(
    path: Path,
    columns: str | None,
    root: Path | None,
    charset: str | None,
    classes: list[str] | None = None,
    by_heading: bool = False,
) -> Table:
    """`classes` are those that the user has fixed, and `by_heading` is `assign`'s."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson")
    grid = (read_json_lines if is_json else read_grid)(path, root, charset)
    wanted = [] if columns is None else parse_columns(columns)
    try:
        if any(each.type in BOX_TYPES for each in wanted):
            return box_table(grid, wanted, classes)
        table = _table(grid, assign(grid, wanted, by_heading or is_json))
    except CellError as error:
        raise at_line(path, grid.lines[error.row], error.problem) from None
    if box_headings([column.name for column in grid.columns]):
        table.notes.append(
            "Each row is a sample, and its numbers are never rescaled. For a sample for each "
            "image, with boxes that follow it, pass --columns boxes:boxes."
        )
    return table


def _table(grid: Grid, assigned: Assignment) -> Table:
    table = Table(str(grid.path), grid.splitter.root, Strings.of([]), {}, {}, {})
    worded = (*FILE_KINDS, "str", "text")
    numeric = (c for w, columns in assigned if w.type not in worded for c in columns)
    mark = numbers.decimal_mark((column.cells for column in numeric), grid.splitter.delimiter)
    for wanted, columns in assigned:
        name, cells = wanted.name, columns[0].cells
        if columns[0].declared is dict:
            raise CellError(0, f"its {columns[0].name} is nested. Leave it out of --columns.")
        table.kinds[name] = wanted.type if wanted.type in (*FILE_KINDS, "text") else "array"
        if wanted.type in (*FILE_KINDS, "str"):
            for row in np.flatnonzero(np.diff(cells.offsets) == 0)[:1].tolist():
                raise CellError(row, f"its {name} is missing. Fill it in, or remove the line.")
        if wanted.type in FILE_KINDS:
            for row, cell in enumerate(cells):
                if not grid.splitter.is_file(cell):
                    raise CellError(row, f"{cell!r} is not a file. Correct it, or remove the line.")
            table.paths[name] = Strings.of(map(grid.splitter.path, cells))
        elif wanted.type == "text":
            table.texts[name] = columns[0].texts
            if empty := int((np.diff(table.texts[name].offsets) == 0).sum()):
                table.notes.append(f"The {name} is empty for {counted(empty, 'sample')}.")
        elif wanted.type == "str":
            table.classes, table.values[name] = numbered([normalize("NFC", cell) for cell in cells])
        else:
            parsed = [numbers.parse(column.cells, mark, wanted.type) for column in columns]
            table.values[name] = np.stack(parsed, axis=1) if wanted.count else parsed[0]
    used = {id(column) for _, columns in assigned for column in columns}
    unused = (column.name for column in grid.columns if id(column) not in used)
    table.left_out = Counter(f"column {name!r}" if name else "unnamed column" for name in unused)
    table.keys = next(iter(table.paths.values()))
    return table
