"""Whether each file of a converted dataset is the one that its index describes.

Shards of raw pixels have one size, so a swapped or stale one would be read under another's labels
and keys. The first sample that comes from each file is held against its checksum in the index,
which takes no read of its own.
"""

import numpy as np

from fmtbench.core.columns import Array, Columns, checksum, offsets_of
from fmtbench.core.index import CHECK, IndexFile, is_inline
from fmtbench.core.manifest import Manifest
from fmtbench.storage.base import Store


class SpotChecks:
    def __init__(self, store: Store, manifest: Manifest, index: IndexFile) -> None:
        self._store, self._manifest = store, manifest
        self._expected = index.checks(manifest.count)
        self._parts = offsets_of([part.count for part in manifest.parts])[:-1]
        # The first sample of each run that lies in the same files. A Zarr part has many.
        self._starts = self._parts
        if manifest.ranged and len(manifest.files) > len(manifest.parts) + 1:
            names = [name for name, field in manifest.fields.items() if not is_inline(field)]
            for ranges in index.columns(manifest, names).values():
                self._starts = np.union1d(self._starts, np.flatnonzero(np.diff(ranges["file"])) + 1)
        self.restart()

    def restart(self) -> None:
        self._changes = self._store.changes
        self._unchecked = np.ones(len(self._starts), bool)
        self._done = False

    def wrong_one(self, rows: Array, columns: Columns) -> int | None:
        """Its place in `columns`, which were just read from these rows of the files."""
        if self._changes != self._store.changes:
            self.restart()
        if self._done:
            return None
        unchecked, runs = self._unchecked, self._starts.searchsorted(rows, "right") - 1
        for place in unchecked[runs].nonzero()[0].tolist():
            if unchecked[runs[place]]:
                found = checksum(*(columns[name][place] for name in self._manifest.fields))
                if self._expected[rows[place]] not in (0, found & np.iinfo(CHECK).max):
                    return int(place)
                unchecked[runs[place]] = False
                self._done = not self._unchecked.any()
        return None

    def file_of(self, row: int) -> str:
        part = self._manifest.parts[self._parts.searchsorted(row, "right") - 1]
        return self._store.name_of(part.name)
