"""Some of a source's samples as a source of their own, for measuring a large one."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from fmtbench.conversion.folder.files import Files
from fmtbench.conversion.folder.records import is_coco, picture_in
from fmtbench.conversion.folder.scales import Scales, stem_of
from fmtbench.conversion.folder.settings import CopySettings
from fmtbench.conversion.folder.tables import cells_of, delimiter_of, rows_of
from fmtbench.conversion.folder.tree import tree_of
from fmtbench.sources.files.walk import named_as_file
from fmtbench.sources.options import PathLike, SourceOptions
from fmtbench.sources.roles import image_stem

# A larger file that needs no change is linked, such as the archive that the images came in.
_COPIED_BYTES = 16 << 20
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 200, 16


def excerpt(
    source: PathLike,
    options: SourceOptions,
    kept: Iterable[str],
    dropped: Iterable[str],
    copy: Path,
) -> dict[str, Path]:
    """Copies the `kept` files and those named like them, and cuts the lists down to match.

    `kept` and `dropped` are the whole paths of the files of all its samples, and `copy` is a new
    folder. Returns what `Conversion.copied` holds.
    """
    tree = tree_of([source], options, copy)
    root = None if options.root is None else tree.key_of(options.root)
    settings = CopySettings(None, "original", None, False, root=root, charset=options.charset)
    files, scales = Files(tree, settings, copy), Scales(tree, settings)
    ours, theirs = ({os.path.relpath(path, tree.top) for path in each} for each in (kept, dropped))
    stems = {*map(_stem, ours)}
    ours |= {key for key in tree.pictures if key not in theirs and _stem(key) in stems}
    others = (key for key in tree.others if key not in theirs)
    ours |= {key for key in others if _stem(key) in stems or not scales.knows(_stem(key))}
    for folder in ("", *tree.folders):
        (copy / folder).mkdir(parents=True)
    for link, to in tree.links.items():
        (copy / link).symlink_to(to)
    cut, pictures = _Cut(scales, ours), {*tree.pictures}
    for key in (key for key in ours & {*pictures, *tree.others} if (tree.top / key).is_file()):
        if key not in pictures and (data := files.document(key, cut.text)[0]) is not None:
            (copy / key).write_bytes(data)
        elif key in pictures or (tree.top / key).stat().st_size <= _COPIED_BYTES:
            shutil.copyfile(tree.top / key, copy / key)
        else:
            (copy / key).symlink_to(tree.top / key)
    return tree.places([source], options, copy)


def _stem(key: str) -> str:
    """That which an image shares with its mask, its caption and its labels."""
    return image_stem(stem_of(os.path.splitext(key)[0]))


class _Cut:
    def __init__(self, scales: Scales, kept: set[str]) -> None:
        self._scales, self._kept = scales, kept

    def text(self, key: str, text: str) -> str:
        suffix = os.path.splitext(key)[1].lower()
        if suffix == ".json":
            return self._coco(key, text)
        if suffix in (".jsonl", ".ndjson"):
            return "\n".join(line for line in text.split("\n") if self._keeps_line(key, line))
        return text if suffix == ".xml" else self._table(key, text)

    def _keeps(self, document: str, name: str | None) -> bool:
        meant = self._scales.meant(document, name) if name else []
        return not meant or not self._kept.isdisjoint(meant)

    def _keeps_line(self, key: str, line: str) -> bool:
        record = json.loads(line) if line.strip() else None
        return not isinstance(record, dict) or self._keeps(key, picture_in(record))

    def _coco(self, key: str, text: str) -> str:
        if '"annotations"' not in text or not is_coco(document := json.loads(text)):
            return text
        images = [image for image in document["images"] if self._keeps(key, image["file_name"])]
        ids = {str(image["id"]) for image in images}
        annotations = [each for each in document["annotations"] if str(each["image_id"]) in ids]
        return json.dumps(document | {"images": images, "annotations": annotations})

    def _table(self, key: str, text: str) -> str:
        rows = [*rows_of(text, delimiter_of(text))]
        some = [*map(cells_of, rows[:: len(rows) // _SAMPLED_ROWS + 1])]

        def names(place: int) -> tuple[bool, int]:
            cells = [row[place] for row in some if place < len(row)]
            known = [*filter(self._scales.knows, cells)]
            enough = 2 * len(known) >= len(some)
            return enough and any(map(named_as_file, known)), enough and len({*known})

        if not names(place := max(range(_SAMPLED_COLUMNS), key=names))[1]:
            return text
        starts = [0, *(row[0].start() for row in rows[1:]), len(text)]
        kept = (place >= len(row) or self._keeps(key, cells_of(row)[place]) for row in rows)
        return "".join(text[starts[n] : starts[n + 1]] for n, keeps in enumerate(kept) if keeps)
