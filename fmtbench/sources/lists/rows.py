"""The lines of a list file as rows of cells."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from fmtbench.sources.files.lines import MAX_LINE, at_line
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.lists.files import Files
from fmtbench.sources.lists.numbers import looks_numeric

SPACES = " "
Line = tuple[int, str]
_WORD = re.compile(r"""(?:"([^"]*)"|'([^']*)')(?!\S)|(\S+)""")
# Single quotes, Markdown's backticks, or the ="..." that keeps a spreadsheet from changing a value.
_WRAPPED = re.compile(r"""=?(["'`])(.+)\1""")
# A blank line, an empty row, a rule such as that under a header, or Markdown's fence.
_NO_CONTENT = re.compile(r"""[-=:+_|,;"\s]*|```\w*""")
_WORDS_IN_A_PATH = 32


def tidy(cell: str) -> str:
    """As a name or a number, where text keeps its spaces and quotes."""
    wrapped = _WRAPPED.fullmatch(cell := cell.strip())
    return wrapped[2] if wrapped else cell


@dataclass(frozen=True)
class Splitter:
    delimiter: str
    files: Files
    # Whether words with spaces between them make one cell, as in "golden retriever".
    phrases: bool = True

    def cells(self, line: str) -> list[str]:
        return [*map(tidy, self.texts(line))]

    def texts(self, line: str) -> list[str]:
        if self.delimiter == SPACES:
            return self._words(line)
        plain = [cell.strip() for cell in line.split(self.delimiter)]
        if '"' not in line:
            return plain
        # The limit is the whole program's, so it is never lowered.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE))
        quoted = self._csv(line, strict=False)
        # In `"Stop" sign`, the quotes are the text's own.
        return plain if len(plain) == len(quoted) and self._fault(line) else quoted

    def records(self, path: Path, lines: Iterator[Line]) -> Iterator[Line]:
        """Each with the number of its first line. A quoted cell may run over several."""
        for number, line in lines:
            if self.delimiter != SPACES and not line.startswith("#") and self._is_open(line):
                line = self._completed(path, number, line, lines)
            if not _NO_CONTENT.fullmatch(line):
                yield number, line

    def _csv(self, line: str, strict: bool) -> list[str]:
        reader = csv.reader([line], delimiter=self.delimiter, skipinitialspace=True, strict=strict)
        return next(reader)

    def _fault(self, line: str) -> str:
        try:
            self._csv(line, strict=True)
        except csv.Error as error:
            return str(error)
        return ""

    def _is_open(self, line: str) -> bool:
        return '"' in line and self._fault(line) == "unexpected end of data"

    def _completed(self, path: Path, number: int, first: str, lines: Iterator[Line]) -> str:
        def files(line: str) -> set[int]:
            cells = (cell.strip(' "') for cell in line.split(self.delimiter, 16))
            return {place for place, cell in enumerate(cells) if self.files.exists(cell)}

        taken, length, own = [first], len(first), files(first)
        for _, line in lines:
            # A stray quote must not swallow the samples that follow it.
            if (length := length + len(line) + 1) > MAX_LINE or (own and own & files(line)):
                break
            taken.append(line)
            if not self._is_open(f'"{line}'):
                return "\n".join(taken)
        raise at_line(
            path,
            number,
            f"a quote is not closed before the next sample, or within {MAX_LINE:,} characters. "
            "Close it. If it is part of the text, double it and put the whole cell in quotes.",
        )

    def _words(self, line: str) -> list[str]:
        """A path may hold spaces, so it runs on to the word that has its extension."""

        def span(start: int, end: int) -> str:
            return line[words[start].start() : words[end].end()] if start < end else texts[end]

        def values(start: int, stop: int) -> list[str]:
            cells = list[str]()
            for is_phrase, run in groupby(range(start, stop), joins.__getitem__):
                each = [texts[n] for n in run]
                cells += [" ".join(each)] if is_phrase and ends else each
            return cells

        words, exists = [*_WORD.finditer(line)], self.files.exists
        texts = [word[word.lastindex or 0] for word in words]
        joins = [bool(self.phrases and word[3] and not looks_numeric(word[3])) for word in words]
        ends = [n for n, text in enumerate(texts) if named_as_file(text)]
        ends = ends or [n for n in range(len(words))[:8] if exists(span(0, n))][-1:]
        cells, first = list[str](), 0
        for end in ends:
            start = first if words[end][3] else end
            if start < end:
                # What comes before a path could be part of it or a label. The disk knows.
                starts = range(start, end + 1)[-_WORDS_IN_A_PATH:]
                start = next((n for n in starts if exists(span(n, end))), start)
            cells += [*values(first, start), span(start, end)]
            first = end + 1
        return [*cells, *values(first, len(words))]
