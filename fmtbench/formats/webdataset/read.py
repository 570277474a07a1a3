"""Reads shards with webdataset."""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
from webdataset.tariterators import group_by_keys, tar_file_expander

from fmtbench.core.schema import Field
from fmtbench.formats.base import RecordReader
from fmtbench.formats.layout import npy_numbers
from fmtbench.formats.scanning import Cursor, Record
from fmtbench.formats.webdataset import is_class

_BARE_SUFFIXES = {"cls": "label", "txt": "text"}


def with_webdataset(
    file: BinaryIO, select: Callable[[str], bool] | None = None
) -> Iterator[Record]:
    """The stages of webdataset.WebDataset, less its opener and its decoder, which can run code."""
    with file:
        members = tar_file_expander([{"url": "shard", "stream": file}], select_files=select)
        yield from group_by_keys(members, lcase=False)


def _by_field(members: Record) -> Record:
    return {
        suffix.rpartition(".")[0] or _BARE_SUFFIXES.get(suffix, "image"): data
        for suffix, data in members.items()
        if suffix[:2] != "__"
    }


class Reader(RecordReader):
    needs_paths = False

    def open(self, part: str) -> Cursor:
        store = self.store  # A cursor that held the reader would keep it alive in a cycle.
        return Cursor(lambda: map(_by_field, with_webdataset(store.open(part))))

    def stored(self, field: Field, value: bytes) -> Any:
        if is_class(field):
            return np.array(int(value), field.dtype)
        return npy_numbers(value) if field.dense or field.per_object else value
