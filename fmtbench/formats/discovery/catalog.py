"""A foreign dataset's manifest and index, made by a scan and kept in the user's cache folder."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from fmtbench.core.columns import Array, Columns
from fmtbench.core.errors import SourceError, UsageError, require_choice
from fmtbench.core.index import IndexFile, arrays_of, is_inline, overrun_files, write_index
from fmtbench.core.manifest import File, Manifest, Part
from fmtbench.core.resources import cache_home
from fmtbench.core.schema import BANDS, EVERY_MODE, MODES, Field
from fmtbench.core.strings import Strings
from fmtbench.formats import load
from fmtbench.formats.discovery import naming
from fmtbench.formats.discovery.find import ForeignFiles
from fmtbench.formats.discovery.recognise import reading
from fmtbench.formats.discovery.remarks import (
    FILES,
    FOLDERS,
    classes_by_file,
    classes_by_folder,
    names_of_files,
    quoted,
    remarks_on,
)
from fmtbench.formats.grouping import EVERY
from fmtbench.formats.layout import Layout
from fmtbench.formats.scanning import KEY, Refusal
from fmtbench.formats.survey import NUMBERS, TEXT, Column, ScanResult, joined
from fmtbench.sources.classes import class_names
from fmtbench.sources.labels import numbered, renumbered
from fmtbench.sources.options import FieldMap, SourceOptions
from fmtbench.sources.reading import sample_line
from fmtbench.storage.files import unreadable

# A change to what a scan finds must raise this, so that earlier catalogs are made again.
_VERSION = 4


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


def catalogs_of(
    splits: Mapping[str, ForeignFiles], options: SourceOptions, mode: str | None
) -> dict[str, Catalog]:
    """For each split. All share one class mapping."""
    if options.columns or options.masks or options.root:
        raise UsageError(
            f"--columns, --masks and --root describe image files, and this is a dataset in "
            f"{next(iter(splits.values())).format}. Name its fields with --fields."
        )
    catalogs = {
        name: _in_mode(catalog_of(found, options.fields), mode) for name, found in splits.items()
    }
    named = {tuple(catalog.manifest.classes) for catalog in catalogs.values()} - {()}
    if options.classes is None and len(named) <= 1:
        return catalogs
    given = options.classes or sorted({name for classes in named for name in classes})
    classes = class_names(given, options.charset)
    # A test split often has no labels.
    labelled = [name for name, catalog in catalogs.items() if "label" in catalog.manifest.fields]
    return catalogs | {name: with_classes(catalogs[name], classes) for name in labelled or catalogs}


def _in_mode(catalog: Catalog, mode: str | None) -> Catalog:
    """Image files can be decoded to any mode. Raw pixels have theirs."""
    if mode is None:
        return catalog
    require_choice("mode", mode, EVERY_MODE)
    modes = {field.mode for field in catalog.manifest.fields.values()}
    if mode == BANDS and BANDS not in modes:
        raise UsageError(
            f"Most images in {catalog.root} are ordinary pictures, and in another tool's dataset "
            "those cannot be read as bands. Unpack them into a folder, and give that."
        )

    def decoded(field: Field) -> Field:
        if field.kind != "image" or field.encoding == "raw" or BANDS in (mode, field.mode):
            return field
        dtype, channels = MODES[mode]
        return replace(
            field, mode=mode, dtype=dtype, shape=field.shape and (*field.shape[:2], channels)
        )

    fields = {name: decoded(field) for name, field in catalog.manifest.fields.items()}
    return replace(catalog, manifest=replace(catalog.manifest, fields=fields))


def catalog_of(found: ForeignFiles, fields: FieldMap | None) -> Catalog:
    given, scanner = naming.parse_map(fields), load(found.format).scanner
    scanner.asked = given
    paths = [Path(os.path.abspath(path)) for path in found.paths]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    try:
        statuses = {file: file.stat() for path in paths for file in scanner.files(path)}
    except OSError as error:
        raise unreadable(error.filename, error) from error
    stamp = _digest([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses.values()])
    cache = cache_home() / "indexes" / f"{_digest([_VERSION, *map(str, statuses), given])}.npz"
    if (cached := _read(cache, root)) and cached.manifest.settings["stamp"] == stamp:
        return cached
    numbers, scans = {file: number for number, file in enumerate(statuses)}, {}
    for path, as_given in zip(paths, found.paths, strict=True):
        with reading(as_given, found.format):
            scans[str(path.relative_to(root))] = scanner.scan(path, numbers)
    files = [File(str(file.relative_to(root)), s.st_size, "") for file, s in statuses.items()]
    with reading(Path(found.pattern), found.format):
        catalog = _assembled(found, root, scans, files, given)
    catalog.manifest.settings.update(stamp=stamp, asked=scanner.asked)
    _write(cache, catalog)
    return catalog


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _assembled(
    found: ForeignFiles,
    root: Path,
    scans: dict[str, ScanResult],
    files: list[File],
    given: dict[str, str],
) -> Catalog:
    remarks = remarks_on(scans)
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
    if FILES in given.values() and columns:
        columns[FILES] = names_of_files(scans, own_counts or next(iter(columns.values())).counts)
    by_pattern = load(found.format).scanner.takes_patterns
    chosen = naming.choose(found.pattern, columns, own_counts, given, by_pattern)
    counts = columns[next(iter(chosen.values()))].counts
    parts = [Part(name, count) for name, count in zip(scans, counts, strict=True)]
    for part in (part for part in parts if not part.count):
        raise Refusal(
            f"{part.name} has no {next(iter(chosen.values()))}, as the others have",
            "Give the files of one dataset, with a pattern that leaves it out.",
        )
    fields, index, bindings, classes, notes = {}, Columns(), {}, list[str](), list[str]()
    texts, first = {}, next(iter(scans.values()))
    if "image" in chosen and "label" not in chosen and KEY in columns:
        folders, notes = classes_by_folder(columns[KEY])
        if folders:
            columns[FOLDERS], first.classes[FOLDERS] = folders
            chosen = {"image": chosen["image"], "label": FOLDERS} | chosen
    if [*chosen] == ["image"] and not notes:
        notes = classes_by_file(scans)
    for name, theirs in chosen.items():
        column = columns[theirs]
        if name == "label":
            column = _as_numbers(column) if EVERY in theirs else column
            column, classes, on_labels = _as_labels(column, first.classes.get(theirs))
            notes += on_labels
        fields[name], layout = naming.field_of(name, column, first.planes)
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
    key = naming.key_column(columns, counts)
    left = {n: c for n, c in columns.items() if n not in (*chosen.values(), KEY) and c is not key}
    notes += [f"Left out, unless --fields names them: {naming.listing(left)}."] * bool(left)
    notes += remarks
    row_keys = (f"{part.name}:{row}" for part in parts for row in range(part.count))
    keys = key.texts if key and key.texts else Strings.of(row_keys)
    fingerprint = hashlib.sha256(repr((files, fields)).encode(errors="replace") + keys.text)
    for column_of_index in index.values():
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
            "indexed": [*index],
            "beyond_library": beyond_library,
            "in_order": all(scan.in_order for scan in scans.values()),
        },
        parts=parts,
        files=files,
        notes=[],
        ranged=len(index) + len(texts) == len(fields),
    )
    return Catalog(root, manifest, index, keys, texts)


def _place(field: Field, column: Column, layout: Layout | None) -> tuple[Array | None, str | None]:
    """A field's column of the index, and the piece that it is of."""
    if is_inline(field):
        assert layout is not None and column.values is not None
        return layout.applied(column.values), None
    if column.ranges is not None and (field.dense or layout is None):
        return column.ranges, None
    return column.piece_ranges, column.piece


def _as_numbers(column: Column) -> Column:
    """A database of bytes spells out its numbers, and "-1" or "0.5" is no class's name."""
    texts = column.texts if column.holds == TEXT else None
    if not texts or not all(re.fullmatch(r"\s*-?\d{1,15}(\.\d+)?(e-\d+)?\s*", t) for t in texts):
        return column
    values = np.array([*map(float, texts)])
    return Column(NUMBERS, column.counts, values.nbytes, values.dtype.str, (), values)


def _as_labels(column: Column, names: list[str] | None) -> tuple[Column, list[str], list[str]]:
    """Whole numbers become int64 and text becomes classes. Then come their names, and any notes."""
    values = column.values
    if column.holds == TEXT:
        texts = [text.strip() for text in column.texts or ()]
        if all(text.isdecimal() for text in texts):
            names, values = None, np.array([*map(int, texts)])
        else:
            names, values = numbered(texts)
    if values is None or values.shape[1:] not in ((), (1,)):
        return column, [], []
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.int64).reshape(-1)
    if (labels != values.reshape(-1)).any():
        return column, [], []
    least, most = int(labels.min()), int(labels.max())
    notes = [f"Labels run from 1 to {most}, as they are stored. They were not shifted."] * (
        least == 1
    )
    column = replace(column, holds=NUMBERS, dtype=labels.dtype.str, shape=(), values=labels)
    return column, names if names and least >= 0 and most < len(names) else [], notes


def with_classes(catalog: Catalog, classes: list[str]) -> Catalog:
    """Its labels as numbers into `classes`: by name where it has names, else as they are."""
    labels, own = catalog.index.get("label"), catalog.manifest.classes
    if labels is None or labels.dtype != np.int64 or labels.ndim != 1:
        raise SourceError(f"The files in {catalog.root} have no labels for classes to name.")
    labels = renumbered(labels, own, classes, str(catalog.root), catalog.keys)
    fingerprint = _digest([catalog.manifest.fingerprint, classes])
    manifest = replace(catalog.manifest, classes=classes, fingerprint=fingerprint)
    return replace(catalog, manifest=manifest, index=catalog.index | {"label": labels})


def _read(path: Path, root: Path) -> Catalog | None:
    with suppress(Exception):
        file = IndexFile(path, path.read_bytes())
        manifest = Manifest.parse(file.arrays(["manifest"])[0].tobytes(), path)
        names = manifest.settings["indexed"]
        index = dict(zip(names, file.arrays([f"field.{name}" for name in names]), strict=True))
        texts = {n: file.strings(f"text.{n}") for n, f in manifest.fields.items() if f.listed}
        return Catalog(root, manifest, index, file.keys(), texts)
    return None


def _write(path: Path, catalog: Catalog) -> None:
    """Where there is no cache to write to, the next opening scans again."""
    more = {"manifest": np.frombuffer(catalog.manifest.to_bytes(), np.uint8)}
    for name, strings in catalog.texts.items():
        more |= arrays_of(f"text.{name}", strings)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write_index(Path(folder, path.name), catalog.index, catalog.keys, **more)
            Path(folder, path.name).replace(path)
