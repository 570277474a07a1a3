"""Which samples of a source a dataset holds already, by their names and their content."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np

from fmtbench.conversion.joining import Earlier
from fmtbench.conversion.prepare import digest_of
from fmtbench.conversion.verify import source_checksums, stored_checksums
from fmtbench.core.columns import Array
from fmtbench.core.errors import Error, SourceError
from fmtbench.core.resources import usable_cores
from fmtbench.core.text import counted
from fmtbench.dataset.converted import ConvertedDataset
from fmtbench.sources.base import Source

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
        names, twins = {*self._names}, np.isin(digests, self._digests)
        namesakes = np.fromiter(map(names.__contains__, self._their_names), bool, count)
        # Those that have no partner yet: our samples, and those of their rows that could be one.
        self.new = [*range(len(source))]
        self._free = {*np.flatnonzero(namesakes | twins | (digests == _UNKNOWN)).tolist()}
        # Each source of ours, with each of theirs that it is a later state of.
        pairs = product(enumerate(source.origins.sources), enumerate(self._origins.sources))
        self._related = {(m, n) for (m, a), (n, b) in pairs if a.place and a.place == b.place}

    def _pair(
        self,
        rows: Iterable[tuple[Hashable, int]],
        key: Callable[[int], Hashable],
        tests: Sequence[Callable[[int, int], bool]],
    ) -> None:
        """Those of equal keys that pass the first test, then those that pass the second."""
        waiting = defaultdict[Hashable, list[int]](list)
        for their_key, row in rows:
            waiting[their_key].append(row)
        for test in tests if waiting else ():
            left = []
            for index in self.new:
                partners = waiting.get(key(index), [])
                for at in reversed(range(len(partners))):
                    if test(index, partners[at]):
                        self._free.remove(row := partners.pop(at))
                        self._related.add(self._sources(index, row))
                        break
                else:
                    left.append(index)
            self.new = left

    def _sources(self, index: int, row: int) -> tuple[int, int]:
        return self._source.origins.numbers.item(index), self._origins.numbers.item(row)

    def _kin(self, index: int, row: int) -> bool:
        return self._sources(index, row) in self._related

    def _digested(self) -> list[tuple[str, int, int]]:
        rows = ((self._their_names[row], self._their_digests.item(row), row) for row in self._free)
        return [each for each in rows if each[1] != _UNKNOWN]

    def pair_unchanged(self) -> None:
        rows = (((name, digest), row) for name, digest, row in self._digested())
        self._pair(rows, lambda i: (self._names[i], self._digests.item(i)), [self._kin, _anyhow])

    def pair_stored_alike(self) -> None:
        """Where digests differ or are unknown, what counts is what a conversion would store."""
        files = {index: os.path.basename(self._names[index]) for index in self.new}
        theirs = {row: os.path.basename(self._their_names[row]) for row in sorted(self._free)}
        both = {*files.values()} & {*theirs.values()}
        if not both:
            return
        indices, rows = ([n for n in each if each[n] in both] for each in (files, theirs))
        with ConvertedDataset(self._earlier.place) as dataset:
            stored = stored_checksums(dataset, np.array(rows))
            keyed = [((theirs[row], found), row) for row, found in zip(rows, stored, strict=True)]
            ours = dict(zip(indices, source_checksums(dataset, self._source, indices), strict=True))
        self._pair(keyed, lambda index: (files[index], ours.get(index)), [self._kin, _anyhow])

    def pair_moved(self) -> None:
        """A file was renamed, or a sample that has only its position for a name has another."""

        def nameless(index: int, row: int) -> bool:
            return self._names[index].isdecimal() or self._their_names[row].isdecimal()

        rows = ((digest, row) for _, digest, row in self._digested())
        self._pair(rows, self._digests.item, [self._kin, nameless])

    def refuse_changed(self) -> None:
        """Adding it would keep the sample twice, and passing over it would lose the change."""
        namesakes = defaultdict[str, list[int]](list)
        for row in self._free:
            namesakes[self._their_names[row]].append(row)
        changed = [
            index
            for index, name in ((index, self._names[index]) for index in self.new)
            if name in namesakes and not name.isdecimal() and self._digests[index] != _UNKNOWN
            if any(
                self._kin(index, r) or self._their_digests[r] == _UNKNOWN for r in namesakes[name]
            )
        ]
        if changed:
            more = f" So do {counted(len(changed) - 1, 'more sample')}." * (len(changed) > 1)
            raise SourceError(
                f"{self._source.keys[changed[0]]!r} of {self._source.name} differs from the sample "
                f"of that name in {self._earlier.place}.{more} To keep both, rename the file. To "
                "take the change, convert all the sources again. If this is a separate source "
                "that only shares names with an earlier one, give that one too."
            )


def _anyhow(index: int, row: int) -> bool:
    return True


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
