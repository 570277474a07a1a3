"""A source made of files: a path for each picture or array, and numbers, text or boxes."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import UnidentifiedImageError

from fmtbench.core.coco import extras_among
from fmtbench.core.columns import Array, Columns, offsets_of, take
from fmtbench.core.errors import Error, SourceError, cause
from fmtbench.core.listed import unpack
from fmtbench.core.origins import Origins
from fmtbench.core.schema import PILLOW, Fields
from fmtbench.core.strings import Strings
from fmtbench.core.text import counted
from fmtbench.images.boxes import stored_values
from fmtbench.images.headers import peek, stored_size
from fmtbench.images.orientation import UPRIGHT, OrientationError
from fmtbench.sources.files.lines import text_of
from fmtbench.sources.samples.base import Source
from fmtbench.sources.samples.boxes import Boxes
from fmtbench.sources.samples.headings import Headings, matched, other_columns
from fmtbench.sources.samples.labels import (
    are_numerals,
    counting,
    is_counting,
    numbered,
    positions,
    renumbered,
)
from fmtbench.storage.files import read_whole
from fmtbench.storage.stores import store_at
from fmtbench.storage.unpacked import as_given


@dataclass(eq=False)
class Table(Source):
    name: str
    root: Path
    keys: Strings
    kinds: dict[str, str]
    # Relative to `root`, unless absolute.
    paths: dict[str, Strings]
    values: Columns
    classes: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    # The mean size of a sample's files, once it is known.
    mean_bytes: float | None = None
    texts: dict[str, Strings] = field(default_factory=dict)
    # Of any files of text among `paths`.
    charset: str | None = None
    # Gives the fields `boxes` and `labels`.
    boxes: Boxes | None = None
    # For each sample, what is wrong with its annotation, or "".
    problems: Strings | None = None
    # What its user should know.
    notes: list[str] = field(default_factory=list)
    # The files that its samples were listed from, by their whole paths.
    described_by: Sequence[str] = ()
    headings: Headings = field(default_factory=dict)
    origins: Origins = field(default_factory=lambda: Origins.one(0))
    modes: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    drawn_on: str | None = None
    plain: frozenset[str] = frozenset()
    # Those of the notes that say what may not be meant.
    doubts: list[str] = field(default_factory=list)
    # Every headed column of its list that names no files, by its heading.
    columns: dict[str, Array | Strings] = field(default_factory=dict)
    # Whether its classes are only the whole numbers that its labels are.
    counted: bool = False
    # The path that gives it without the other splits.
    alone: str = ""
    # The unpacked archives that hold its files, which stay while this does.
    unpacked: Sequence[object] = ()

    def __post_init__(self) -> None:
        if len(self.origins.numbers) != len(self.keys):
            self.origins = Origins.one(len(self.keys))

    def number_by(self, classes: list[str]) -> None:
        if classes and classes != self.classes and "label" in self.values:
            own = [] if self.counted else self.classes
            labels = renumbered(self.values["label"], own, classes, self.name, self.keys)
            self.values = self.values | {"label": labels}
        if self.boxes is not None and "labels" in self.kinds:
            labels = positions(self.classes, classes).astype(np.int64)[self.boxes.labels]
            self.boxes = replace(self.boxes, labels=labels)
        self.classes, self.counted = classes, self.counted and is_counting(classes)

    def doubt(self, note: str) -> None:
        self.notes, self.doubts = [*self.notes, note], [*self.doubts, note]

    def without(self, *names: str) -> Self:
        names += (*extras_among(self.kinds),) * ("boxes" in names)

        def kept(own: Mapping[str, Any]) -> dict[str, Any]:
            return {name: each for name, each in own.items() if name not in names}

        kinds = kept(self.kinds)
        return replace(
            self,
            kinds=kinds,
            paths=kept(self.paths),
            values=kept(self.values),
            texts=kept(self.texts),
            headings=kept(self.headings),
            boxes=self.boxes if "boxes" in kinds else None,
            classes=self.classes if kinds.keys() & {"label", "labels"} else [],
        )

    def files(self) -> Iterator[tuple[str, str]]:
        """The whole path of each file that it reads, with its field or else "annotation"."""
        yield from ((os.path.abspath(file), "annotation") for file in self.described_by)
        for name, paths in self.paths.items():
            yield from ((os.path.normpath(os.path.join(self.root, path)), name) for path in paths)

    @property
    def has_numerals(self) -> bool:
        """Whether its labels are whole numbers that stand for no named classes."""
        labels, named = self.values.get("label"), self.classes and not self.counted
        return not named and labels is not None and labels.ndim == 1 and labels.dtype.kind in "iu"

    def numerals(self) -> list[str]:
        return [*map(str, self.values["label"].tolist())] if self.has_numerals else []

    def count_classes(self, count: int) -> None:
        self.classes, self.counted = counting(count), bool(count)

    def name_numerals(self, classes: Sequence[str]) -> None:
        if is_counting(classes) or not (numerals := self.numerals()):
            return
        self.count_classes(0)
        if are_numerals(classes):
            spelled = {str(int(name)): name for name in classes}
            self.classes, labels = numbered([spelled.get(name, name) for name in numerals])
            self.values = self.values | {"label": labels}

    def match_columns(self, headings: Headings) -> None:
        paths, values = dict(self.paths), dict(self.values)
        for name, columns in matched(self.headings, headings, self.name).items():
            (first, _), fields = columns[0], {own for own, _ in columns}
            if {name, first} <= paths.keys() and self.kinds[name] == self.kinds[first]:
                paths[name] = self.paths[first]
            elif fields == {name}:
                values[name] = self.values[name][:, [place for _, place in columns]]
            else:
                raise other_columns(self.name, name, self.headings[name], headings[name])
            self.headings = self.headings | {name: headings[name]}
        if paths[main := next(iter(paths))] is not self.paths[main]:
            self.keys = paths[main]
        self.paths, self.values = paths, values

    def stored_bytes(self) -> float:
        if self.mean_bytes is None:
            # Repeats count too, since saved state holds a fingerprint that depends on this.
            spread = np.linspace(0, len(self) - 1, 64).astype(int).tolist()
            paths = [self.path(name, index) for name in self.paths for index in spread]
            self.mean_bytes = sum(store_at(self.root).each(_size, paths)) / len(spread)
        return self.mean_bytes

    def path(self, name: str, index: int) -> str:
        return os.path.join(self.root, self.paths[name][index])

    def blames_sample(self, error: Error) -> bool:
        return os.path.isdir(self.root) and not isinstance(error, OrientationError)

    def in_files(self, name: str) -> bool:
        return name in self.paths

    def where(self, name: str, index: int) -> str:
        in_file = name in self.paths
        return as_given(self.path(name, index)) if in_file else f"{self.keys[index]} ({name})"

    def require_sound(self) -> None:
        if found := [*filter(None, self.problems or ())]:
            more = f" {counted(len(found) - 1, 'more sample')} also failed." * (len(found) > 1)
            raise SourceError(
                f"{found[0]}{more} Correct that, or convert with --on-error skip to go on without "
                "such samples."
            )

    def sample(self, index: int) -> dict[str, Any]:
        if self.problems and self.problems[index]:
            raise SourceError(self.problems[index])
        files = {name: read_whole(self.path(name, index)) for name in self.paths}
        found = files | {name: values[index] for name, values in self.values.items()}
        found |= self.annotations(index, files)
        return {name: found[name] for name in self.kinds}

    def annotations(self, index: int, files: dict[str, Any]) -> dict[str, Any]:
        """A sample's text and objects, given the bytes of its files."""
        found: dict[str, Any] = {name: texts[index] for name, texts in self.texts.items()}
        for name in (name for name in files if self.kinds[name] == "text"):
            text = text_of(files[name], self.charset, self.path(name, index))
            found[name] = re.sub(r"\r\n?", "\n", text).rstrip()
        if self.boxes is not None:
            try:
                stored = stored_size(files["image"])
            except MemoryError:
                raise
            except Exception as error:  # Decoders raise nearly anything on damaged input.
                unknown = isinstance(error, UnidentifiedImageError)
                reason = "it is not an image of a known type" if unknown else cause(error)
                raise SourceError(
                    f"Cannot decode {self.where('image', index)}: {reason}."
                ) from error
            try:
                placed = self.boxes.placed(index, stored, self.drawn_on, self.where("image", index))
                found["boxes"], found["labels"] = placed
                found |= self.boxes.extras_of(index)
            except ValueError as error:
                raise SourceError(f"{self.name}, image {self.keys[index]}: {error}.") from None
        return found

    def as_stored(self, fields: Fields) -> Self:
        """For a copy of its files that holds each value as a conversion to `fields` stores it."""
        if self.boxes is None:
            return replace(self, charset=None, drawn_on=UPRIGHT)
        rows = [stored_values(self.sample(index), fields) for index in range(len(self))]
        corners = [unpack(row["boxes"], fields["boxes"]) for row in rows]
        labels = [unpack(row["labels"], fields["labels"]) for row in rows if "labels" in row]
        edges, ids = offsets_of([*map(len, corners)]), np.concatenate(labels) if labels else None
        kept = self.boxes.extras.keys() & fields.keys()
        extras = {n: np.concatenate([unpack(row[n], fields[n]) for row in rows]) for n in kept}
        boxes = replace(Boxes.of(edges, np.concatenate(corners), ids), extras=extras)
        return replace(self, charset=None, boxes=boxes, drawn_on=UPRIGHT)

    def peek(self, name: str, indices: Array) -> list[tuple[tuple[int, ...], str]]:
        if name in self.values:
            return [(self.values[name].shape[1:], self.values[name].dtype.name)]
        paths = [self.path(name, index) for index in indices.tolist()]
        turned = self.modes.get(name) != ("rgb", PILLOW)
        heads = store_at(self.root).each(partial(peek, turned=turned), paths)
        return [found for found in heads if found]

    def take(self, indices: Array) -> Self:
        keys = self.keys.take(indices)
        paths = {n: keys if p is self.keys else p.take(indices) for n, p in self.paths.items()}
        return replace(
            self,
            keys=keys,
            origins=self.origins.take(indices),
            paths=paths,
            values=take(self.values, indices),
            texts={name: texts.take(indices) for name, texts in self.texts.items()},
            columns={name: own.take(indices) for name, own in self.columns.items()},
            boxes=self.boxes and self.boxes.take(indices),
            problems=self.problems and self.problems.take(indices),
        )

    def listing(self) -> str:
        """A digest of the names and values, which takes no look at the files."""
        classes = [] if self.counted else self.classes
        digest = hashlib.sha256(repr((self.kinds, classes)).encode("utf-8", "replace"))
        for strings in (self.keys, *self.paths.values(), *self.texts.values()):
            digest.update(strings.text)
            digest.update(strings.offsets.data)
        for column in (
            *self.values.values(),
            *(self.boxes.arrays().values() if self.boxes else ()),
        ):
            digest.update(column.tobytes())
        return digest.hexdigest()

    def stamp(self) -> str:
        digest = hashlib.sha256(self.listing().encode())
        root = os.fspath(self.root)
        for paths in self.paths.values():
            for path in paths:
                try:
                    status = os.stat(os.path.join(root, path))
                    digest.update(b"%d %d;" % (status.st_size, status.st_mtime_ns))
                except OSError:
                    digest.update(b"missing;")
        return digest.hexdigest()


def _size(path: str) -> int:
    # Reading a missing file will report it.
    return os.path.getsize(path) if os.path.exists(path) else 0
