"""The lines of a list file as rows of cells."""

import csv
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from fmtbench.sources.files.lines import MAX_LINE, at_line
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.lists.files import Files
from fmtbench.sources.lists.numbers import looks_numeric

SPACES = " "
Line = tuple[int, str]
_WORDS_IN_A_PATH = 32
_UNCLOSED = (
    f"a quote is not closed before the next sample, or within {MAX_LINE:,} characters. "
    "Close it. If it is part of the text, double it and put the whole cell in quotes."
)


class Row(NamedTuple):
    # Of its first line.
    number: int
    text: str
    cells: list[str]


def tidy(cell: str) -> str:
    """As a name or a number, where text keeps its spaces and quotes."""
    cell = cell.strip()
    return (
        cell[1:-1]
        if len(cell) > 1 and cell[0] == cell[-1] == '"' and cell.count('"') == 2
        else cell
    )


def rows_of(path: Path, lines: Iterable[Line], delimiter: str, files: Files) -> Iterator[Row]:
    """Those that hold anything. A quoted cell may run over several lines."""
    taken, length = list[Line](), 0

    def named(line: str) -> set[int]:
        cells = line.split(delimiter, 16)
        return {place for place, cell in enumerate(cells) if files.exists(cell.strip(' "'))}

    def fed() -> Iterator[str]:
        nonlocal length
        for number, line in lines:
            length = len(line) + 1 + (length if taken else -1)
            # A stray quote must not swallow the samples that follow it.
            if taken and (length > MAX_LINE or any(n in named(taken[0][1]) for n in named(line))):
                raise at_line(path, taken[0][0], _UNCLOSED)
            if not taken and line.startswith("#") and line.count('"') % 2:
                line = line.replace('"', "")
            taken.append((number, line))
            yield (line.replace("\t", " ").strip() if delimiter == SPACES else line) + "\n"
        if taken:
            raise at_line(path, taken[0][0], _UNCLOSED)

    # The limit is the whole program's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE))
    reader = csv.reader(fed(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error:
            if len(taken) > 1:
                raise at_line(path, taken[0][0], _UNCLOSED) from None
            # In `"Stop" sign`, the quotes are the text's own.
            cells = [*map(tidy, taken[0][1].split(delimiter))]
        if cells is None:
            return
        number, text = taken[0]
        taken.clear()
        if '"' not in text:
            cells = _with_paths(cells, files) if delimiter == SPACES else [*map(str.strip, cells)]
        if any(map(str.strip, cells)):
            yield Row(number, text, cells)


def _with_paths(words: list[str], files: Files) -> list[str]:
    """A path may hold spaces, so it runs on to the word that has its extension."""

    def exists(start: int, end: int) -> bool:
        return files.exists(" ".join(words[start : end + 1]))

    ends = [place for place, word in enumerate(words) if named_as_file(word)]
    cells, first = list[str](), 0
    for end in ends or [end for end in range(len(words))[:8] if exists(0, end)][-1:]:
        # What comes before a path could be part of it or a label. The disk knows.
        starts = range(first, end + 1)[-_WORDS_IN_A_PATH:] if first < end else ()
        start = next((start for start in starts if exists(start, end)), first)
        cells += [*words[first:start], " ".join(words[start : end + 1])]
        first = end + 1
    return cells + words[first:]


def with_phrases(row: Row, files: Files) -> Row:
    """Words with spaces between them make one cell, as in `a.jpg golden retriever`."""
    if '"' in row.text:
        return row
    runs = groupby(row.cells, lambda cell: looks_numeric(cell) or files.is_file(cell))
    cells = [cell for apart, run in runs for cell in (run if apart else [" ".join(run)])]
    return row._replace(cells=cells)
