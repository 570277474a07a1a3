"""One numbering of classes for several sources."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import numpy as np

from fmtbench.core.errors import SourceError
from fmtbench.core.manifest import Manifest, datasets_under
from fmtbench.sources.folder import scan_folder
from fmtbench.sources.lines import read_lines
from fmtbench.sources.table import Table

Classes = str | os.PathLike[str] | Sequence[str]


def class_names(classes: Classes, charset: str | None) -> list[str]:
    """From a list, a file with a name on each line, a converted dataset or an image folder."""
    if not isinstance(classes, str | os.PathLike):
        origin, names = "The list of classes", [str(name) for name in classes]
    elif (path := Path(classes)).is_dir():
        found = datasets_under(path)
        origin, names = (
            str(path),
            Manifest.read(found[0]).classes if found else scan_folder(path).classes,
        )
    else:
        origin, names = str(path), _names_in_file(path, charset)
    if not names:
        raise SourceError(f"{origin} has no class names. Give one name on each line.")
    name, count = Counter(map(_canonical, names)).most_common(1)[0]
    if count > 1:
        raise SourceError(f"{origin} names the class {name!r} {count} times. Name each once.")
    return names


def _names_in_file(path: Path, charset: str | None) -> list[str]:
    lines = [line.strip() for _, line in read_lines(path, charset)]
    if path.suffix.lower() != ".json":
        return [
            line[1:-1] if len(line) > 2 and line[0] == line[-1] == '"' else line for line in lines
        ]
    try:
        names = json.loads("\n".join(lines))
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise SourceError(f"{path} is not a JSON list of names. Give one, or a name on each line.")
    return names


def _canonical(name: str) -> str:
    # macOS spells an accented folder name in other code points than a text file does.
    return normalize("NFC", name)


def union(tables: Sequence[Table]) -> list[str]:
    return sorted({_canonical(name): name for table in tables for name in table.classes}.values())


def renumbered(table: Table, classes: list[str]) -> Table:
    labels = table.values.get("label")
    if labels is None or not classes:
        return replace(table, classes=classes)
    if not table.classes:
        wrong = np.flatnonzero((labels < 0) | (labels >= len(classes)) | (labels % 1 != 0))
        if len(wrong):
            raise SourceError(
                f"{table.name} gives {table.keys[wrong[0]]} the label {labels[wrong[0]]}, and the "
                f"classes are numbered 0 to {len(classes) - 1}. If the labels are names, pass "
                "--columns label:str."
            )
        return replace(table, classes=classes)
    number_of = {_canonical(name): number for number, name in enumerate(classes)}
    numbers = np.array([number_of.get(_canonical(name), -1) for name in table.classes])[labels]
    if (numbers < 0).any():
        raise SourceError(
            f"{table.name} has the class {table.classes[labels[numbers.argmin()]]!r}, which is not "
            f"among the {len(classes):,} given, such as {classes[0]!r}. Add it to --classes."
        )
    return replace(table, classes=classes, values=table.values | {"label": numbers})
