"""The paths in a list or an annotation, which in a copy must lead into that copy."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from xml.sax.saxutils import escape

from fmtbench.conversion.folder.settings import UntrueError
from fmtbench.conversion.folder.tree import Tree
from fmtbench.sources.files.walk import IMAGE_SUFFIXES

_SUFFIX = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
_PATH = re.compile(rf"(?<![^\s,;|\"'>=])[^\s,;|\"'<>=]{{1,1024}}?(?:{_SUFFIX})(?![\w.])", re.I)
# A file's paths start alike, so its beginning tells where.
_HEAD, _CHECKED = 1 << 16, 16
_IN_JSON: Sequence[Callable[[str], str]] = (
    lambda path: json.dumps(path)[1:-1].replace("/", r"\/"),  # As pandas writes it.
    lambda path: json.dumps(path)[1:-1],
    lambda path: json.dumps(path, ensure_ascii=False)[1:-1],
)
_SPELLINGS = dict.fromkeys((".json", ".jsonl", ".ndjson"), _IN_JSON) | {".xml": (escape,)}


def _paths(text: str) -> Iterator[str]:
    return (found[0].replace(r"\/", "/") for found in _PATH.finditer(text))


def require_inside(key: str, text: str, top: Path, root: str | None) -> None:
    """A path that starts above the source would lead nowhere, or to the original image."""
    starts = [*map(str, Path(key).parents), *filter(None, [root])]
    for number, name in enumerate(_paths(text if "../" in text else text[:_HEAD])):
        if os.path.isabs(name) or "/" not in name or (number >= _CHECKED and "../" not in name):
            continue
        places = (os.path.normpath(os.path.join(start, name)) for start in starts)
        leaves = [place.startswith("../") for place in places if os.path.isfile(top / place)]
        above = (up for up in top.parents if name.startswith(f"{top.relative_to(up)}/"))
        if all(leaves) and (leaves or any(os.path.isfile(up / name) for up in above)):
            raise UntrueError(
                f"its path {name!r:.200} starts or leads outside the source (give the folder that "
                "holds both, or the list itself, as the source)"
            )


def redirected(text: str, suffix: str, tree: Tree, copy: str) -> str:
    """With each absolute path into the source turned to the copy."""
    if "/" not in text:
        return text
    homes = {os.path.realpath(home): home for home in tree.homes}
    # It may reach them by a link.
    some = islice(filter(os.path.isabs, _paths(text[:_HEAD])), _CHECKED)
    turns = dict[str, str]()
    for way in {*homes, *homes.values(), *(str(up) for name in some for up in Path(name).parents)}:
        if home := homes.get(os.path.realpath(way)):
            new = os.path.normpath(os.path.join(copy, os.path.relpath(home, tree.top)))
            turns |= {spell(way): spell(new) for spell in _SPELLINGS.get(suffix, (str,))}
    if not (found := [old for old in sorted(turns, key=len, reverse=True) if old in text]):
        return text
    separators = {*',;|\t"', *" " * (suffix == ".txt")}
    if suffix not in _SPELLINGS and separators & {*copy} - {*"".join(found)}:
        raise UntrueError("its absolute paths would gain a separator (choose another output)")
    pattern = rf"(?<![\w./\\-])({'|'.join(map(re.escape, found))})(?=\\?/|[\r\n\"',;<]|\Z)"
    return re.sub(pattern, lambda old: turns[old[1]], text)
