"""From the scans of a foreign dataset's files to its catalog."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import SourceError
from fmtbench.core.index import is_inline, overrun_files
from fmtbench.core.manifest import File, Manifest, Part
from fmtbench.core.schema import Field, Fields, listed_field
from fmtbench.core.strings import Strings
from fmtbench.formats.discovery import naming
from fmtbench.formats.discovery.boxes import advice_on, find_boxes, parent_of
from fmtbench.formats.discovery.find import ForeignFiles
from fmtbench.formats.discovery.labels import as_labels, as_numbers
from fmtbench.formats.discovery.remarks import (
    FILES,
    FOLDERS,
    classes_by_file,
    classes_by_folder,
    names_of_files,
    partitions,
    quoted,
    remarks_on,
    side_by_side,
)
from fmtbench.formats.grouping import EVERY
from fmtbench.formats.layout import Layout
from fmtbench.formats.scanning import KEY, Refusal, Scanner
from fmtbench.formats.survey import NUMBERS, Column, ScanResult, joined
from fmtbench.sources.options import NO_LABELS, SourceOptions
from fmtbench.sources.roles import names_coordinates
from fmtbench.sources.samples.boxes import Boxes
from fmtbench.sources.summary import sample_line


@dataclass(frozen=True)
class Binding:
    """Where a field comes from."""

    theirs: str
    # None for the bytes of an image file.
    layout: Layout | None
    # Set where the index has the ranges of the pieces that values parse from, and not their own.
    piece: str | None


@dataclass(frozen=True)
class Catalog:
    root: Path
    # Its settings hold the bindings, the notes, the names in the index and a stamp of the files.
    manifest: Manifest
    index: Columns
    keys: Strings
    # Text is kept whole, since it often lies in the files escaped, or in a heap of their own.
    texts: dict[str, Strings]
    boxes: Boxes | None
    # What its masks and boxes were drawn on, if that is known.
    drawn_on: str | None = None
    # The path that gives it without the other splits.
    alone: str = ""

    @property
    def notes(self) -> list[str]:
        return list(self.manifest.settings["notes"])

    @property
    def bindings(self) -> dict[str, Binding]:
        return msgspec.convert(self.manifest.settings["bindings"], dict[str, Binding])

    @property
    def reading(self) -> list[str]:
        """Which of their columns is which field, and a first sample."""
        parts = "; ".join(f"{name} from {each.theirs!r}" for name, each in self.bindings.items())
        fields = self.manifest.fields.items()
        values = {n: self.index[n][0] for n, f in fields if f.kind == "array" and is_inline(f)}
        first = sample_line(self.keys[0], values, self.manifest.classes, "")
        return [f"Read {self.root}: {parts}. --fields chooses others."] * bool(parts) + [first]


def assembled(
    found: ForeignFiles,
    root: Path,
    scans: dict[str, ScanResult],
    files: list[File],
    scanner: Scanner,
    given: dict[str, str],
    options: SourceOptions,
) -> Catalog:
    beside, finds_targets = side_by_side(scans), options.finds_targets
    remarks, scanner.in_order = remarks_on(scans), all(scan.in_order for scan in scans.values())
    beyond_library = next(filter(None, (scan.beyond_library for scan in scans.values())), None)
    strays = [name for scan in scans.values() for name in scan.strays]
    scans = {name: scan for name, scan in scans.items() if scan.columns or scan.count}
    if strays and not scans:
        raise SourceError(
            f"{found.pattern} holds no samples, only: {quoted(strays)}. "
            "Give a dataset of images or numbers."
        )
    names = dict.fromkeys(name for scan in scans.values() for name in scan.columns)
    columns = {n: joined([scan.columns.get(n) for scan in scans.values()]) for n in names}
    own_counts = tuple(scan.count for scan in scans.values() if scan.count) or None
    if own_counts and len(own_counts) == len(scans):
        columns = partitions([*scans], own_counts) | columns
    if FILES in given.values() and columns:
        columns[FILES] = names_of_files(scans, own_counts or next(iter(columns.values())).counts)
    chosen = naming.choose(found.pattern, columns, own_counts, given, scanner.takes_patterns)
    counts = columns[next(iter(chosen.values()))].counts
    parts = [Part(name, count) for name, count in zip(scans, counts, strict=True)]
    for part in (part for part in parts if not part.count):
        raise Refusal(
            f"{part.name} has no {next(iter(chosen.values()))}, as the others have",
            "Give the files of one dataset, with a pattern that leaves it out.",
        )
    fields, index, bindings, classes, notes = Fields(), Columns(), {}, list[str](), list[str]()
    texts, first = {}, next(iter(scans.values()))
    objects, taken = None, list[str | None]()
    if finds_targets and naming.has_image(chosen, columns, first.planes):
        whole = {name: column for name, column in columns.items() if column.counts == counts}
        values = partial(_values, scanner, root, parts, columns)
        objects = find_boxes(whole, chosen["image"], given, values)
        remarks += [] if objects else advice_on(n for n in whole if n not in given.values())
    if objects:
        # What else is known of each box would be out of step once one is cropped away.
        taken, group = [*objects.columns, objects.labels], parent_of(objects.columns[0])
        stale = {n for n in columns if group and parent_of(n) == group} - {*given.values()}
        stale -= {chosen["image"], *(n for n in stale if columns[n].shape == ())}
        chosen = {n: theirs for n, theirs in chosen.items() if theirs not in (*taken, *stale)}
    if "image" in chosen and "label" not in chosen and KEY in columns:
        folders, notes = classes_by_folder(columns[KEY])
        if folders:
            columns[FOLDERS], first.classes[FOLDERS] = folders
            chosen = {"image": chosen["image"], "label": FOLDERS} | chosen
    if [*chosen] == ["image"] and not (notes or objects):
        notes = classes_by_file(scans)
    if options.columns == NO_LABELS and len(chosen) > 1:
        chosen.pop("label", None)
    for name, theirs in chosen.items():
        column = columns[theirs]
        if name == "label":
            column = as_numbers(column) if EVERY in theirs else column
            column, classes, on_labels = as_labels(column, first.classes.get(theirs))
            notes += on_labels
        image = fields.get("image")
        field, layout = naming.field_of(
            name, column, first.planes, image if finds_targets else None
        )
        fields[name] = _on_image(field, image)
        if fields[name].listed and column.texts:
            texts[name] = column.texts
            continue
        place, piece = _place(fields[name], column, layout)
        index |= {} if place is None else {name: place}
        bindings[name] = asdict(Binding(theirs, layout, piece))
        if place is not None and not is_inline(fields[name]):
            # The direct reader trusts ranges with raw memory.
            for number in overrun_files(place, files):
                raise ValueError(f"{files[number].name} is truncated")
    if objects:
        listed = ("boxes", "labels")[: 1 + bool(objects.labels)]
        fields |= {name: listed_field(name, name) for name in listed}
        classes, notes = (
            classes or first.classes.get(objects.labels or "", []),
            notes + objects.notes,
        )
    key = naming.key_column(columns, counts)
    left = {
        n: c
        for n, c in columns.items()
        if n not in (*chosen.values(), *taken, KEY) and c is not key
    }
    notes += [f"Left out, unless --fields names them: {naming.listing(left)}."] * bool(left)
    notes += remarks
    row_keys = (f"{part.name}:{row}" for part in parts for row in range(part.count))
    keys = key.texts if key and key.texts else Strings.of(row_keys)
    fingerprint = hashlib.sha256(repr((files, fields)).encode(errors="replace") + keys.text)
    for column_of_index in (*index.values(), *(objects.boxes.arrays().values() if objects else ())):
        fingerprint.update(column_of_index.tobytes())
    for strings in texts.values():
        fingerprint.update(strings.text)
    manifest = Manifest(
        format=found.format,
        count=sum(counts),
        payload=max(1, sum(columns[theirs].nbytes for theirs in chosen.values())),
        fields=fields,
        classes=classes,
        fingerprint=fingerprint.hexdigest(),
        settings={
            "bindings": bindings,
            "notes": notes,
            "beside": beside,
            "indexed": [*index],
            # Whether its classes are only those that occur in it.
            "found_classes": not first.classes.get(label := chosen.get("label", ""))
            or label == FOLDERS,
            "unmovable": [n for n in fields if finds_targets and _is_unmovable(fields[n], given)],
            "beyond_library": beyond_library,
            "in_order": all(scan.in_order for scan in scans.values()),
        },
        parts=parts,
        files=files,
        notes=[],
        ranged=all(name in index or field.listed for name, field in fields.items()),
    )
    return Catalog(root, manifest, index, keys, texts, objects.boxes if objects else None)


def _values(
    scanner: Scanner,
    root: Path,
    parts: list[Part],
    columns: Mapping[str, Column],
    name: str,
    most: int | None,
) -> list[Any]:
    """Of a column, read again, since a scan keeps only what is small and of one shape."""
    if (kept := columns[name].values) is not None:
        return [*kept[:most]]
    values: list[Any] = []
    for part in parts[: 1 if most else None]:
        wanted = {name: columns[name].dtype if columns[name].holds == NUMBERS else ""}
        rows = np.arange(min(part.count, most or part.count))
        values += [*scanner.open(root / part.name, wanted, library=False)(rows)[name]]
    return values


def _is_unmovable(field: Field, given: Mapping[str, str]) -> bool:
    return field.kind == "array" and field.name not in given and names_coordinates(field.name)


def _on_image(field: Field, image: Field | None) -> Field:
    """A mask may have to be turned, to lie on the picture that a file shows."""
    if not (field.kind == "mask" and field.shape and image and image.encoding == "original"):
        return field
    on_its_side = image.shape is None or image.shape[:2] == field.shape[1::-1] != field.shape[:2]
    return replace(field, shape=None) if on_its_side else field


def _place(field: Field, column: Column, layout: Layout | None) -> tuple[Array | None, str | None]:
    """A field's column of the index, and the piece that it is of."""
    if is_inline(field):
        assert layout is not None and column.values is not None
        return layout.applied(column.values), None
    if column.ranges is not None and (field.dense or layout is None):
        return column.ranges, None
    return column.piece_ranges, column.piece
