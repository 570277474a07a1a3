"""What a dataset holds: as facts, as a document, and as a contact sheet."""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from fmtbench.core.columns import Array, Columns, spread
from fmtbench.core.errors import Error, UsageError, cause
from fmtbench.core.schema import BANDS, Field, name_of
from fmtbench.core.text import counted, printable
from fmtbench.core.units import show_bytes
from fmtbench.dataset.converted import ContainerDataset, ForeignDataset
from fmtbench.dataset.stored import FolderDataset, StoredDataset
from fmtbench.report.document import Cell, Heading, Part, Table, Text, number
from fmtbench.sources.summary import left_out_line

SHEET_SAMPLES = 96
_TILE, _CAPTION, _GAP = 128, 14, 6
_LISTED_CLASSES = 20


def facts_of(dataset: StoredDataset) -> dict[str, Any]:
    labels = dataset.labels if dataset.classes and "label" in dataset.fields else None
    counts = []
    if labels is not None and labels.size == len(labels):
        # A label such as -1 is of no class.
        known = labels[(labels >= 0) & (labels < len(dataset.classes))].astype(np.int64)
        counts = np.bincount(known, minlength=len(dataset.classes)).tolist()
    facts: dict[str, Any] = {
        "path": str(dataset.path),
        "format": dataset.format,
        "count": len(dataset),
        "fields": {name: asdict(field) for name, field in dataset.fields.items()},
        "classes": dataset.classes,
        "class_counts": counts,
        "sample_bytes": dataset.traits.stored_bytes,
        "reader": dataset.reader,
        "notes": list(dataset.notes),
    }
    if isinstance(dataset, ForeignDataset):
        facts["notes"] += dataset.catalog.reading
    if isinstance(dataset, FolderDataset):
        facts["left_out"] = dict(+dataset.table.left_out)
    if isinstance(dataset, ContainerDataset):
        manifest = dataset.manifest
        facts |= {
            "parts": len(manifest.parts),
            "bytes_on_disk": manifest.size,
            "payload_bytes": manifest.payload,
            "overhead": manifest.size / manifest.payload - 1,
            "fingerprint": manifest.fingerprint,
        }
    return facts


def parts_of(facts: dict[str, Any]) -> list[Part]:
    size = f"{facts['count']:,} samples of about {show_bytes(facts['sample_bytes'])}"
    if "parts" in facts:
        size += (
            f"; {show_bytes(facts['bytes_on_disk'])} on disk in {counted(facts['parts'], 'part')}, "
            f"an overhead of {facts['overhead']:.1%}"
        )
    fields: list[list[Cell]] = [
        [name, f["kind"], f["dtype"], _shape(f["shape"]), f["encoding"]]
        for name, f in facts["fields"].items()
    ]
    parts: list[Part] = [
        Heading(f"{facts['path']} ({facts['format']})"),
        Text(f"{size}."),
        Table(["field", "kind", "dtype", "shape", "encoding"], fields),
    ]
    notes = [*facts["notes"], *left_out_line(Counter(facts.get("left_out", {})))]
    parts += [Text(note, "caution") for note in notes]
    classes: list[list[Cell]] = [
        [number(label), name, number(count)]
        for label, (name, count) in enumerate(
            zip(facts["classes"], facts["class_counts"], strict=False)
        )
    ]
    if classes:
        parts += [Text(""), Table(["label", "class", "samples"], classes[:_LISTED_CLASSES])]
    elif names := facts["classes"]:
        # Those of objects, which only reading every sample could count.
        listed: list[list[Cell]] = [[number(label), name] for label, name in enumerate(names)]
        parts, classes = (
            [*parts, Text(""), Table(["label", "class"], listed[:_LISTED_CLASSES])],
            listed,
        )
    if len(classes) > _LISTED_CLASSES:
        parts.append(Text(f"And {len(classes) - _LISTED_CLASSES:,} more, which --json lists."))
    return parts


def _shape(shape: tuple[int, ...] | None) -> str:
    return "varies" if shape is None else "x".join(map(str, shape)) or "scalar"


def write_sheet(dataset: StoredDataset, path: Path) -> None:
    """Samples from all through the dataset, as the loader decodes them."""
    pictures = [name for name, field in dataset.fields.items() if field.picture]
    if not pictures:
        raise UsageError(f"{dataset.path} holds no images to put on a contact sheet.")
    _check_sheet_path(path)
    count = min(len(dataset), SHEET_SAMPLES // len(pictures))
    across = len(pictures) * min(count, max(1, 12 // len(pictures)))
    width, height = _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (across * width, math.ceil(count * len(pictures) / across) * height), "#808890"
    )
    for place, index in enumerate(spread(len(dataset), count)):
        sample = dataset.decode(index[None], dataset.read(index[None]))
        for side, name in enumerate(pictures):
            row, column = divmod(place * len(pictures) + side, across)
            caption = name if side else printable(dataset.keys[index])[-22:]
            sheet.paste(
                _tile(
                    _shown(sample[name][0], dataset.fields[name]),
                    caption,
                    [] if side else _objects(dataset, sample),
                ),
                (column * width + _GAP // 2, row * height + _GAP // 2),
            )
    signature = PngInfo()
    signature.add_text("Software", "fmtbench")
    try:
        sheet.save(path, "PNG", pnginfo=signature)
    except OSError as error:
        raise Error(f"Cannot write {path}: {cause(error)}. Choose another place.") from error


def _check_sheet_path(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise UsageError(f"A contact sheet is a PNG file. Name it {path.with_suffix('.png').name}.")
    if path.exists() and b"Software\0fmtbench" not in path.read_bytes()[:200]:
        raise Error(f"{path} exists, and fmtbench did not write it. Choose another name.")


def _shown(picture: Array, field: Field) -> Array:
    """Of bands: all three, or else the middle one, stretched from the least value to the most."""
    if field.mode != BANDS:
        return picture
    middle = picture[..., picture.shape[2] // 2]
    if field.kind == "mask":
        return middle
    values = np.nan_to_num(
        picture if picture.shape[2] == 3 else middle[..., None], posinf=0, neginf=0
    )
    levels: Array = np.interp(values, (values.min(), values.max()), (0, 255))
    return levels.astype(np.uint8)


def _objects(dataset: StoredDataset, sample: Columns) -> list[tuple[Array, int, str]]:
    """Each box of one sample, with the number and the name of its class."""
    boxes, labels = (name_of(kind, dataset.fields) for kind in ("boxes", "labels"))
    found = sample[boxes][0] if boxes else []
    ids, names = (
        sample[labels][0] if labels else [-1] * len(found),
        dict(enumerate(dataset.classes)),
    )
    return [(box, label, names.get(label, "")) for box, label in zip(found, ids, strict=True)]


def _tile(picture: Array, caption: str, objects: list[tuple[Array, int, str]]) -> Image.Image:
    if picture.ndim == 2:
        # Ids as unlike colours, with 0 as black.
        picture = (picture.astype(np.int64)[..., None] * [151, 83, 211] % 256).astype(np.uint8)
    elif picture.dtype == np.uint16:
        # By the bits that are in use, since 12-bit values would look black.
        picture = (picture >> max(0, int(picture.max()).bit_length() - 8)).astype(np.uint8)
    image = Image.fromarray(np.broadcast_to(picture, (*picture.shape[:2], 3)).copy())
    scale = _TILE / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    tile = Image.new("RGB", (_TILE, _TILE + _CAPTION), "#808890")
    tile.paste(image.resize(size, Image.Resampling.NEAREST if scale > 1 else None))
    draw = ImageDraw.Draw(tile)
    for box, label, name in objects:
        colour, (left, top, right, bottom) = f"hsv({label * 137 % 360},100%,100%)", box * scale
        draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour)
        draw.text((left + 2, top), printable(name)[:12].replace("\n", " "), colour, font_size=8)
    draw.text((0, _TILE + 1), caption, "black")
    return tile
