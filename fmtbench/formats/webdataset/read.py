"""Reads shards with webdataset."""

from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
from webdataset.tariterators import group_by_keys, tar_file_expander

from fmtbench.core.columns import Array, Columns
from fmtbench.formats.base import StreamReader, column_of
from fmtbench.formats.cursor import Cursor, Record
from fmtbench.formats.webdataset import is_class


def _field_name(suffix: str) -> str:
    return "label" if suffix == "cls" else suffix.rpartition(".")[0] or "image"


def with_webdataset(
    file: BinaryIO, select: Callable[[str], bool] | None = None
) -> Iterator[Record]:
    """The stages of webdataset.WebDataset, less its opener and its decoder, which can run code."""
    with file:
        members = tar_file_expander([{"url": "shard", "stream": file}], select_files=select)
        yield from group_by_keys(members, lcase=False)


class Reader(StreamReader[Cursor]):
    needs_paths = False

    def open(self, part: str) -> Cursor:
        store = self.store  # A cursor that held the reader would keep it alive in a cycle.
        return Cursor(lambda: with_webdataset(store.open(part)))

    def read_part(self, handle: Cursor, rows: Array) -> Columns:
        samples = [
            {_field_name(suffix): data for suffix, data in members.items() if suffix[:2] != "__"}
            for members in handle(rows)
        ]
        columns = {}
        for name, field in self.fields.items():
            values = [sample[name] for sample in samples]
            if is_class(field):
                columns[name] = np.array([*map(int, values)], field.dtype)
            else:
                # Every header is the same, so the numbers are simply the end of each .npy file.
                start = -field.nbytes if field.dense else 0
                columns[name] = column_of(field, [value[start:] for value in values])
        return columns
