"""Pascal VOC: an XML file for each image."""

import os
from functools import partial
from pathlib import Path
from typing import NoReturn
from unicodedata import normalize
from xml.etree import ElementTree

from fmtbench.core.errors import SourceError
from fmtbench.core.strings import Strings
from fmtbench.sources.annotations.each import annotated_images
from fmtbench.sources.files.lines import first_bytes, read_document, read_lines, text_of
from fmtbench.sources.files.walk import Walk, is_litter
from fmtbench.sources.options import Request
from fmtbench.sources.samples.collector import Collector
from fmtbench.sources.samples.table import Table
from fmtbench.sources.splits import in_order, is_split, split_of

MOST_BYTES = 4 << 20
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _NoDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> NoReturn:
        raise ValueError("it has a DOCTYPE, which could define entities of any size")


def parsed(path: Path, charset: str | None, tag: str, limit: int) -> ElementTree.Element:
    data = read_document(path, limit)
    try:
        parser = ElementTree.XMLParser(target=_NoDoctype())
        document = ElementTree.XML(text_of(data, charset, path) if charset else data, parser)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise SourceError(f"{path}: cannot read it as XML: {error}.") from None
    if document.tag != tag:
        raise SourceError(f"{path}: it is <{document.tag}>, and not <{tag}>.")
    return document


def is_annotation(path: Path) -> bool:
    return b"<annotation" in first_bytes(path)


def read_objects(charset: str | None, found: Collector, row: int, path: Path) -> None:
    document = parsed(path, charset, "annotation", MOST_BYTES)
    sides = (document.findtext(f"size/{side}") for side in ("height", "width"))
    found.state_size(row, *sides)
    for place, each in enumerate(document.findall("object"), 1):
        box = [each.findtext(f"bndbox/{corner}") for corner in _CORNERS]
        name = normalize("NFC", each.findtext("name") or "").strip()
        found.box(row, f"{path}, object {place}", name, box)
        for more in (child for child in each if child.tag not in ("name", "bndbox")):
            if len(more) or (more.text or "").strip() not in ("", "0", "Unspecified"):
                found.not_carried[more.tag] += 1


def is_voc(folder: Path) -> bool:
    return (folder / "JPEGImages").is_dir() and any(folder.glob("Annotations/**/*.xml"))


def sets_in(folder: Path) -> dict[str, Path]:
    """The lists of its splits. Beside them lie one for each class, and some that join others."""
    files = folder.glob("ImageSets/Main/*.txt")
    sets = {
        f.stem: f for f in files if f.stem.isalpha() and is_split(f.stem) and first_bytes(f).strip()
    }
    apart = {"train", "val"} & {*map(split_of, sets)}
    return {n: sets[n] for n in in_order(sorted(sets)) if not (apart and split_of(n) == "trainval")}


def read_voc(folder: Path, listed: Path | None, request: Request) -> Table:
    """The images of one list, or all."""
    root, walk = Path(os.path.abspath(folder)), Walk(Path(os.path.abspath(folder / "JPEGImages")))
    images: dict[str, str] = {}
    for key in walk.files(""):
        if (other := images.setdefault(os.path.splitext(key)[0], key)) != key:
            raise SourceError(f"{walk.root} has both {other} and {key}. Remove or rename one.")
    if listed:
        stems = [line.strip() for _, line in read_lines(listed, request.charset)]
    else:
        files = (p for p in (root / "Annotations").rglob("*.xml") if not is_litter(p.name))
        stems = sorted({*images, *(str(p.relative_to(root / "Annotations"))[:-4] for p in files)})
    pairs = (
        (f"JPEGImages/{images[stem]}" if stem in images else None, root / f"Annotations/{stem}.xml")
        for stem in stems
    )
    found = Collector(str(root), root, None, request.classes)
    table = annotated_images(found, pairs, partial(read_objects, request.charset))
    table.described_by = Strings.of([*table.described_by, str(listed or root)])
    return table
