"""From the receipts of finished shards to each format's index and manifest."""

import csv
import hashlib
import io
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.conversion.dataset_source import category_ids_of, table_of
from fmtbench.conversion.names import SKIPPED
from fmtbench.conversion.plan import Plan
from fmtbench.conversion.settings import Settings
from fmtbench.core.columns import Array, inverse, offsets_of, take
from fmtbench.core.errors import SourceError
from fmtbench.core.index import CHECK, INDEX, compact, is_inline, table_arrays, write_index
from fmtbench.core.manifest import File, Manifest, Part, write_atomically
from fmtbench.core.schema import Field, name_of
from fmtbench.core.text import spreadsheet_text


def recorded(settings: Settings, stamp: str) -> dict[str, Any]:
    """What a manifest keeps of how its dataset was made."""
    unset = (name for name in ("pickle_protocol", "quality") if getattr(settings, name) is None)
    omitted = ["formats", *unset]
    return {k: v for k, v in asdict(settings).items() if k not in omitted} | {"source": stamp}


def write_skipped(folder: Path, skipped: list[tuple[str, str]], name: str = SKIPPED) -> list[File]:
    """Returns the notes of a manifest, which are none if nothing was skipped."""
    if not skipped:
        return []
    text, rows = io.StringIO(newline=""), [("key", "reason"), *skipped]
    csv.writer(text, "excel-tab").writerows(map(spreadsheet_text, row) for row in rows)
    write_atomically(folder / name, text.getvalue().encode())
    return [File.of(folder, name)]


class Assembly:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        receipts = [plan.receipt(number) for number in range(len(plan.shards))]
        all_stats = [receipt.stats() for receipt in receipts]
        self.skipped = sorted((key, why) for stats in all_stats for key, why in stats.skipped)
        self.recoloured = sum((Counter(stats.recoloured) for stats in all_stats), Counter[str]())
        self.seconds = sum(stats.seconds for stats in all_stats)
        self.own_seconds = {
            name: sum(stats.own_seconds.get(name, 0.0) for stats in all_stats)
            for name in plan.settings.formats
        }
        # A shard whose every sample was skipped wrote nothing.
        self._shards = [(r, t) for r, t in zip(receipts, all_stats, strict=True) if t.parts]
        if not self._shards:
            raise SourceError(f"No sample of {plan.source.name} is readable. {self.skipped[0][1]}")
        each = zip(plan.shards, receipts, strict=True)
        kept = np.concatenate([shard[receipt.array("kept")] for shard, receipt in each])
        checksums, digests, sizes = (
            np.concatenate([receipt.array(name) for receipt in receipts])
            for name in ("checksums", "digests", "sizes")
        )
        # Samples keep the source's numbering, in whatever order they are stored.
        self.keys, rows = plan.source.keys.take(kept), np.argsort(kept)
        self._arrays = {"checks": checksums.astype(CHECK), "digests": digests}
        self._arrays |= {"order": compact(inverse(rows))}
        self._arrays |= {"origins": plan.source.origins.numbers[kept]}
        self._fields = {name: self._as_seen(field) for name, field in plan.stored.items()}
        image = name_of("image", self._fields)
        self._arrays |= {"sizes": sizes} if image and not self._fields[image].shape else {}
        self._table = take(table_of(plan.source), kept)
        self._arrays |= table_arrays(self._table)
        digest = hashlib.sha256(repr([*map(asdict, self._fields.values())]).encode())
        digest.update(self.keys.take(rows).text)
        digest.update(checksums[rows].tobytes())
        self._fingerprint = digest.hexdigest()

    def _as_seen(self, field: Field) -> Field:
        if field.encoding == "raw":
            return field
        shapes = {tuple(shape) for _, stats in self._shards for shape in stats.shapes[field.name]}
        return replace(field, shape=shapes.pop() if len(shapes) == 1 else None)

    def size(self, name: str) -> int:
        """Of a format's own files."""
        return sum(file["size"] for _, stats in self._shards for file in stats.files[name])

    def complete(self, name: str, stamp: str) -> None:
        """Turn a format's staged shards into a dataset."""
        folder, settings = self._plan.staged / name, self._plan.settings
        ranged = name not in self._shards[0][1].unranged
        indexed = [field for field in self._fields.values() if ranged or is_inline(field)]
        columns = {field.name: self._column(name, field) for field in indexed}
        write_index(folder / INDEX, columns, self.keys, **self._arrays)
        files = [File(**file) for _, stats in self._shards for file in stats.files[name]]
        Manifest(
            format=name,
            count=len(self.keys),
            payload=sum(stats.payload for _, stats in self._shards),
            fields=self._fields,
            classes=self._plan.source.classes,
            fingerprint=self._fingerprint,
            settings=recorded(settings, stamp),
            parts=[Part(**part) for _, stats in self._shards for part in stats.parts[name]],
            files=[*files, File.of(folder, INDEX)],
            notes=write_skipped(folder, self.skipped),
            ranged=ranged,
            headings=self._plan.source.headings,
            origins=self._plan.source.origins.sources,
            columns=[*self._table],
            category_ids=category_ids_of(self._plan.source),
        ).write(folder)

    def _column(self, name: str, field: Field) -> Array:
        pieces = [receipt.array(f"{name}.{field.name}") for receipt, _ in self._shards]
        if not is_inline(field):
            # Each shard numbered its own files from 0.
            firsts = offsets_of([len(stats.files[name]) for _, stats in self._shards])
            for piece, first in zip(pieces, firsts.tolist(), strict=False):
                piece["file"] += first
        return np.concatenate(pieces)
