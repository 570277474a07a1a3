"""Which samples of a source a dataset holds already, by their names and their content."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor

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
        # The sources of theirs that ours is a later state of.
        places = {each.place for each in source.origins.sources} - {""}
        self._related = {n for n, each in enumerate(self._origins.sources) if each.place in places}

    def _pair(self, rows: Iterable[tuple[Hashable, int]], key: Callable[[int], Hashable]) -> None:
        waiting = defaultdict[Hashable, list[int]](list)
        for their_key, row in rows:
            waiting[their_key].append(row)
        left = []
        for index in self.new:
            if partners := waiting.get(key(index)):
                self._free.remove(row := partners.pop())
                self._related.add(self._origins.numbers.item(row))
            else:
                left.append(index)
        self.new = left

    def _digested(self) -> list[tuple[str, int, int]]:
        rows = ((self._their_names[row], self._their_digests.item(row), row) for row in self._free)
        return [each for each in rows if each[1] != _UNKNOWN]

    def pair_unchanged(self) -> None:
        rows = (((name, digest), row) for name, digest, row in self._digested())
        self._pair(rows, lambda index: (self._names[index], self._digests.item(index)))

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
        self._pair(keyed, lambda index: (files[index], ours.get(index)))

    def pair_moved(self) -> None:
        """A file was renamed, or a sample that has only its position for a name has another."""
        rows = [(d, row) for name, d, row in self._digested() if name.isdecimal() or self._kin(row)]
        self._pair(rows, self._digests.item)

    def _kin(self, row: int) -> bool:
        return self._origins.numbers.item(row) in self._related

    def refuse_changed(self) -> None:
        """Adding it would keep the sample twice, and passing over it would lose the change."""
        doubtful = (r for r in self._free if self._kin(r) or self._their_digests[r] == _UNKNOWN)
        taken = {name for row in doubtful if not (name := self._their_names[row]).isdecimal()}
        changed = [i for i in self.new if self._names[i] in taken and self._digests[i] != _UNKNOWN]
        if changed:
            more = f" So do {counted(len(changed) - 1, 'more sample')}." * (len(changed) > 1)
            raise SourceError(
                f"{self._source.keys[changed[0]]!r} of {self._source.name} differs from the sample "
                f"of that name in {self._earlier.place}.{more} To take the change, convert again "
                "with --overwrite. To keep both, give the earlier source too, or rename the file."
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
