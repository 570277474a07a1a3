"""Which column of a list is the label. Where two are likely, neither is chosen."""

import re
from itertools import pairwise
from unicodedata import normalize

from fmtbench.sources.lists.grid import Column, Grid
from fmtbench.sources.lists.numbers import MISSING, CellError, mostly_numeric
from fmtbench.sources.roles import suggests

_COMMENTED = re.compile(r"\s(#|//)|#\s|\w\w#\w|^(//|[;%])")


def choose_label(grid: Grid, columns: list[Column]) -> tuple[Column | None, list[Column]]:
    """The column so headed, or else the first. Then come those that could hold other values."""
    label, rest = headed_label(columns), other_columns(grid, columns)
    if label is None and rest:
        label, *rest = rest
        for other in (column for column in rest if not mostly_numeric(column.cells)):
            raise _either(label, other)
        # Of several numbers with headings, none is likelier than another.
        equal = label.name and rest and mostly_numeric(label.cells)
        if equal or suggests(label.name, "no label", heading=True):
            raise _either(label, *rest[-1:], run=1 + len(rest))
        if rest and label.place == 1 and _numbers_rows(label):
            raise _either(label, rest[-1])
    if label and not mostly_numeric(label.cells):
        check_names(label)
    return label, rest


def other_columns(grid: Grid, columns: list[Column]) -> list[Column]:
    """Those that are not empty, not headed as a label, and not the numbers of rows."""
    # pandas and R leave the heading of their row numbers empty.
    headed = next((column.place for column in grid.columns if column.name), 0)
    return [
        column
        for column in columns
        if column.cells.text and not suggests(column.name, "label", heading=True)
        if column.place >= headed and not _is_index(column)
    ]


def headed_label(columns: list[Column]) -> Column | None:
    """`label` beside `label_name` is no doubt, if each value of one goes with one of the other."""
    found = [column for column in columns if suggests(column.name, "label", heading=True)]
    label = min(found, key=lambda column: column.name != "label", default=None)
    for other in found:
        if label and other is not label:
            pairs = {*zip(label.cells, other.cells, strict=True)}
            same = len(pairs) == len({*label.cells}) == len({*other.cells})
            kin = label.name[:5] == other.name[:5] and ("name" in label.name) != (
                "name" in other.name
            )
            if not (same and kin):
                raise _either(label, other)
    return label


def doubt_of(label: Column, captioned: bool) -> str:
    """Why a label that no heading or option chose may not be one, or nothing."""
    if suggests(label.name, "label", heading=True):
        return ""
    way = "Choose another with --columns label=COLUMN:int64, or none with --columns label:skip."
    fractions = any("." in cell.rstrip("0").rstrip(".") for cell in label.cells)
    if 2 < len(label.cells) == len({*label.cells}) and not fractions:
        return f"No two samples have the same label, so {label} may only number the rows. {way}"
    return f"Beside the captions, {label} was taken as the label. {way}" * captioned


def check_names(label: Column) -> None:
    """Typed labels drift, and "Cat" beside "cat" would silently make another class."""
    spellings: dict[str, str] = {}
    for row, cell in enumerate(label.cells):
        first = spellings.setdefault(normalize("NFKC", cell).casefold().rstrip("."), cell)
        if normalize("NFC", first) != normalize("NFC", cell):
            doubt = f"is {cell!r} the same class as {first!r}? Spell them alike"
        elif _COMMENTED.search(cell):
            doubt = f"does {cell!r:.200} hold a comment? Give that a line that starts with #"
        elif cell and cell in MISSING:
            doubt = f"is {cell!r} a missing label? Fill it in or remove the line"
        else:
            continue
        way = f"--columns label={label.place}:str"
        raise CellError(row, f"{doubt}, or take the classes as they are with {way}.")


def _either(*columns: Column, run: int = 1) -> CellError:
    """`run` is the number of columns, from the first of these on, that could be one vector."""

    def option(column: Column) -> str:
        plain = len({each.name for each in columns}) == len(columns)
        heading = column.name if plain and re.fullmatch(r"\w+", column.name) else column.place
        whole = all(cell.lstrip("-").removesuffix(".0").isdecimal() for cell in column.cells)
        kind = "int64" if whole else "float32" if mostly_numeric(column.cells) else "str"
        return f"--columns label={heading}:{kind}"

    values = " or ".join(f"{column.cells[0]!r:.80}" for column in columns)
    vector = f" For all {run} as a vector, pass --columns label={columns[0].place}:float32:{run}."
    return CellError(
        0,
        f"the label could be {values}, in {' or '.join(map(str, columns))}. Say which with "
        f"{' or '.join(map(option, columns))}.{vector * (run > 1)} For none, pass --columns "
        "label:skip.",
    )


def _is_index(column: Column) -> bool:
    return suggests(column.name, "key", heading=True) and len({*column.cells}) == len(column.cells)


def _numbers_rows(column: Column) -> bool:
    """Row numbers differ from each other, or count up again where tables were joined."""
    cells = [cell.removesuffix(".0").rstrip(".") for cell in column.cells]
    if not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return False
    steps = sum(int(after) - int(before) == 1 for before, after in pairwise(cells))
    return 10 * len({*cells}) >= 9 * len(cells) or 2 * steps >= len(cells)
