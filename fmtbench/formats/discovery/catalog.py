"""A foreign dataset's manifest and index, made by a scan and kept in the user's cache folder."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fmtbench.core.errors import Error, SourceError, UsageError, require_choice
from fmtbench.core.index import IndexFile, arrays_of, is_inline, write_index
from fmtbench.core.manifest import File, Manifest
from fmtbench.core.resources import cache_home
from fmtbench.core.schema import ASKED, BANDS, EVERY_MODE, LOSSLESS, MODES, Field
from fmtbench.formats import load
from fmtbench.formats.discovery import naming
from fmtbench.formats.discovery.assembly import Catalog as Catalog
from fmtbench.formats.discovery.assembly import assembled
from fmtbench.formats.discovery.find import ForeignFiles, other_splits
from fmtbench.formats.discovery.recognise import reading
from fmtbench.sources.classes import class_names
from fmtbench.sources.options import NO_LABELS, SourceOptions
from fmtbench.sources.refusals import require_varied
from fmtbench.sources.samples.boxes import ARRAYS, Boxes
from fmtbench.sources.samples.labels import renumbered, shared_by_splits, union
from fmtbench.sources.summary import left_out_line
from fmtbench.storage.files import unreadable

# A change to what a scan finds must raise this, so that earlier catalogs are made again.
_VERSION = 6


def catalogs_of(
    splits: Mapping[str, ForeignFiles], options: SourceOptions, mode: str | None
) -> dict[str, Catalog]:
    """For each split. A split that is given by itself numbers its classes as among the others."""
    if options.columns not in (None, NO_LABELS) or options.masks or options.root:
        raise UsageError(
            f"--columns, --masks and --root describe image files, and this is a dataset in "
            f"{next(iter(splits.values())).format}. Name its fields with --fields."
        )
    catalogs = {name: _finished(found, options, mode) for name, found in splits.items()}
    # A test split often has no labels.
    labelled = {name: each for name, each in catalogs.items() if "label" in each.manifest.fields}
    if options.classes is not None:
        fixed = class_names(options.classes, options.charset)
        return catalogs | {
            n: with_classes(each, fixed) for n, each in (labelled or catalogs).items()
        }
    own = {name: each.manifest.classes for name, each in labelled.items()}
    if own.get("") and catalogs[""].manifest.settings["found_classes"]:
        own[""] = _among_others(splits[""], options) or own[""]
    for name, classes in shared_by_splits(own).items():
        if own[name] and classes != catalogs[name].manifest.classes:
            catalogs[name] = with_classes(catalogs[name], classes)
    if labelled and options.checks_labels:
        labels = [
            c.index["label"] for c in labelled.values() if is_inline(c.manifest.fields["label"])
        ]
        require_varied(next(iter(splits.values())).pattern, labels, union(own.values()))
    return catalogs


def _among_others(found: ForeignFiles, options: SourceOptions) -> list[str]:
    """The classes that a split has when its whole folder is read."""
    with suppress(Error):
        splits = other_splits(found)
        own = {name: catalog_of(each, options).manifest.classes for name, each in splits.items()}
        for name, classes in shared_by_splits(own).items():
            if os.path.samefile(min(splits[name].paths), min(found.paths)):
                return classes
    return []


def _finished(found: ForeignFiles, options: SourceOptions, mode: str | None) -> Catalog:
    catalog = _in_mode(catalog_of(found, options), mode)
    catalog.manifest.settings["notes"] += left_out_line(found.left_out)
    return replace(catalog, drawn_on=options.drawn_on, alone=found.pattern)


def _in_mode(catalog: Catalog, mode: str | None) -> Catalog:
    """Image files can be decoded to any mode. Raw pixels have theirs."""
    if mode is None:
        return catalog
    require_choice("mode", mode, EVERY_MODE)

    def decoded(field: Field) -> Field:
        if field.rule != LOSSLESS or mode == field.mode == BANDS:
            return field
        if mode == BANDS:
            raise UsageError(
                f"Most images in {catalog.root} are ordinary pictures, and in another tool's "
                "dataset those cannot be read as bands. Unpack them into a folder, and give that."
            )
        dtype, channels = MODES[mode]
        return replace(
            field,
            mode=mode,
            dtype=dtype,
            shape=field.shape and (*field.shape[:2], channels),
            rule=ASKED,
        )

    fields = {name: decoded(field) for name, field in catalog.manifest.fields.items()}
    return replace(catalog, manifest=replace(catalog.manifest, fields=fields))


def catalog_of(found: ForeignFiles, options: SourceOptions) -> Catalog:
    given, scanner = naming.parse_map(options.fields), load(found.format).scanner
    scanner.asked = given
    paths = [Path(os.path.abspath(path)) for path in found.paths]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    try:
        statuses = {file: file.stat() for path in paths for file in scanner.files(path)}
    except OSError as error:
        raise unreadable(error.filename, error) from error
    stamp = _digest([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses.values()])
    asked = [_VERSION, *map(str, statuses), given, options.finds_targets, options.columns]
    cache = cache_home() / "indexes" / f"{_digest(asked)}.npz"
    if (cached := _read(cache, root)) and cached.manifest.settings["stamp"] == stamp:
        return cached
    numbers, scans = {file: number for number, file in enumerate(statuses)}, {}
    for path, as_given in zip(paths, found.paths, strict=True):
        with reading(as_given, found.format):
            scans[str(path.relative_to(root))] = scanner.scan(path, numbers)
    files = [File(str(file.relative_to(root)), s.st_size, "") for file, s in statuses.items()]
    with reading(Path(found.pattern), found.format):
        catalog = assembled(found, root, scans, files, scanner, given, options)
    catalog.manifest.settings.update(stamp=stamp, asked=scanner.asked)
    _write(cache, catalog)
    return catalog


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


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
        kinds = {name: field.kind for name, field in manifest.fields.items()}
        texts = {name: file.strings(f"text.{name}") for name in kinds if kinds[name] == "text"}
        of_boxes = [f"boxes.{name}" for name in ARRAYS]
        boxes = Boxes(*file.arrays(of_boxes)) if "boxes" in kinds.values() else None
        return Catalog(root, manifest, index, file.keys(), texts, boxes)
    return None


def _write(path: Path, catalog: Catalog) -> None:
    """Where there is no cache to write to, the next opening scans again."""
    more = {"manifest": np.frombuffer(catalog.manifest.to_bytes(), np.uint8)}
    for name, strings in catalog.texts.items():
        more |= arrays_of(f"text.{name}", strings)
    more |= {f"boxes.{n}": a for n, a in catalog.boxes.arrays().items()} if catalog.boxes else {}
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write_index(Path(folder, path.name), catalog.index, catalog.keys, **more)
            Path(folder, path.name).replace(path)
