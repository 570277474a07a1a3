"""Finding samples by their keys, and columns by their names."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from fmtbench.core.columns import Array
from fmtbench.core.errors import UnknownNameError


def is_key(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


class KeyIndex:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        # An array, since a dict of a million keys would be copied into every worker.
        self._order = np.array(sorted(range(len(keys)), key=self._key), np.int64)

    def _key(self, index: int) -> str:
        return normalize("NFC", self._keys[index])

    def find(self, key: Any) -> Array:
        """The position of each sample that has this key, however its path is spelled."""
        given = normalize("NFC", os.fspath(key) if is_key(key) else str(key))
        for name in (given, os.path.normpath(given.replace("\\", "/"))):
            ends = (find(self._order, name, key=self._key) for find in (bisect_left, bisect_right))
            if len(found := self._order[slice(*ends)]):
                return found
        like = f" Keys are like {self._keys[0]!r}." if len(self._keys) else ""
        raise UnknownNameError(f"No sample has the key {given!r}.{like}")


class ColumnView(Mapping[str, Array]):
    """Reads a column only when it is asked for. Headings may be given in any case."""

    def __init__(self, names: Sequence[str], read: Callable[[str], Array]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Array:
        if (own := self._own(name)) is None:
            known = ", ".join(self._names[:30]) or "none"
            raise UnknownNameError(f"There is no column {name!r}. Its columns are: {known}.")
        return self._read(own).copy()

    def _own(self, name: object) -> str | None:
        return next((each for each in (str(name), str(name).lower()) if each in self._names), None)

    def __contains__(self, name: object) -> bool:
        return self._own(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<columns {', '.join(self._names)}>"
