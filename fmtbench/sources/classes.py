"""The names of classes, as `--classes` gives them."""

import os
from collections import Counter
from pathlib import Path

from fmtbench.core.errors import SourceError
from fmtbench.core.manifest import Manifest, datasets_under
from fmtbench.sources.files.lines import json_in, read_lines
from fmtbench.sources.folders.scan import scan_folder
from fmtbench.sources.options import Classes as Classes
from fmtbench.sources.samples.labels import canonical, union


def class_names(classes: Classes, charset: str | None) -> list[str]:
    """From a list, a file with a name on each line, a converted dataset or an image folder."""
    if not isinstance(classes, str | os.PathLike):
        origin, names = "The list of classes", [str(name) for name in classes]
    elif (path := Path(classes)).is_dir():
        found = datasets_under(path)
        origin, names = (
            str(path),
            Manifest.read(found[0]).classes if found else union([scan_folder(path).classes]),
        )
    else:
        origin, names = str(path), _names_in_file(path, charset)
    if not names:
        raise SourceError(f"{origin} has no class names. Give one name on each line.")
    name, count = Counter(map(canonical, names)).most_common(1)[0]
    if count > 1:
        raise SourceError(f"{origin} names the class {name!r} {count} times. Name each once.")
    return names


def _names_in_file(path: Path, charset: str | None) -> list[str]:
    if path.suffix.lower() != ".json":
        return [
            line.strip().removeprefix('"').removesuffix('"')
            for _, line in read_lines(path, charset)
        ]
    names = json_in(path, 64 << 20, charset)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise SourceError(f"{path} is not a JSON list of names. Give one, or a name on each line.")
    return names
