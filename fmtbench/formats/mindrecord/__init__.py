"""MindRecord: a file for each shard, with the SQLite index that MindSpore needs beside it."""

import re

from fmtbench.formats.base import Format

FORMAT = Format(
    "mindrecord", framework="mindspore.dataset", signature=re.compile(rb'(?s).{4}\0{4}\{"').match
)
NUMBERS = ("int32", "int64", "float32", "float64")


def spelled(name: str) -> str:
    """MindSpore allows only ASCII letters, digits and _ in a name."""
    return re.sub(r"[^0-9a-zA-Z_]", lambda match: f"_{ord(match[0]):x}_", name)
