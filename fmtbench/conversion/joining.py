"""One index and one manifest for an earlier dataset and the shards that are appended to it."""

import csv
import hashlib
import io
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from fmtbench.conversion.assemble import write_skipped
from fmtbench.core.coco import merged_ids
from fmtbench.core.index import INDEX, IndexFile, compact, is_inline, table_arrays, write_index
from fmtbench.core.manifest import File, Manifest, damaged
from fmtbench.core.origins import Origins
from fmtbench.core.strings import Strings
from fmtbench.core.tables import joined_tables
from fmtbench.core.text import spreadsheet_text
from fmtbench.core.urls import Place
from fmtbench.storage.stores import store_at


@dataclass(frozen=True)
class Earlier:
    """A dataset as it was before an append."""

    place: Place
    manifest: Manifest
    index: IndexFile

    @classmethod
    def at(cls, place: Place) -> "Earlier":
        return cls(place, *store_at(place).open_dataset())

    @property
    def shard_bytes(self) -> int:
        return self.manifest.size - self.manifest.index.size

    def join(self, staged: Path, skipped: bytes) -> None:
        """Puts its samples before those of the dataset in `staged`. `skipped` is its own list."""
        old, new, added = self.manifest, Manifest.read(staged), IndexFile(staged / INDEX)
        # The new manifest would vouch for whatever damage was copied.
        if self.index.sha256() != old.index.sha256:
            raise damaged(self.index.path, "it has been changed")
        names = [name for name, field in old.fields.items() if old.ranged or is_inline(field)]
        columns = self.index.columns(old, names)
        for name, column in added.columns(new, names).items():
            if not is_inline(old.fields[name]):
                column["file"] += len(old.files) - 1
            columns[name] = np.concatenate([columns[name], column])
        before, after = self.index.keys(), added.keys()
        offsets = np.concatenate([before.offsets, after.offsets[1:] + len(before.text)])
        both = ((self.index, old.count), (added, new.count))
        order = np.concatenate([self.index.order(old.count), old.count + added.order(new.count)])
        origins = Origins.joined([self.index.origins(old), added.origins(new)])
        arrays = {
            "checks": np.concatenate([index.checks(count) for index, count in both]),
            "digests": np.concatenate([index.digests(count) for index, count in both]),
            "order": compact(order),
            "origins": origins.numbers,
        }
        pairs = ((self.index, old), (added, new))
        arrays["sizes"] = np.concatenate([index.sizes(own) for index, own in pairs]).astype("u4")
        tables = [index.table(own, own.columns) for index, own in pairs]
        # A column that only one has in its index is better read from the field that holds it.
        in_fields = {*old.fields, *chain(*(new.headings | old.headings).values())}
        partial = in_fields & (tables[0].keys() ^ tables[1].keys())
        table = joined_tables(tables, [old.count, new.count])
        table = {name: column for name, column in table.items() if name not in partial}
        arrays |= table_arrays(table)
        keys = Strings(before.text + after.text, offsets)
        write_index(staged / INDEX, columns, keys, **arrays)
        lists = [skipped, *((staged / note.name).read_bytes() for note in new.notes)]
        replace(
            new,
            count=old.count + new.count,
            payload=old.payload + new.payload,
            fields={
                name: field if field.shape == new.fields[name].shape else replace(field, shape=None)
                for name, field in old.fields.items()
            },
            fingerprint=hashlib.sha256((old.fingerprint + new.fingerprint).encode()).hexdigest(),
            settings=old.settings | {"appends": old.settings.get("appends", 0) + 1},
            headings=new.headings | old.headings,
            origins=origins.sources,
            columns=[*table],
            category_ids=merged_ids([old.category_ids, new.category_ids]),
            parts=old.parts + new.parts,
            files=[*old.files[:-1], *new.files[:-1], File.of(staged, INDEX)],
            notes=write_skipped(staged, _still_skipped(lists, after)),
        ).write(staged)


def _still_skipped(lists: list[bytes], added: Strings) -> list[tuple[str, str]]:
    """The rows of these lists, less the samples that have been repaired and added."""
    reasons: dict[str, str] = {}
    for text in lists:
        rows = csv.reader(io.StringIO(text.decode(errors="replace"), newline=""), "excel-tab")
        reasons |= {row[0]: row[-1] for row in [*rows][1:] if row}
    for key in added if reasons else ():
        reasons.pop(spreadsheet_text(key), None)
    return sorted(reasons.items())
