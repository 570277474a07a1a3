"""Lists and other text in a copy. Only the cells that hold coordinates or sizes change."""

import re
from collections.abc import Iterator
from itertools import islice

from fmtbench.conversion.folder.cells import NUMBER, Table, is_measured
from fmtbench.conversion.folder.scales import Scales
from fmtbench.conversion.folder.settings import UntrueError
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.lists.columns import BOX_TYPES, FILE_KINDS, parse_columns
from fmtbench.sources.lists.grid import DELIMITERS
from fmtbench.sources.lists.numbers import looks_numeric
from fmtbench.sources.lists.rows import tidy

Row = list[re.Match[str]]
_HEAD_LINES, _NEAR = 50, 200
_WORD = re.compile(r"(?<!\S)[^\W\d_]+[.,]?(?!\S)")
_NUMBERS = re.compile(
    rf"(?<![\w./-]){NUMBER.pattern}(?:[ \t,;|:()\[\]\"]+{NUMBER.pattern})+(?![\w./-])", re.I
)


def table_document(key: str, text: str, scales: Scales) -> str:
    delimiter = delimiter_of(text)
    rows = [*islice(rows_of(text, delimiter), _HEAD_LINES)]
    start, names = _header([*map(cells_of, rows)], scales.settings.columns)
    if not names:
        _require_no_boxes(text, scales.settings.cuts)
        return text
    if not any(map(is_measured, names)):
        return text
    rows = [row for row in islice(rows_of(text, delimiter), start, None) if len(row) > 1]
    table = Table(key, names, [*map(cells_of, rows)], scales, delimiter)
    pieces, done = [], 0
    for row, cells in zip(rows, table.rows, strict=True):
        for place, new in sorted(table.changes(cells).items()):
            cell = row[place]
            pieces += [text[done : cell.start(1)], cell[1].replace(tidy(cell[1]), new)]
            done = cell.end(1)
    return "".join([*pieces, text[done:]])


def rows_of(text: str, delimiter: str) -> Iterator[Row]:
    """The cells where they lie, since the csv module would write the others back otherwise."""
    mark, row = re.escape(delimiter), Row()
    cells = rf' *("[^"]*(?:""[^"]*)*"(?=[{mark}\r\n]|\Z)|[^{mark}\r\n]*)(?:({mark})|[\r\n]+|\Z)'
    for cell in re.finditer(cells, text):
        row.append(cell)
        if not cell[2]:
            yield from [row] * any(each[1] for each in row)
            row = []


def cells_of(row: Row) -> list[str]:
    return [tidy(cell[1]) for cell in row]


def delimiter_of(text: str) -> str:
    head = "\n".join(text[: 1 << 20].splitlines()[:_HEAD_LINES])
    return max(DELIMITERS, key=lambda mark: _tidiness(head, mark))


def _tidiness(head: str, delimiter: str) -> int:
    """How many rows have the most usual number of cells, unless that is one."""
    widths = [len(row) for row in rows_of(head, delimiter) if len(row) > 1]
    return max(map(widths.count, widths), default=0)


def _header(rows: list[list[str]], columns: str | None) -> tuple[int, list[str]]:
    """The first row of samples, and the headings: the table's own, or those of --columns."""

    def is_sample(row: list[str]) -> bool:
        return any(looks_numeric(cell) or named_as_file(cell) for cell in row)

    start = next((number for number, row in enumerate(rows) if is_sample(row)), min(1, len(rows)))
    first = rows[start] if start < len(rows) else []
    for row in rows[:start][::-1]:
        # R writes no heading above its row names.
        if len(row) > 1 and len(first) - len(row) in (0, 1):
            names = (re.sub("(?<=[a-z])(?=[A-Z])", "_", c).lstrip("#\ufeff ").lower() for c in row)
            return start, [""] * (len(first) - len(row)) + [*map(tidy, names)]
    wanted = [w for w in parse_columns(columns)[0] if w.type not in FILE_KINDS] if columns else []
    spelled = {"boxes": ["xmin", "ymin", "xmax", "ymax"], "xywh": ["x", "y", "w", "h"]}
    given = [n for w in wanted for n in spelled.get(str(w.type), ["other"] * (w.count or 1))]
    values = [place for place, cell in enumerate(first) if not named_as_file(cell)]
    if not any(w.type in BOX_TYPES for w in wanted) or len(given) > len(values):
        return start, []
    if len(given) < len(values):  # What it leaves out must be words, such as a class.
        values = [place for place in values if looks_numeric(first[place])]
    named = dict(zip(values, given, strict=True)) if len(values) == len(given) else {}
    return start, [named.get(place, "") for place in range(len(first))] * bool(named)


def _require_no_boxes(text: str, cuts: bool) -> None:
    """YOLO's lines pass: a class, then shares of the image, and a visibility of up to 2."""
    for found in _NUMBERS.finditer(text):
        numbers = [abs(float(each)) for each in NUMBER.findall(found[0])]
        large = [number for number in numbers if number > 2 or (cuts and number % 1)]
        if len(large) < 2 or not (len(numbers) > 3 or all(number % 1 for number in numbers)):
            continue
        before = text[max(0, found.start() - _NEAR) : found.start()].rpartition("\n")[2]
        after = text[found.end() : found.end() + _NEAR].partition("\n")[0]
        if len(_WORD.findall(f"{before} {after}")) < len(numbers):  # Or else it is a sentence.
            line = text.count("\n", 0, found.start()) + 1
            raise UntrueError(
                f"{found[0]!r:.60} in line {line} could be coordinates (for boxes, head their "
                "columns or name them in --columns, and use --fit shorter or stretch)"
            )
