"""Writes tests/fixtures/by-mindspore.zip. It needs mindspore 2.10.0, and not fmtbench."""

import io
import tempfile

from fixture_samples import publish, sample
from mindspore.mindrecord import FileWriter
from PIL import Image

SCHEMA = {
    "file_name": {"type": "string"},
    "data": {"type": "bytes"},
    "label": {"type": "int32"},
    "box": {"type": "float32", "shape": [4]},
    "ids": {"type": "int64", "shape": [-1]},
}


def row(number):
    values = sample(number)
    Image.fromarray(values.pop("image")).save(stream := io.BytesIO(), "PNG")
    return values | {"data": stream.getvalue(), "file_name": str(number)}


with tempfile.TemporaryDirectory() as folder:
    writer = FileWriter(f"{folder}/data.mindrecord", shard_num=2)
    # The least that it allows. The defaults would make each shard 50 MB.
    writer.set_header_size(1 << 14)
    writer.set_page_size(1 << 15)
    writer.add_schema(SCHEMA)
    # The second write adds to the pages of the first.
    for numbers in (range(4), range(4, 6)):
        writer.write_raw_data([*map(row, numbers)])
    writer.commit()
    publish(folder, "by-mindspore")
