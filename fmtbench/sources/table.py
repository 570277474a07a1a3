"""A source made of files: a path for each picture or array, and numbers beside them."""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fmtbench.core.columns import Array, Columns, take
from fmtbench.core.errors import Error
from fmtbench.core.strings import Strings
from fmtbench.images.codec import peek
from fmtbench.sources.base import Source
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

    def stored_bytes(self) -> float:
        if self.mean_bytes is None:
            spread = np.linspace(0, len(self) - 1, 64).astype(int).tolist()
            paths = [self.path(name, index) for name in self.paths for index in spread]
            self.mean_bytes = sum(store_at(self.root).each(_size, paths)) / len(spread)
        return self.mean_bytes

    def path(self, name: str, index: int) -> str:
        return os.path.join(self.root, self.paths[name][index])

    def blames_sample(self, error: Error) -> bool:
        return os.path.isdir(self.root)

    def in_files(self, name: str) -> bool:
        return name in self.paths

    def where(self, name: str, index: int) -> str:
        in_file = name in self.paths
        return as_given(self.path(name, index)) if in_file else f"{self.keys[index]} ({name})"

    def sample(self, index: int) -> dict[str, Any]:
        return {
            name: read_whole(self.path(name, index))
            if name in self.paths
            else self.values[name][index]
            for name in self.kinds
        }

    def peek(self, name: str, indices: Array) -> list[tuple[tuple[int, ...], str]]:
        if name in self.values:
            return [(self.values[name].shape[1:], self.values[name].dtype.name)]
        paths = [self.path(name, index) for index in indices.tolist()]
        return [found for found in store_at(self.root).each(peek, paths) if found]

    def take(self, indices: Array) -> Self:
        keys = self.keys.take(indices)
        paths = {n: keys if p is self.keys else p.take(indices) for n, p in self.paths.items()}
        return replace(self, keys=keys, paths=paths, values=take(self.values, indices))

    def listing(self) -> str:
        """A digest of the names and numbers, which takes no look at the files."""
        digest = hashlib.sha256(repr((self.kinds, self.classes)).encode("utf-8", "replace"))
        for strings in (self.keys, *self.paths.values()):
            digest.update(strings.text)
            digest.update(strings.offsets.data)
        for column in self.values.values():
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
