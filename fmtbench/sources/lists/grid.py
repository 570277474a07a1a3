"""A list file as columns of text."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings, StringsBuilder
from fmtbench.sources.files.lines import at_line, read_lines
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.lists.files import Files, places
from fmtbench.sources.lists.header import header_in, header_of
from fmtbench.sources.lists.numbers import only_numbers
from fmtbench.sources.lists.rows import SPACES, Line, Splitter, tidy
from fmtbench.sources.roles import suggests

# In order of preference, where two fit a file equally well.
DELIMITERS = ("\t", ";", ",", "|", SPACES)
_SNIFFED_LINES = 50


@dataclass(eq=False)
class Column:
    # In lower case, or empty where the file has no header.
    name: str
    # Counted from 1.
    place: int
    # As they were written, and tidied to read as names or numbers.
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


def read_grid(path: Path, root: Path | None, charset: str | None) -> Grid:
    splitter, above = _sniff(path, charset, root), list[Line]()
    records, files = splitter.records(path, read_lines(path, charset, blank=True)), splitter.files
    for start, line in records:
        first = splitter.cells(line)
        if any(map(files.is_file, first)) and not _is_comment(line, first, files):
            break
        above.append((start, line))
    else:
        raise SourceError(f"{path} names no images outside its comments. Remove their #.")
    # Under `path label split`, "cat train" is two cells.
    words = (apart := replace(splitter, phrases=False)).cells(line)
    if words != first and any(each.rank[1] for each in header_in(above, words, apart)):
        splitter, first = apart, words
    head = [(start, line), *islice(records, _SNIFFED_LINES)]
    header = header_of(path, above, [splitter.cells(line) for _, line in head], splitter)
    names = header.names if header and header.names else [""] * len(first)
    against = "the header" if any(names) else f"line {start}"
    left_out = Counter({"title or comment line": len(above) - bool(header)})
    again = {line for number, line in above if header and number == header.line}
    builders, numbers, hashed = [StringsBuilder() for _ in names], array("q"), list[int]()
    for number, line in chain(head, records):
        texts = splitter.texts(line)
        if line in again or _is_comment(line, texts, files):
            left_out["repeated header" if line in again else "title or comment line"] += 1
            continue
        if any(texts[len(names) :]) or (len(texts) < len(names) and any(first[len(texts) :])):
            problem = (
                f"it has {len(texts)} columns, and {against} has {len(names)}. Give every line the "
                "same columns, and quote any name that holds the separator."
            )
            raise at_line(path, number, problem)
        numbers.append(number)
        hashed += [number] * (line.lstrip().startswith("#") and not files.exists(texts[0]))
        for builder, text in zip(builders, texts + [""] * len(names), strict=False):
            builder.append(text)
    if 0 < len(hashed) < len(numbers):
        problem = "it could be a comment or a sample. Put a space after its #, or quote that cell."
        raise at_line(path, hashed[0], problem)
    built = zip(names, (builder.build() for builder in builders), strict=True)
    kept = enumerate(((name, texts) for name, texts in built if name or texts.text), 1)
    columns = [Column(name, place, texts, _tidied(texts)) for place, (name, texts) in kept]
    for column in _of_files(path, columns, files):
        column.holds_files = True
    header_line = header.line if header else None
    return Grid(path, splitter.delimiter, files, columns, numbers, header_line, +left_out)


def _tidied(texts: Strings) -> Strings:
    return Strings.of(map(tidy, texts)) if re.search(rb"""["'`\s]""", texts.text) else texts


def _is_comment(line: str, cells: list[str], files: Files) -> bool:
    """`#dog,b.png` is not certain to be one, since a class or a caption may begin that way."""
    if not cells[0].startswith("#") or files.exists(cells[0]):
        return False
    unquoted = line.lstrip().startswith("#")
    certain = unquoted and (line.lstrip("# ") != line.lstrip("#") or named_as_file(cells[0]))
    return certain or not any(files.exists(tidy(cell)) for cell in cells)


def _of_files(path: Path, columns: list[Column], files: Files) -> list[Column]:
    def holds_files(column: Column) -> bool:
        some = column.cells[:_SNIFFED_LINES]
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


def _sniff(path: Path, charset: str | None, root: Path | None) -> Splitter:
    """The delimiter and the place under which the most lines name files that exist."""
    head = list(islice(read_lines(path, charset), _SNIFFED_LINES))
    for some in places(path, root):
        splitters = (Splitter(mark, files) for files in some for mark in DELIMITERS)
        fitting = [(score, each) for each in splitters if (score := _score(head, each))[0]]
        roots = sorted({splitter.files.root for _, splitter in fitting})
        if len(roots) > 1:
            raise SourceError(
                f"The files of {path} are in both {roots[0]} and {roots[1]}. "
                "Say which is meant with --root."
            )
        if fitting:
            return max(fitting, key=lambda pair: pair[0])[1]
    start = root or path.parent
    for number, line in head:
        cells = (cell for mark in DELIMITERS for cell in Splitter(mark, Files(start)).cells(line))
        for cell in filter(named_as_file, cells):
            problem = f"there is no {cell!r:.200} in {start}. Give its folder with --root."
            raise at_line(path, number, problem)
    raise SourceError(
        f"{path} names no images. Each line needs the path of an image or a .npy file, or its name "
        f"without the extension. If they are not under {start}, give their folder with --root."
    )


def _score(lines: list[Line], splitter: Splitter) -> tuple[int, int, int]:
    """Lines that name an existing file, how many they name, and how few numbers stay joined."""
    rows = [splitter.cells(line)[:16] for _, line in lines]
    found = [sum(map(splitter.files.exists, row)) for row in rows]
    joined = sum(" " in cell and only_numbers(cell) for row in rows for cell in row)
    return sum(map(bool, found)), sum(found), -joined
