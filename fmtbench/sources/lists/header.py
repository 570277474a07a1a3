"""Which of the lines above a list's first sample is its header."""

import re
from pathlib import Path
from typing import NamedTuple

from fmtbench.sources.files.lines import at_line
from fmtbench.sources.files.walk import named_as_file, stem_of
from fmtbench.sources.lists.files import Files
from fmtbench.sources.lists.numbers import looks_numeric
from fmtbench.sources.lists.rows import SPACES, Row
from fmtbench.sources.roles import suggests

# A line of more words than this, and of one fewer than the samples, is no title by chance.
_LONGEST_TITLE = 16


class Header(NamedTuple):
    # Known headings outside a comment come first, and then any known ones.
    rank: tuple[bool, bool]
    row: Row
    names: list[str]


def _is_commented(row: Row) -> bool:
    return row.cells[0].startswith("#")


def headers_in(above: list[Row], first: list[str], delimiter: str) -> list[Header]:
    """The lines that could best be the header of a sample with these cells."""
    width, found = max(place for place, cell in enumerate(first, 1) if cell), []
    for row in above:
        names = [cell.lstrip("# ").strip().lower() for cell in row.cells]
        names = names[1:] if delimiter == SPACES and row.cells[0] == "#" else names
        pathed = [place for place, name in enumerate(names) if suggests(name, "path", True)]
        # R writes no heading above its row names, and CelebA none above its files.
        if len(names) == len(first) - 1 and (
            len(names) > _LONGEST_TITLE or any(named_as_file(first[at + 1]) for at in pathed)
        ):
            names = ["", *names]
        labelled = any(suggests(name, role, True) for name in names for role in ("label", "text"))
        known, comment = labelled or bool(pathed), _is_commented(row)
        # One that is too short still counts if it has a label, so that the rows are refused.
        enough = len(names) >= width or (labelled and len(names) > 1)
        fits = len(names) == len(first) or (delimiter != SPACES and enough)
        least = min(2, width - 1) if known else max(min(2, width), sum(map(bool, first)) - 1)
        if fits and sum(map(bool, names)) >= least and (known or not comment):
            found.append(Header((known and not comment, known), row, names))
    best = max((each.rank for each in found), default=None)
    return [each for each in found if each.rank == best]


def header_of(
    path: Path, above: list[Row], samples: list[Row], delimiter: str, files: Files
) -> Header | None:
    """Other lines above are titles or comments. One that could be a sample is an error."""
    found = headers_in(above, samples[0].cells, delimiter)
    header = found[-1] if found else None
    sure = header.row.number if header and header.rank[0] else 0
    for row in (row for row in above if not _is_commented(row)):
        # pandas numbers the columns that have no names.
        if (named := [*filter(None, row.cells)]) == [*map(str, range(len(named)))]:
            header = header._replace(names=[]) if header and header.row is row else header
        elif _names_an_image(row, samples[0], files) or (
            row.number > sure if sure else _is_like(row, samples, files)
        ):
            problem = "it looks like a sample, but names no image. Correct it, or put # before it."
            raise at_line(path, row.number, problem)
    for other in (each for each in found if each.names != found[-1].names and each.names[2:]):
        problem = f"this or line {found[-1].row.number} could be the header. Remove the other one."
        raise at_line(path, other.row.number, problem)
    return header


def _names_an_image(row: Row, sample: Row, files: Files) -> bool:
    """With another separator than the samples have, or with another ending."""
    suffix = next(cell.removeprefix(stem_of(cell)) for cell in sample.cells if files.is_file(cell))
    words = re.findall(r"[\w./\\-]+", row.text)
    return any(map(named_as_file, words)) or any(
        files.exists(stem_of(w) + suffix) for w in words[:1] if not w.isdecimal()
    )


def _is_like(row: Row, samples: list[Row], files: Files) -> bool:
    """Whether it has the samples' numbers, one of their labels, or a path where they have one."""
    first = samples[0].cells
    if len(row.cells) != len(first):
        return False
    for place, (cell, own) in enumerate(zip(row.cells, first, strict=True)):
        if cell and any([cell] == sample.cells[place : place + 1] for sample in samples):
            return True
        if files.is_file(own) and re.search(r"[a-z][/\\]\w|\w\.[a-z]\w*$|\d{3}$", cell):
            return True
    numeric = [cell for cell, own in zip(row.cells, first, strict=True) if looks_numeric(own)]
    return bool(numeric) and all(map(looks_numeric, numeric))
