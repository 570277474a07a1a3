"""A list file as columns of text."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings, StringsBuilder
from fmtbench.sources.files.lines import at_line, read_lines
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.lists.files import Files, places
from fmtbench.sources.lists.header import header_of, headers_in
from fmtbench.sources.lists.numbers import looks_numeric, only_numbers
from fmtbench.sources.lists.rows import SPACES, Line, Row, rows_of, with_phrases
from fmtbench.sources.roles import suggests

# In order of preference, where two fit a file equally well.
DELIMITERS = ("\t", ";", ",", "|", SPACES)
_SNIFFED_LINES = 50
_MARKDOWN = re.compile(r"```|\|? ?:?-{2,}:? ?\|")


@dataclass(eq=False)
class Column:
    # In lower case, or empty where the file has no header.
    name: str
    # Counted from 1.
    place: int
    # As they were written, and without the spaces around a name or a number.
    texts: Strings
    cells: Strings
    holds_files: bool = False
    # What a JSON file says that it holds: str, float, or dict for anything nested.
    declared: type | None = None

    def __str__(self) -> str:
        return f"column {self.name or self.place!r:.60}"


@dataclass(frozen=True)
class Grid:
    path: Path
    delimiter: str
    files: Files
    columns: list[Column]
    # The line of each row.
    lines: Sequence[int]
    header_line: int | None = None
    # The other lines that hold anything.
    left_out: Counter[str] = field(default_factory=Counter)

    def take(self, rows: Array) -> "Grid":
        columns = [
            replace(c, texts=c.texts.take(rows), cells=c.cells.take(rows)) for c in self.columns
        ]
        return replace(self, columns=columns, lines=np.asarray(self.lines)[rows].tolist())


def read_grid(path: Path, root: Path | None, charset: str | None) -> Grid:
    (delimiter, files), above = _sniff(path, charset, root), list[Row]()
    rows = rows_of(path, read_lines(path, charset, blank=True), delimiter, files)
    for first in rows:
        if any(map(files.is_file, first.cells)) and not _is_comment(first, files):
            break
        above.append(first)
    else:
        raise SourceError(f"{path} names no images outside its comments. Remove their #.")
    rows, raw = chain([first], rows), headers_in(above, first.cells, delimiter)
    # Under `path label split`, "cat train" is two cells.
    if delimiter == SPACES and not any(header.rank[1] for header in raw):
        rows = (with_phrases(row, files) for row in rows)
    head = [*islice(rows, _SNIFFED_LINES)]
    header, model = header_of(path, above, head, delimiter, files), head[0].cells
    names = header.names if header and header.names else [""] * len(model)
    left_out = Counter({"title or comment line": len(above) - bool(header)})
    builders, numbers, hashed = [StringsBuilder() for _ in names], array("q"), list[int]()
    for row in chain(head, rows):
        again = header is not None and row.text == header.row.text
        if again or _is_comment(row, files):
            left_out["repeated header" if again else "title or comment line"] += 1
            continue
        cells = row.cells
        if delimiter == SPACES and len(cells) > len(names):
            cells = with_phrases(row, files).cells
        if any(cells[len(names) :]) or (len(cells) < len(names) and any(model[len(cells) :])):
            against = "the header" if any(names) else f"line {first.number}"
            problem = (
                f"it has {len(cells)} columns, and {against} has {len(names)}. Give every line the "
                "same columns, and quote any name that holds the separator."
            )
            raise at_line(path, row.number, problem)
        numbers.append(row.number)
        hashed += [row.number] * (row.text.lstrip().startswith("#") and not files.exists(cells[0]))
        for builder, cell in zip(builders, chain(cells, repeat("")), strict=False):
            builder.append(cell)
    if 0 < len(hashed) < len(numbers):
        problem = "it could be a comment or a sample. Put a space after its #, or quote that cell."
        raise at_line(path, hashed[0], problem)
    built = zip(names, (builder.build() for builder in builders), strict=True)
    kept = enumerate(((name, texts) for name, texts in built if name or texts.text), 1)
    columns = [Column(name, place, texts, stripped(texts)) for place, (name, texts) in kept]
    for column in _of_files(path, columns, files):
        column.holds_files = True
    return Grid(path, delimiter, files, columns, numbers, header and header.row.number, +left_out)


def stripped(texts: Strings) -> Strings:
    return Strings.of(map(str.strip, texts)) if re.search(rb"\s", texts.text) else texts


def _is_comment(row: Row, files: Files) -> bool:
    """`#dog,b.png` is not certain to be one, since a class or a caption may begin that way."""
    if not row.cells[0].startswith("#") or files.exists(row.cells[0]):
        return False
    text = row.text.lstrip()
    certain = re.match(r"#+\s", text) or (text[0] == "#" and named_as_file(row.cells[0]))
    return bool(certain) or not any(map(files.exists, row.cells))


def _of_files(path: Path, columns: list[Column], files: Files) -> list[Column]:
    def holds_files(column: Column) -> bool:
        some = column.cells[:_SNIFFED_LINES]
        if not files.by_name and all(map(looks_numeric, some)):
            return False
        # A caption may end in a file's name.
        mostly = 2 * sum(map(files.is_file, some)) >= len(some)
        return files.exists(some[0]) or (mostly and not suggests(column.name, "text", True))

    found = [*filter(holds_files, columns)] or [c for c in columns if files.is_file(c.cells[0])]
    whole = [c for c in found if not files.by_name or named_as_file(c.cells[0])]
    if whole or len(found) == 1:
        return whole or found
    # Ids, where a label or a row number may be the name of a file too.
    headed = [column for column in found if suggests(column.name, "path", True)]
    distinct = [c for c in headed or found if len({*c.cells}) == len(c.cells)] or headed or found
    if len(distinct) > 1:
        raise SourceError(
            f"In {path}, {distinct[0]} or {distinct[1]} could name the images. Head the right one "
            "`image`, and the others otherwise, or write its names with their extensions."
        )
    return distinct


def _sniff(path: Path, charset: str | None, root: Path | None) -> tuple[str, Files]:
    """The delimiter and the place under which the most lines name files that exist."""
    head = list(islice(read_lines(path, charset), _SNIFFED_LINES))
    for number in (number for number, line in head[:8] if _MARKDOWN.match(line)):
        raise at_line(path, number, "it is Markdown. Save the rows alone, as CSV.")
    for some in places(path, root):
        ways = ((mark, files) for files in some for mark in DELIMITERS)
        fitting = [(score, way) for way in ways if (score := _score(path, head, *way))[0]]
        roots = sorted({files.root for _, (_, files) in fitting})
        if len(roots) > 1:
            raise SourceError(
                f"The files of {path} are in both {roots[0]} and {roots[1]}. "
                "Say which is meant with --root."
            )
        if fitting:
            return max(fitting, key=lambda pair: pair[0])[1]
    start = root or path.parent
    for line in head:
        cells = (cell for mark in DELIMITERS for cell in _cells(path, line, mark, Files(start)))
        for cell in filter(named_as_file, cells):
            problem = f"there is no {cell!r:.200} in {start}. Give its folder with --root."
            raise at_line(path, line[0], problem)
    raise SourceError(
        f"{path} names no images. Each line needs the path of an image or a .npy file, or its name "
        f"without the extension. If they are not under {start}, give their folder with --root."
    )


def _cells(path: Path, line: Line, delimiter: str, files: Files) -> list[str]:
    """The first and last few, of a line that may end within a quoted cell."""
    for text in (line[1], line[1] + '"'):
        with suppress(SourceError):
            rows = rows_of(path, [(line[0], text)], delimiter, files)
            return [cell.strip() for row in rows for cell in row.cells[:12] + row.cells[12:][-4:]]
    return []


def _score(path: Path, lines: list[Line], delimiter: str, files: Files) -> tuple[int, int, int]:
    """Lines that name an existing file, how many they name, and how few numbers stay joined."""
    rows = [_cells(path, line, delimiter, files) for line in lines]
    found = [sum(map(files.exists, row)) for row in rows]
    joined = sum(" " in cell and only_numbers(cell) for row in rows for cell in row)
    return sum(map(bool, found)), sum(found), -joined
