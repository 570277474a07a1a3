"""Numbers in a list file, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

import numpy as np

from fmtbench.core.columns import Array

_NUMERIC = re.compile(r"[-+\u2212]?(?:(?=[.,]?\d)[\d.,]+(?:e[-+]?\d{1,4})?|inf|nan)", re.IGNORECASE)
# These read as a number with either mark: 1.234 may be a thousand times more than it seems.
_DOUBTFUL = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    ".": re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?\d{1,3}(\.\d{3})+(,\d*)?"),
}
# As pandas, R and spreadsheets write a value that is not there.
MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL"})


class CellError(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def looks_numeric(cell: str) -> bool:
    return cell.isdecimal() or _NUMERIC.fullmatch(cell) is not None


def only_numbers(cell: str) -> bool:
    """One number, or several with spaces between them."""
    return bool(cell) and all(map(looks_numeric, cell.split()))


def mostly_numeric(column: Sequence[str]) -> bool:
    """So that one typo is an error, and does not turn a column of numbers into class names."""
    cells = [cell for cell in column[:: len(column) // 200 + 1] if cell not in MISSING]
    return 2 * sum(map(only_numbers, cells)) >= len(cells)


def decimal_mark(columns: Iterable[Iterable[str]], delimiter: str) -> str:
    """The one mark that all the numbers of a file use."""
    plain: dict[str, tuple[int, str]] = {}
    doubtful: dict[str, tuple[int, str]] = {}
    for column in columns:
        for row, cell in enumerate(column):
            last = max(cell.rfind("."), cell.rfind(","))
            if last >= 0 and cell.count(cell[last]) == 1 and looks_numeric(cell):
                (doubtful if _DOUBTFUL.fullmatch(cell) else plain).setdefault(
                    cell[last], (row, cell)
                )
    if len(plain) == 2:
        (_, first), (row, second) = sorted(plain.values())
        raise CellError(row, f"{second!r} and {first!r} use different decimal marks. Use one.")
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    usual = "," if delimiter == ";" else "."
    mark = next(iter(plain), usual)
    for other in doubtful.keys() - {mark}:
        row, cell = doubtful[other]
        raise CellError(
            row,
            f"in {cell!r}, {other!r} could mark decimals or thousands. Write numbers with no "
            "thousands separators, or give this one a fourth decimal.",
        )
    return mark


def parse(column: Iterable[str], mark: str, dtype: str | None) -> Array:
    """With no dtype, float32 if any number has a fraction and otherwise int64."""
    values = list(each_number(column, mark))
    if dtype is None:
        fractional = any(isinstance(value, float) and np.isfinite(value) for value in values)
        dtype = "float32" if fractional else "int64"
    kind = np.dtype(dtype).kind
    if kind == "f":
        low, high = float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    else:
        low, high = (0, 1) if kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for row, value in enumerate(values):
        if isinstance(value, float) and not np.isfinite(value) and kind == "f":
            continue
        if not low <= value <= high or (kind != "f" and not isinstance(value, int)):
            raise CellError(row, f"{value} does not fit {dtype}. Choose its type with --columns.")
    return np.array(values, dtype)


def each_number(column: Iterable[str], mark: str) -> Iterator[int | float]:
    for row, cell in enumerate(column):
        if cell.isdecimal() and len(cell) < 40:
            yield int(cell)
            continue
        text = cell.replace("\u2212", "-")
        if _GROUPED[mark].fullmatch(text):
            text = text.replace("," if mark == "." else ".", "")
        try:
            if not looks_numeric(cell):
                raise ValueError
            value = float(text := text.replace(mark, "."))
        except ValueError:
            found = f"{cell!r:.200} is not a number" if cell else "a value is missing"
            blanks = "say what such a cell stands for, as in --columns blank=nan or blank=-1"
            way = blanks if cell in MISSING else "describe the list with --columns"
            raise CellError(row, f"{found}. Correct it, or {way}.") from None
        whole = value.is_integer() and Decimal(text) == int(Decimal(text))
        yield int(Decimal(text)) if whole else value
