"""JSON Lines, such as Hugging Face's `metadata.jsonl`, as the columns of a list file."""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from fmtbench.core.errors import SourceError, cause
from fmtbench.core.strings import Strings, StringsBuilder
from fmtbench.sources.files.lines import at_line, read_lines
from fmtbench.sources.lists.files import Files
from fmtbench.sources.lists.grid import Column, Grid, stripped
from fmtbench.sources.roles import suggests

MOST_KEYS = 1024


def _rows(path: Path, charset: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in read_lines(path, charset):
        try:
            row = json.loads(line)
            # JSON can spell half of a pair of surrogates, which no file can store.
            json.dumps(row, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", None) or getattr(error, "reason", "too long or too deep")
            way = "Give an object on each line, with no Markdown, comments or brackets around them."
            raise at_line(path, number, f"it is not valid JSON ({reason}). {way}") from None
        if not isinstance(row, dict):
            raise at_line(path, number, 'it is not an object, as {"file_name": "a.jpg"} is.')
        if len(lowered := {key.strip().lower(): value for key, value in row.items()}) < len(row):
            raise at_line(path, number, "two of its keys differ only in case. Rename one.")
        yield number, lowered


def _parquet_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Hugging Face's metadata may be Parquet too."""
    try:
        batches = import_module("pyarrow.parquet").ParquetFile(path).iter_batches()
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield number, {key.lower(): value for key, value in row.items()}
    except (ImportError, OSError, ValueError) as error:
        advice = "It needs fmtbench's extra .[parquet], and a whole file."
        raise SourceError(f"Cannot read {path}: {cause(error)}. {advice}") from error


def _cell(value: Any) -> tuple[str, type]:
    if isinstance(value, str):
        return value, str
    if isinstance(value, int | float):
        return repr(int(value) if isinstance(value, bool) else value), float
    return "", dict


def _are_captions(key: str, value: Any) -> bool:
    is_list = isinstance(value, list) and all(isinstance(each, str) for each in value)
    return is_list and suggests(key, "text", heading=True)


def read_json_lines(path: Path, root: Path | None, charset: str | None) -> Grid:
    builders, types, numbers = dict[str, StringsBuilder](), defaultdict(set), array("q")
    listed = defaultdict[str, set[int]](set)
    for number, row in _parquet_rows(path) if path.suffix == ".parquet" else _rows(path, charset):
        for key in (key for key in row if key not in builders):
            if len(builders) == MOST_KEYS:
                raise at_line(path, number, f"the file has more than {MOST_KEYS:,} keys.")
            builders[key] = StringsBuilder(empty=len(numbers))
        for key, builder in builders.items():
            cell, kind = ("", None) if row.get(key) is None else _cell(row[key])
            if kind is dict and _are_captions(key, row[key]):
                cell, kind = json.dumps(row[key], ensure_ascii=False), list
                listed[key].add(len(numbers))
            builder.append(cell)
            types[key].add(kind)
        numbers.append(number)
    files, columns = Files(Path(os.path.abspath(root or path.parent))), []
    for place, (key, builder) in enumerate(builders.items(), 1):
        cells = builder.build()
        if own := listed.get(key):  # A caption that stands alone is a list of one.
            each = enumerate(cells)
            cells = Strings.of(
                c if n in own else json.dumps([c] * bool(c), ensure_ascii=False) for n, c in each
            )
        # So that "n/a" among numbers is an error, and does not make text of them all.
        declared = next((kind for kind in (dict, list, float, str) if kind in types[key]), None)
        named = key.endswith("file_name") or (
            files.exists(cells[0]) and not suggests(key, "text", heading=True)
        )
        columns.append(
            Column(key, place, cells, cells if named else stripped(cells), named, declared)
        )
    if not any(column.holds_files for column in columns):
        raise SourceError(
            f'{path} names no images. Each line needs one, as in {{"file_name": "a.jpg"}}. If they '
            "are not beside it, give their folder with --root."
        )
    return Grid(path, ",", files, columns, numbers)
