"""Which of the lines above a list's first sample is its header."""

import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from fmtbench.sources.files.lines import at_line
from fmtbench.sources.files.walk import named_as_file, stem_of
from fmtbench.sources.lists.files import Files
from fmtbench.sources.lists.numbers import looks_numeric
from fmtbench.sources.lists.rows import SPACES, Line, Splitter
from fmtbench.sources.roles import suggests


class Header(NamedTuple):
    # Known headings outside a comment come first, then any known ones, and then a label's.
    rank: tuple[bool, bool, bool]
    line: int
    names: list[str]


def header_in(above: list[Line], first: list[str], splitter: Splitter) -> list[Header]:
    """The lines that could best be the header of a sample with these cells."""
    paths = [n for n, cell in enumerate(first) if splitter.files.is_file(cell)] or [0]
    width = max(n for n, cell in enumerate(first, 1) if cell)
    found = []
    for number, line in above:
        cells = splitter.cells(line.lstrip("# ") if splitter.delimiter == SPACES else line)
        names = [cell.lstrip("# ").lower() for cell in cells]
        named = {n for n, name in enumerate(names) if suggests(name, "path", heading=True)}
        if len(names) == len(first) - 1 and paths[0] - 1 in named:
            # R writes no heading above its row names.
            names, named = ["", *names], {paths[0]}
        labelled = any(suggests(n, role, heading=True) for n in names for role in ("label", "text"))
        known = labelled or not named.isdisjoint(paths)
        # One that is too short still counts if it has a label, so that the rows are refused.
        enough = len(names) >= width or (labelled and len(names) > 1)
        fits = len(names) == len(first) or (splitter.delimiter != SPACES and enough)
        least = min(2, width - 1) if known else max(min(2, width), sum(map(bool, first)) - 1)
        comment = _is_commented(line)
        if fits and sum(map(bool, names)) >= least and (known or not comment):
            found.append(Header((known and not comment, known, labelled), number, names))
    best = max((each.rank for each in found), default=None)
    return [each for each in found if each.rank == best]


def header_of(
    path: Path, above: list[Line], below: list[list[str]], splitter: Splitter
) -> Header | None:
    """Other lines above are titles or comments. One that could be a sample is an error."""
    found = header_in(above, below[0], splitter)
    header = found[-1] if found else None
    for other in (each for each in found if each.names != found[-1].names and len(below[0]) > 2):
        problem = f"this or line {found[-1].line} could be the header. Remove the other one."
        raise at_line(path, other.line, problem)
    sure = header.line if header and header.rank[0] else 0
    for number, line in (each for each in above if not _is_commented(each[1])):
        cells = splitter.cells(line)
        # pandas numbers the columns that have no names.
        if [*filter(None, cells)] == [*map(str, range(sum(map(bool, cells))))]:
            header = header._replace(names=[]) if header and header.line == number else header
        elif _is_mistyped(line, below[0], splitter.files) or (
            number > sure if sure else _is_like(cells, below, splitter.files)
        ):
            problem = "it looks like a sample, but names no image. Correct it, or put # before it."
            raise at_line(path, number, problem)
    return header


def _is_commented(line: str) -> bool:
    return line.lstrip(' "').startswith("#")


def _is_mistyped(line: str, first: list[str], files: Files) -> bool:
    """Whether it has a file's name with a slip in it or beside it: `a.pgn`, `a,png` or `a.png;`."""
    suffix = next(cell.removeprefix(stem_of(cell)) for cell in first if files.is_file(cell))
    words = [word.rstrip(".") for word in re.findall(r"[\w./\\-]+", line)] + [""]
    for word, after in pairwise(words):
        has_ending = "." in word or f".{after}" == suffix
        if named_as_file(word) or (has_ending and files.exists(stem_of(word) + suffix)):
            return True
    return False


def _is_like(cells: list[str], samples: list[list[str]], files: Files) -> bool:
    """Whether it has the samples' numbers, one of their labels, or a path where they have one."""
    if len(cells) != len(samples[0]):
        return False
    for place, (cell, own) in enumerate(zip(cells, samples[0], strict=True)):
        if not files.is_file(own):
            alike = bool(cell) and any([cell] == each[place : place + 1] for each in samples)
        else:
            alike = files.exists(cell + own.removeprefix(stem_of(own)))
            alike = alike or bool(re.search(r"[a-z][/\\]\w|\w\.[a-z]\w*$|^[a-z_]*\d{3,}$", cell))
        if alike:
            return True
    numeric = [cell for cell, own in zip(cells, samples[0], strict=True) if looks_numeric(own)]
    return bool(numeric) and all(map(looks_numeric, numeric))
