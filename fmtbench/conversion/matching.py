"""Which samples of a source a dataset holds already, by their names and their content."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np

from fmtbench.conversion.joining import Earlier
from fmtbench.conversion.prepare import digest_of
from fmtbench.conversion.verify import source_checksums, stored_checksums
from fmtbench.core.columns import Array
from fmtbench.core.errors import Error, SourceError
from fmtbench.core.resources import usable_cores
from fmtbench.core.text import counted
from fmtbench.dataset.converted import ConvertedDataset
from fmtbench.sources.samples.base import Source

# Stands for the digest of a sample that cannot be read, or that an earlier release stored.
_UNKNOWN = 0
_HASHED_AT_ONCE = 64


def absent(source: Source, earlier: Earlier) -> Array:
    """The samples to add. One that has changed since it was stored is an error."""
    matcher = _Matcher(source, earlier)
    matcher.pair_unchanged()
    matcher.pair_stored_alike()
    matcher.pair_moved()
    matcher.refuse_changed()
    return np.array(matcher.new, np.int64)


class _Matcher:
    """Pairs our samples, the source's, with theirs, the dataset's. Each is paired at most once."""

    def __init__(self, source: Source, earlier: Earlier) -> None:
        self._source, self._earlier, count = source, earlier, earlier.manifest.count
        self._names, self._digests = [*source.origins.names(source.keys)], _digests(source)
        self._origins = earlier.index.origins(earlier.manifest)
        self._their_names = [*self._origins.names(earlier.index.keys())]
        self._their_digests = digests = earlier.index.digests(count)
        self._unknown = digests == _UNKNOWN
        self._twins = np.isin(digests, self._digests) & ~self._unknown
        self._namesakes = self._named({*self._names}.__contains__)
        # Those that have no partner yet.
        self.new, self._free = [*range(len(source))], np.ones(count, bool)
        # Each source of ours, with each of theirs that it is a later state of.
        pairs = product(enumerate(source.origins.sources), enumerate(self._origins.sources))
        self._related = {(m, n) for (m, a), (n, b) in pairs if a.place and a.place == b.place}

    def _named(self, test: Callable[[str], bool]) -> Array:
        return np.fromiter(map(test, self._their_names), bool, len(self._their_names))

    def _rows(self, chosen: Array) -> list[int]:
        rows: list[int] = np.flatnonzero(chosen & self._free).tolist()
        return rows

    def _pair(self, theirs: dict[int, Any], ours: dict[int, Any], strangers: bool = True) -> None:
        """Those of equal keys: within related sources, and then with `strangers` in any."""
        waiting = defaultdict[Any, dict[int, list[int]]](dict)
        for row, key in theirs.items():
            waiting[key].setdefault(self._origins.numbers.item(row), []).append(row)
        paired = set[int]()
        for anyhow in (False, True)[: 1 + strangers] if waiting else ():
            for index in (index for index in ours if index not in paired):
                own = self._source.origins.numbers.item(index)
                for other, rows in waiting.get(ours[index], {}).items():
                    if rows and (anyhow or (own, other) in self._related):
                        self._free[rows.pop()] = False
                        self._related.add((own, other))
                        paired.add(index)
                        break
        self.new = [index for index in self.new if index not in paired]

    def pair_unchanged(self) -> None:
        rows = self._rows(self._namesakes & self._twins)
        theirs = {row: (self._their_names[row], self._their_digests.item(row)) for row in rows}
        self._pair(theirs, {i: (self._names[i], self._digests.item(i)) for i in self.new})

    def pair_stored_alike(self) -> None:
        """Where digests differ or are unknown, what counts is what a conversion would store."""
        ours = {index: self._names[index].rpartition("/")[2] for index in self.new}
        files = {*ours.values()}
        rows = self._rows(self._namesakes | self._twins | self._unknown) if ours else []
        theirs = {r: f for r in rows if (f := self._their_names[r].rpartition("/")[2]) in files}
        if not theirs:
            return
        files = {*theirs.values()}
        ours = {index: file for index, file in ours.items() if file in files}
        with ConvertedDataset(self._earlier.place) as dataset:
            stored = zip(theirs, stored_checksums(dataset, np.array([*theirs])), strict=True)
            found = zip(ours, source_checksums(dataset, self._source, [*ours]), strict=True)
            self._pair({r: (theirs[r], c) for r, c in stored}, {i: (ours[i], c) for i, c in found})

    def pair_moved(self) -> None:
        """A file was renamed, or a sample that has only its position for a name has another."""
        kin = np.isin(self._origins.numbers, [theirs for _, theirs in self._related])
        self._pair_twins(kin, self.new, strangers=False)
        self._pair_twins(self._named(str.isdecimal), self.new)
        self._pair_twins(self._free, [i for i in self.new if self._names[i].isdecimal()])

    def _pair_twins(self, chosen: Array, indices: list[int], strangers: bool = True) -> None:
        rows = self._rows(chosen & self._twins) if indices else []
        theirs = {row: self._their_digests.item(row) for row in rows}
        self._pair(theirs, {index: self._digests.item(index) for index in indices}, strangers)

    def refuse_changed(self) -> None:
        """Adding it would keep the sample twice, and passing over it would lose the change."""
        namesakes = defaultdict[str, list[int]](list)
        for row in self._rows(self._namesakes):
            namesakes[self._their_names[row]].append(row)

        def is_changed(index: int) -> bool:
            name, own = self._names[index], self._source.origins.numbers.item(index)
            if name.isdecimal() or self._digests[index] == _UNKNOWN:
                return False
            return any(
                self._unknown[row] or (own, self._origins.numbers.item(row)) in self._related
                for row in namesakes.get(name, ())
            )

        changed = [*filter(is_changed, self.new)] if namesakes else []
        if changed:
            more = f" So do {counted(len(changed) - 1, 'more sample')}." * (len(changed) > 1)
            raise SourceError(
                f"{self._source.keys[changed[0]]!r} of {self._source.name} differs from the sample "
                f"of that name in {self._earlier.place}.{more} To keep both, rename the file. To "
                "take the change, convert all the sources again. If this is a separate source "
                "that only shares names with an earlier one, give that one too."
            )


def _digests(source: Source) -> Array:
    def one(index: int) -> int:
        try:
            return digest_of(source.sample(index))
        except Error as error:
            if not source.blames_sample(error):
                raise
            return _UNKNOWN  # Converting it reports the cause.

    def some(first: int) -> list[int]:
        return [*map(one, range(first, min(first + _HASHED_AT_ONCE, len(source))))]

    source.make_ready()
    with ThreadPoolExecutor(2 * usable_cores()) as pool:
        each = pool.map if source.thread_safe else map
        chunks = each(some, range(0, len(source), _HASHED_AT_ONCE))
        return np.concatenate([np.array(chunk, np.uint64) for chunk in chunks])
