"""LMDB databases of Caffe's `Datum` records, or of image files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fmtbench.core import forks
from fmtbench.core.columns import Array
from fmtbench.formats.caffe import parse_datum
from fmtbench.formats.layout import FROM_BGR_PLANES
from fmtbench.formats.lmdb.btree import SIGNATURE, walk
from fmtbench.formats.lmdb.read import environments
from fmtbench.formats.scanning import Record, RecordScanner, Rows, Wanted, by_name
from fmtbench.formats.survey import Piece
from fmtbench.images import codec

_BOOKKEEPING = re.compile(rb"__\w+__|num[-_]samples|length")


class Scanner(RecordScanner):
    streams = False
    planes = FROM_BGR_PLANES

    def samples(self, path: Path) -> Iterator[tuple[str, list[Piece]]]:
        for key, data, offset in _values(path):
            if not _BOOKKEEPING.fullmatch(key):
                yield key.decode(errors="backslashreplace"), [Piece("", data, offset=offset)]

    def parse(self, piece: str, data: bytes) -> Record:
        try:
            # Caffe takes a label that is left out for 0.
            return {"data": data} if codec.is_picture(data) else {"label": 0} | parse_datum(data)
        except ValueError:
            return {"data": data}

    def open(self, path: Path, wanted: Wanted, library: bool) -> Rows:
        environment = environments.get(path, readahead=True)
        with forks.postponed(), environment.begin() as transaction:
            keys = transaction.cursor().iternext(values=False)
            keys = [key for key in keys if not _BOOKKEEPING.fullmatch(key)]

        def read(rows: Array) -> dict[str, list[object]]:
            with forks.postponed(), environment.begin() as transaction:
                values = [transaction.get(keys[row]) for row in rows.tolist()]
            return by_name([self.parse("", value) for value in values], wanted)

        return read


def _values(path: Path) -> Iterator[tuple[bytes, bytes, int | None]]:
    with open(path, "rb") as file:
        if file.read(24)[16:] == SIGNATURE:
            for key, offset, length in walk(path):
                yield key, os.pread(file.fileno(), length, offset), offset
            return
    # Another version of the file format, whose tree only the library knows.
    with environments.get(path, readahead=True).begin() as transaction:
        yield from ((key, value, None) for key, value in transaction.cursor())
