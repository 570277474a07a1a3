"""A list file as columns of text: its delimiter, its root, its header and its rows."""

import csv
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings, StringsBuilder
from fmtbench.sources.lines import at_line, read_lines
from fmtbench.sources.lists.numbers import looks_numeric, only_numbers
from fmtbench.sources.lists.quotes import records, verbatim
from fmtbench.sources.roles import box_headings, suggests
from fmtbench.sources.walk import Walk, named_as_file

SPACES = " "
# In order of preference, where two fit a file equally well.
DELIMITERS = ("\t", ";", ",", "|", SPACES)
_WORD = re.compile(r"""(?:"([^"]*)"|'([^']*)')(?!\S)|(\S+)""")
_SNIFFED_LINES = 50
_SEARCHED_FOLDERS = 64
Line = tuple[int, str]


@dataclass(frozen=True)
class Splitter:
    delimiter: str
    root: Path
    # The path of each file that a table of boxes gives by its bare name.
    by_name: Mapping[str, str] = field(default_factory=dict)

    def path(self, cell: str) -> str:
        """As it is opened: relative to the root, or absolute."""
        if "\\" in cell and not os.path.exists(self.root / cell):
            cell = re.sub(r"\\+", "/", cell)
        # Caffe joins its root and a path as strings, so its lists often begin with a slash.
        if cell.startswith("/") and not os.path.exists(cell):
            inside = cell.lstrip("/")
            cell = inside if os.path.exists(self.root / inside) else cell
        return self.by_name.get(cell) or cell.removeprefix("./")

    def exists(self, cell: str) -> bool:
        return bool(cell) and os.path.isfile(os.path.join(self.root, self.path(cell)))

    def is_file(self, cell: str) -> bool:
        return named_as_file(cell) or self.exists(cell)

    def split(self, line: str) -> list[str]:
        return self.cleaned(self.written(line))

    def written(self, line: str) -> list[str]:
        if self.delimiter == SPACES:
            return self._words(line)
        if '"' in line:
            return next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))
        return [cell.strip() for cell in line.split(self.delimiter)]

    def cleaned(self, cells: list[str]) -> list[str]:
        return cells if self.delimiter == SPACES else [_unwrapped(cell.strip()) for cell in cells]

    def _words(self, line: str) -> list[str]:
        """A path may hold spaces, so it runs on to the word that has its extension."""
        words = list(_WORD.finditer(line))
        texts = [word[word.lastindex or 0] for word in words]
        ends = [n for n, text in enumerate(texts) if named_as_file(text)]
        if not ends:
            ends = [
                n for n, word in enumerate(words[:8]) if self.exists(line[: word.end()].strip())
            ]
            ends = ends[-1:]
        cells, first = list[str](), 0
        for end in ends:
            start = end
            if end > first and words[end][3]:
                spans = {
                    n: line[words[n].start() : words[end].end()] for n in range(first, end + 1)
                }
                # What comes before a path could be part of it or a label. The disk knows.
                start = next((n for n, span in spans.items() if self.exists(span)), first)
                texts[end] = spans[start]
            cells += [*_phrases(texts[first:start]), texts[end]]
            first = end + 1
        return cells + (_phrases(texts[first:]) if ends else texts)


def _phrases(words: list[str]) -> list[str]:
    """Neighbouring words that are not numbers make one label, as in "golden retriever"."""
    cells: list[str] = []
    for word in words:
        if cells and not looks_numeric(word) and not looks_numeric(cells[-1]):
            cells[-1] += f" {word}"
        else:
            cells.append(word)
    return cells


def _unwrapped(cell: str) -> str:
    """Without the single quotes, or the ="..." that keeps a spreadsheet from changing a value."""
    if len(cell) > 2 and cell[0] == cell[-1] == "'":
        return cell[1:-1]
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


@dataclass(frozen=True)
class Column:
    # In lower case, or empty where the file has no header.
    name: str
    cells: Strings
    holds_files: bool
    # By row, the cells that were tidied to read as names or numbers, as they were written.
    untidied: Mapping[int, str] = field(default_factory=dict)
    # What a JSON file says that it holds: str, float, or dict for anything nested.
    declared: type | None = None

    @property
    def texts(self) -> Strings:
        return Strings.of(self.untidied.get(row, cell) for row, cell in enumerate(self.cells))


@dataclass(frozen=True)
class Grid:
    path: Path
    splitter: Splitter
    columns: list[Column]
    # The line of each row.
    lines: Sequence[int]


def read_grid(path: Path, root: Path | None, charset: str | None) -> Grid:
    head = list(islice(read_lines(path, charset), _SNIFFED_LINES))
    splitter = _sniff(path, head, root)
    lines = read_lines(path, charset, blank=True)
    rows = (
        (number, splitter.cleaned(written), verbatim(record, written, splitter.delimiter))
        for number, record in records(path, lines, splitter.delimiter, splitter.exists)
        if (written := _split(path, splitter, number, record))
    )
    above: list[tuple[int, list[str]]] = []
    for number, first, exact in rows:  # noqa: B007
        if any(map(splitter.is_file, first)) and not _is_comment(first, splitter):
            break
        above += [(number, first)] if any(first) else []
    files = [splitter.is_file(cell) for cell in first]
    header = _header(path, above, first, splitter)
    builders, numbers, start = [StringsBuilder() for _ in header or first], array("q"), number
    untidied = [dict[int, str]() for _ in builders]
    for number, cells, texts in chain([(start, first, exact)], rows):
        if not any(cells) or cells == header or _is_comment(cells, splitter):
            continue
        width = len(builders)
        if any(cells[width:]) or (len(cells) < width and any(first[len(cells) :])):
            against = "the header" if header else f"line {start}"
            raise at_line(
                path,
                number,
                f"it has {len(cells)} columns, and {against} has {width}. Give every line the "
                "same columns, and quote any name that holds the separator.",
            )
        for place in range(min(width, len(cells)) if texts != cells else 0):
            if texts[place] != cells[place]:
                untidied[place][len(numbers)] = texts[place]
        numbers.append(number)
        for builder, cell in zip(builders, cells + [""] * width, strict=False):
            builder.append(cell)
    names = [name.lstrip("# ").lower() for name in header] or [""] * len(builders)
    built = [builder.build() for builder in builders]
    files = [
        named and (sum(files) == 1 or _holds_files(name, cells, splitter))
        for named, name, cells in zip(files + [False] * len(built), names, built, strict=False)
    ]
    columns = map(Column, names, built, files, untidied)
    return Grid(
        path, splitter, [column for column in columns if column.cells.text or column.name], numbers
    )


def _holds_files(name: str, cells: Strings, splitter: Splitter) -> bool:
    """Of a column whose first cell looks like a file's name, as the end of a caption may."""
    some = cells[:_SNIFFED_LINES]
    mostly = 2 * sum(map(splitter.is_file, some)) >= len(some)
    exists = any(map(splitter.exists, some[:1]))
    return exists or (mostly and not suggests(name, "text", heading=True))


def _split(path: Path, splitter: Splitter, number: int, line: str) -> list[str]:
    try:
        return splitter.written(line)
    except csv.Error as error:
        raise at_line(path, number, f"{error}. Check its quotes.") from error


def _is_comment(cells: list[str], splitter: Splitter) -> bool:
    return cells[0].startswith("#") and not any(map(splitter.exists, cells))


def _header(
    path: Path, above: list[tuple[int, list[str]]], first: list[str], splitter: Splitter
) -> list[str]:
    """The last line above the data, if it names the columns. Other lines there are titles."""
    numeric = [n for n, cell in enumerate(first) if looks_numeric(cell)]
    width = max(n for n, cell in enumerate(first) if cell) + 1
    for number, cells in above:
        counts_up = all(looks_numeric(cell) for cell in cells if cell)
        like_data = len(cells) == len(first) and numeric and not counts_up
        if like_data and all(looks_numeric(cells[n]) for n in numeric) and cells[0][:1] != "#":
            raise at_line(path, number, "it looks like a sample, but names no image. Correct it.")
    for _, cells in reversed(above):
        if splitter.delimiter == SPACES and cells[0] == "#":
            cells = cells[1:]
        named = [cell for cell in cells if cell]
        fits = len(cells) == len(first) or (splitter.delimiter != SPACES and len(cells) >= width)
        if fits and len(named) >= sum(map(bool, first)) - 1 and len(named) >= min(2, width):
            return [] if all(re.fullmatch(r"[\d-]+", cell) for cell in named) else cells
    return []


def _sniff(path: Path, head: list[Line], root: Path | None) -> Splitter:
    """The delimiter and the root under which the most lines name files that exist."""
    if root is not None and not root.is_dir():
        raise SourceError(f"The root {root} is not a folder. Give the folder that paths start in.")
    for roots in ([root],) if root else ([path.parent], _folders_in(path.parent), [Path()]):
        scored = [
            (_score(head, splitter), splitter)
            for each in roots
            for splitter in (Splitter(mark, Path(os.path.abspath(each))) for mark in DELIMITERS)
        ]
        fitting = [pair for pair in scored if pair[0][0]]
        places = sorted({splitter.root for _, splitter in fitting})
        if len(places) > 1:
            raise SourceError(
                f"The files of {path} are in both {places[0]} and {places[1]}. "
                "Say which is meant with --root."
            )
        if fitting:
            return max(fitting, key=lambda pair: pair[0])[1]
    if any(box_headings(re.split(r"[,;|\t]", line)) for _, line in head):
        # Such a table often names its images bare, wherever they lie.
        start = Path(os.path.abspath(root or path.parent))
        by_name = _by_name(start)
        best = max((Splitter(m, start, by_name) for m in DELIMITERS), key=partial(_score, head))
        if _score(head, best)[0]:
            return best
    splitters = [Splitter(mark, root or path.parent) for mark in DELIMITERS]
    for number, line in head:
        for cell in (c for each in splitters for c in _cells(each, line) if named_as_file(c)):
            problem = f"there is no {cell!r} in {root or path.parent}. Give its folder with --root."
            raise at_line(path, number, problem)
    raise SourceError(
        f"{path} names no images. Each line needs the path of an image or a .npy file."
    )


def _by_name(folder: Path) -> dict[str, str]:
    """The path of each image under it whose name no other has."""
    paths = [*Walk(folder).files("")]
    counts = Counter(map(os.path.basename, paths))
    return {name: path for path in paths if counts[name := os.path.basename(path)] == 1}


def _folders_in(folder: Path) -> list[Path]:
    return sorted(islice((path for path in folder.iterdir() if path.is_dir()), _SEARCHED_FOLDERS))


def _cells(splitter: Splitter, line: str) -> list[str]:
    try:
        return splitter.split(line)
    except csv.Error:
        return []


def _score(lines: Iterable[Line], splitter: Splitter) -> tuple[int, int, int]:
    """Lines that name an existing file, how many they name, and how few numbers stay joined."""
    rows = [_cells(splitter, line)[:16] for _, line in lines]
    found = [sum(map(splitter.exists, row)) for row in rows]
    joined = sum(" " in cell and only_numbers(cell) for row in rows for cell in row)
    return sum(map(bool, found)), sum(found), -joined
