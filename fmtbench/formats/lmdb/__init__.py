"""LMDB: a database for each shard, with a record for each sample and field."""

import re

from fmtbench.formats.base import Format

DATA = "data.mdb"
FORMAT = Format(
    "lmdb", signature=re.compile(rb"(?s).{16}(.{8})?\xde\xc0\xef\xbe").match, inner_file=DATA
)


def keys_of(name: str, rows: list[int] | range) -> list[bytes]:
    prefix = name.encode()
    return [b"%s/%09d" % (prefix, row) for row in rows]
