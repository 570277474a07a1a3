"""Pascal VOC: an XML file for each image."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn
from unicodedata import normalize
from xml.etree import ElementTree

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.sources.files.lines import first_bytes, read_document, read_lines, text_of
from fmtbench.sources.files.walk import Walk, is_litter
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.table import Table

MOST_BYTES = 4 << 20
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _NoDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> NoReturn:
        raise ValueError("it has a DOCTYPE, which could define entities of any size")


def _parsed(path: Path, charset: str | None) -> ElementTree.Element:
    data = read_document(path, MOST_BYTES)
    try:
        parser = ElementTree.XMLParser(target=_NoDoctype())
        document = ElementTree.XML(text_of(data, charset, path) if charset else data, parser)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise SourceError(f"{path}: cannot read it as XML: {error}.") from None
    if document.tag != "annotation":
        raise SourceError(f"{path}: it is <{document.tag}>, and not VOC's <annotation>.")
    return document


def is_annotation(path: Path) -> bool:
    return b"<annotation" in first_bytes(path)


def _read_objects(found: Collector, row: int, path: Path, charset: str | None) -> None:
    document = _parsed(path, charset)
    sides = (document.findtext(f"size/{side}") for side in ("height", "width"))
    found.state_size(row, *sides)
    for place, each in enumerate(document.findall("object"), 1):
        box = [each.findtext(f"bndbox/{corner}") for corner in _CORNERS]
        name = normalize("NFC", each.findtext("name") or "").strip()
        found.box(row, f"{path}, object {place}", name, box)
        for more in (child for child in each if child.tag not in ("name", "bndbox")):
            if len(more) or (more.text or "").strip() not in ("", "0", "Unspecified"):
                found.not_carried[more.tag] += 1


def annotated_images(
    root: Path,
    pairs: Iterable[tuple[str | None, Path]],
    charset: str | None,
    fixed: list[str] | None,
) -> Table:
    """Each pair is an image's path from `root`, or None if it is missing, and its XML file."""
    found, bare = Collector(str(root), root, None, fixed), 0
    for key, path in pairs:
        row = found.image(key or os.path.relpath(path, root))
        if key is None:
            found.fail(row, str(path), f"there is no image named {path.stem!r}")
        elif not os.path.lexists(path):
            bare += 1
        else:
            try:
                _read_objects(found, row, path, charset)
            except SourceError as error:
                found.fail(row, key, str(error).rstrip("."))
    table = found.table()
    if bare:
        table.notes.append(f"Kept with no objects: {counted(bare, 'image')} with no XML file.")
    return table


def is_voc(folder: Path) -> bool:
    return (folder / "JPEGImages").is_dir() and any(folder.glob("Annotations/**/*.xml"))


def read_voc(folder: Path, charset: str | None, fixed: list[str] | None) -> dict[str, Table]:
    """By the splits in `ImageSets/Main`, where there are any."""
    root, walk = Path(os.path.abspath(folder)), Walk(Path(os.path.abspath(folder / "JPEGImages")))
    images: dict[str, str] = {}
    for key in walk.files(""):
        if (other := images.setdefault(os.path.splitext(key)[0], key)) != key:
            raise SourceError(f"{walk.root} has both {other} and {key}. Remove or rename one.")
    files = (p for p in (root / "Annotations").rglob("*.xml") if not is_litter(p.name))
    stems = sorted({*images, *(str(p.relative_to(root / "Annotations"))[:-4] for p in files)})
    sets = {name: root / f"ImageSets/Main/{name}.txt" for name in ("train", "val", "test")}
    if not (sets["train"].is_file() or sets["val"].is_file()):
        sets = {"trainval": root / "ImageSets/Main/trainval.txt"} | sets
    splits = {
        name: [line.strip() for _, line in read_lines(path, charset)]
        for name, path in sets.items()
        if path.is_file()
    }
    splits = {name: own for name, own in splits.items() if own} or {"": stems}
    tables = {}
    for name, own in splits.items():
        keys = (f"JPEGImages/{images[stem]}" if stem in images else None for stem in own)
        paths = [root / "Annotations" / f"{stem}.xml" for stem in own]
        tables[name] = annotated_images(root, zip(keys, paths, strict=True), charset, fixed)
        tables[name].described_by = Strings.of(map(str, [*paths, sets.get(name, root)]))
    return tables
