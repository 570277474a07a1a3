"""LMDB databases, with a key for each sample or for each of its fields."""

import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lmdb

from fmtbench.core import forks
from fmtbench.core.columns import Array
from fmtbench.formats.grouping import EVERY, Grouping, grouped, require_one_split
from fmtbench.formats.layout import FROM_BGR_PLANES
from fmtbench.formats.lmdb.btree import SIGNATURE, duplicate_keys, walk
from fmtbench.formats.lmdb.read import MOST_DATABASES, environments
from fmtbench.formats.lmdb.values import datum_in, value_of
from fmtbench.formats.scanning import Record, RecordScanner, Refusal, Rows, Wanted, by_name
from fmtbench.formats.survey import Piece, ScanResult, classified
from fmtbench.images import codec
from fmtbench.sources.roles import role_of

_COUNT = re.compile(r"(.*/)?(__len__|len(gth)?|n(um)?[-_]?(samples|images)|nSamples)")
_BOOKKEEPING = re.compile(rf"(.*/)?(__\w+__|keys)|{_COUNT.pattern}")
# StyleGAN's layout has each image in several sizes.
_SIZED = re.compile(r"(\d{1,4})-\d{5,}")


@dataclass
class _Entries:
    """Those that may be part of a sample, and the rest."""

    names: list[str]
    places: list[Any]
    # From a place, the value, and its offset if that is known.
    fetch: Callable[[Any], tuple[bytes, int | None]]
    bookkeeping: dict[str, Any]
    has_databases: bool

    @classmethod
    def of(cls, found: list[tuple[bytes, Any]], fetch: Any, databases: list[bytes]) -> "_Entries":
        # In one order, whether the library listed them or not.
        found.sort(key=lambda each: each[0])
        places = {_name(key): place for key, place in found}
        if len(places) < len(found):
            raise duplicate_keys()
        kept = {name: places.pop(name) for name in [*filter(_BOOKKEEPING.fullmatch, places)]}
        return cls([*places], [*places.values()], fetch, kept, bool(databases))

    def data(self, number: int) -> bytes:
        return self.fetch(self.places[number])[0]

    def sort(self, number: int) -> Hashable:
        try:
            value = value_of(self.data(number))
        except Refusal:  # It is refused only if it proves to be part of a sample.
            return None
        if isinstance(value, dict):
            return any(isinstance(each, bytes) or hasattr(each, "shape") for each in value.values())
        holds, plain = classified(value)
        return holds, getattr(plain, "ndim", 0)

    def pieces(self, grouping: Grouping, key: str) -> list[Piece]:
        fetched = ((p, *self.fetch(self.places[n])) for p, n in grouping.entries(key))
        return [Piece(pattern, data, offset=offset) for pattern, data, offset in fetched]

    def samples(self, grouping: Grouping) -> Iterator[tuple[str, list[Piece]]]:
        return ((key, self.pieces(grouping, key)) for key in grouping.keys)


class Scanner(RecordScanner):
    streams, takes_patterns = False, True

    def _grouping(self, entries: _Entries) -> Grouping:
        names = entries.names
        if "length" in entries.bookkeeping and not self.asked and all(map(_SIZED.fullmatch, names)):
            sizes = sorted({name.partition("-")[0] for name in names}, key=int)
            if len(sizes) > 1:
                raise Refusal(
                    f"it has its images in the sizes {', '.join(sizes)}",
                    f"Choose one, as in --fields 'image={sizes[-1]}-*'.",
                )
        grouping = grouped(names, entries.sort, self.asked)
        if not any(EVERY in name for name in self.asked.values()):
            require_one_split(grouping)
        if own := grouping.families.get(EVERY) if len(grouping.families) == 1 else None:
            first = entries.data(min(own.values()))
            # Caffe and LSUN read in the order of the keys' bytes, and binary keys have no other.
            if codec.is_picture(first) or datum_in(first):
                grouping.keys = [*own]
        if not all(key.isprintable() and "\\x" not in key for key in grouping.keys):
            grouping.keys.sort(key=lambda key: grouping.entries(key)[0][1])
        return grouping

    def samples(self, path: Path) -> Iterator[tuple[str, list[Piece]]]:
        with _entries(path) as entries:
            yield from entries.samples(self._grouping(entries))

    def scan(self, path: Path, numbers: Mapping[Path, int]) -> ScanResult:
        with _entries(path) as entries:
            grouping = self._grouping(entries)
            result = self.surveyed(entries.samples(grouping), numbers[path])
            firsts = (min(own.values()) for own in grouping.families.values() if own)
            if any(datum_in(entries.data(number)) for number in firsts):
                result.planes = FROM_BGR_PLANES
            result.strays = [*entries.bookkeeping, *grouping.strays(entries.names)]
            result.notes = grouping.notes
            whole = [*grouping.families] == [EVERY] and grouping.keys == entries.names
            result.in_order = whole and not entries.has_databases
            for name in filter(_COUNT.fullmatch, entries.bookkeeping):
                stated = _count_in(entries.fetch(entries.bookkeeping[name])[0])
                if stated not in (None, result.count):
                    result.notes.append(
                        f"The {name} of {path.parent.name}/{path.name} is {stated:,}, and "
                        f"{result.count:,} samples were read."
                    )
        return result

    def parse(self, piece: str, data: bytes) -> Record:
        value = value_of(data, piece != EVERY and role_of(piece) == "label")
        if not isinstance(value, dict):
            return {"data" if piece == EVERY else piece: value}
        return value if piece == EVERY else {f"{piece}/{name}": v for name, v in value.items()}

    def open(self, path: Path, wanted: Wanted, library: bool) -> Rows:
        if self.in_order:
            return self._in_order(path, wanted)
        entries = _by_library(path)
        grouping = self._grouping(entries)

        def record(row: int) -> Record:
            pieces = entries.pieces(grouping, grouping.keys[row])
            return {n: v for piece in pieces for n, v in self.parse(piece.name, piece.data).items()}

        return lambda rows: by_name([*map(record, rows.tolist())], wanted)

    def _in_order(self, path: Path, wanted: Wanted) -> Rows:
        environment = environments.get(path, readahead=True)
        with forks.postponed(), environment.begin() as transaction:
            keys = transaction.cursor().iternext(values=False)
            keys = [key for key in keys if not _BOOKKEEPING.fullmatch(_name(key))]

        def read(rows: Array) -> dict[str, list[object]]:
            with forks.postponed(), environment.begin() as transaction:
                values = [transaction.get(keys[row]) for row in rows.tolist()]
            return by_name([self.parse(EVERY, value) for value in values], wanted)

        return read


def _name(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


def _count_in(data: bytes) -> int | None:
    with suppress(Exception):
        return int(value_of(data))
    return None


@contextmanager
def _entries(path: Path) -> Iterator[_Entries]:
    with open(path, "rb") as file:
        if file.read(24)[16:] != SIGNATURE:
            # Another version of the file format, whose tree only the library knows.
            yield _by_library(path)
            return
        databases: list[bytes] = []
        found = [(key, (length, offset)) for key, offset, length in walk(path, databases.append)]
        yield _Entries.of(
            found, lambda place: (os.pread(file.fileno(), *place), place[1]), databases
        )


def _by_library(path: Path) -> _Entries:
    environment = environments.get(path, readahead=True)

    def listed(database: Any) -> list[bytes]:
        # Without their values, of which the library would touch every page.
        with environment.begin(database) as transaction:
            return [*transaction.cursor().iternext(values=False)]

    def fetch(place: tuple[Any, bytes]) -> tuple[bytes, None]:
        with forks.postponed(), environment.begin(place[0]) as transaction:
            return transaction.get(place[1]), None

    found, databases = list[tuple[bytes, Any]](), []
    with forks.postponed():
        for key in listed(None):
            name = key.removesuffix(b"\0")  # The newer format ends it so.
            if (named := _database(environment, name)) is not None:
                found += [(b"%s/%s" % (name, inner), (named, inner)) for inner in listed(named)]
                databases.append(name)
            else:
                found.append((key, (None, key)))
    return _Entries.of(found, fetch, databases)


def _database(environment: Any, key: bytes) -> Any:
    """None if the key is an ordinary one."""
    try:
        return environment.open_db(key, create=False) if key and 0 not in key else None
    except (lmdb.IncompatibleError, lmdb.NotFoundError):
        return None
    except lmdb.DbsFullError as error:
        raise Refusal(
            f"its library is given room for {MOST_DATABASES} named databases, and it has more",
            "Use the direct reader.",
        ) from error
