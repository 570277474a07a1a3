"""Several captions for an image."""

import json
from collections import defaultdict

import numpy as np

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.sources.samples.table import Table


def together(table: Table) -> Table:
    """With one sample for each image, whose texts are lists. Rows may differ only in those."""
    if "texts" in table.kinds.values():
        return table
    if not (names := [*table.texts]) or table.boxes is not None:
        raise SourceError(
            f"{table.name} is not a list of images and captions. Leave out --captions."
        )
    rows = defaultdict[str, list[int]](list)
    for row, key in enumerate(table.keys):
        rows[key].append(row)
    firsts = np.array([rows[key][0] for key in table.keys])
    for name, values in (table.paths | table.values).items():
        column = values if isinstance(values, np.ndarray) else np.array([*values], object)
        differs = (column != column[firsts]) & (column == column)
        for row in np.flatnonzero(differs.reshape(len(table), -1).any(1))[:1]:
            raise SourceError(
                f"In {table.name}, the rows of {table.keys[row]!r} differ in their {name}, so they "
                "are not one sample. Name only the captions, as in --columns text:text."
            )
    merged = table.take(np.unique(firsts))
    merged.kinds = table.kinds | dict.fromkeys(names, "texts")
    for name in names:
        each = ([table.texts[name][row] for row in own] for own in rows.values())
        merged.texts[name] = Strings.of(json.dumps(texts, ensure_ascii=False) for texts in each)
        # The first row's would pass for all of an image's.
        for heading in table.headings.get(name, ()):
            merged.columns.pop(heading, None)
    if problems := table.problems:
        merged.problems = Strings.of(max(problems[row] for row in own) for own in rows.values())
    return merged
