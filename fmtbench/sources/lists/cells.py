"""Splitting a line into cells, and telling which of them name files."""

import csv
import os
import re
from dataclasses import dataclass
from pathlib import Path

from fmtbench.sources.lists.numbers import looks_numeric
from fmtbench.sources.walk import ARRAY_SUFFIX, IMAGE_SUFFIXES

SPACES = " "
# In order of preference, where two fit a file equally well.
DELIMITERS = ("\t", ";", ",", "|", SPACES)
_SUFFIXES = (*IMAGE_SUFFIXES, ARRAY_SUFFIX)
_WORD = re.compile(r"""(?:"([^"]*)"|'([^']*)')(?!\S)|(\S+)""")


def named_as_file(cell: str) -> bool:
    return cell.lower().endswith(_SUFFIXES)


@dataclass(frozen=True)
class Splitter:
    delimiter: str
    root: Path

    def path(self, cell: str) -> str:
        """As it is opened: relative to the root, or absolute."""
        if "\\" in cell and not os.path.exists(self.root / cell):
            cell = re.sub(r"\\+", "/", cell)
        # Caffe joins its root and a path as strings, so its lists often begin with a slash.
        if cell.startswith("/") and not os.path.exists(cell):
            inside = cell.lstrip("/")
            cell = inside if os.path.exists(self.root / inside) else cell
        return cell.removeprefix("./")

    def exists(self, cell: str) -> bool:
        return bool(cell) and os.path.isfile(os.path.join(self.root, self.path(cell)))

    def is_file(self, cell: str) -> bool:
        return named_as_file(cell) or self.exists(cell)

    def split(self, line: str) -> list[str]:
        if self.delimiter == SPACES:
            return self._words(line)
        if '"' in line:
            cells = next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))
        else:
            cells = line.split(self.delimiter)
        return [_unwrapped(cell.strip()) for cell in cells]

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
