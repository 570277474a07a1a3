"""Reads shards with MindSpore."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fmtbench.core.columns import Array
from fmtbench.core.schema import Field
from fmtbench.formats import framework
from fmtbench.formats.base import RecordReader
from fmtbench.formats.mindrecord import spelled
from fmtbench.formats.scanning import Cursor, Record


def with_mind_dataset(path: Path, names: Sequence[str]) -> Iterator[Record]:
    """These columns of each row. Even bytes come as arrays."""
    # A list, or it would read every file that this one's header names.
    rows = framework("mindspore.dataset").MindDataset([str(path)], list(names), shuffle=False)
    yield from rows.create_dict_iterator(num_epochs=1, output_numpy=True)


class Reader(RecordReader):
    def open(self, part: str) -> Cursor:
        path, ours = self.path(part), {spelled(name): name for name in self.fields}
        return Cursor(
            lambda: (
                {ours[n]: v for n, v in row.items()} for row in with_mind_dataset(path, [*ours])
            )
        )

    def stored(self, field: Field, value: Array) -> Any:
        if field.shape == () and value.ndim == 0:
            return value.astype(field.dtype)
        # MindSpore gives one zero byte for a value of no length.
        data = value.tobytes()
        return b"" if field.listed and data == b"\0" else data
