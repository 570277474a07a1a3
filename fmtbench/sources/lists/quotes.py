"""Quoted cells of a list file, which may run over several lines."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path

from fmtbench.sources.lines import MAX_LINE, at_line


def _strictly(record: str, delimiter: str) -> list[str] | str:
    """Its cells, or why CSV does not allow it."""
    try:
        return next(csv.reader([record], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        return str(error)


def _is_open(record: str, delimiter: str) -> bool:
    return '"' in record and _strictly(record, delimiter) == "unexpected end of data"


def records(
    path: Path, lines: Iterator[tuple[int, str]], delimiter: str, exists: Callable[[str], bool]
) -> Iterator[tuple[int, str]]:
    """Each that is not blank, with the number of its first line."""
    # The limit is the whole program's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE))
    for number, line in lines:
        if delimiter != " " and not line.startswith("#") and _is_open(line, delimiter):
            line = _completed(path, number, line, lines, delimiter, exists)
        if line.strip():
            yield number, line


def _completed(
    path: Path,
    number: int,
    first: str,
    lines: Iterator[tuple[int, str]],
    delimiter: str,
    exists: Callable[[str], bool],
) -> str:
    def files(line: str) -> set[int]:
        cells = (cell.strip(' "') for cell in line.split(delimiter, 16))
        return {place for place, cell in enumerate(cells) if exists(cell)}

    taken, length, own_files = [first], len(first), files(first)
    for _, line in lines:
        # A stray quote must not swallow the samples that follow it.
        if (length := length + len(line) + 1) > MAX_LINE or (own_files and own_files & files(line)):
            break
        taken.append(line)
        if not _is_open(f'"{line}', delimiter):
            return "\n".join(taken)
    raise at_line(
        path,
        number,
        f"a quote is not closed before the next sample, or within {MAX_LINE:,} characters. Close "
        "it. If it is part of the text, double it and put the whole cell in quotes.",
    )


def verbatim(record: str, cells: list[str], delimiter: str) -> list[str]:
    """The cells as text. In `"Stop" sign`, the quotes are the text's own."""
    if delimiter == " " or '"' not in record or isinstance(_strictly(record, delimiter), list):
        return cells
    plain = [cell.strip() for cell in record.split(delimiter)]
    return plain if len(plain) == len(cells) else cells
