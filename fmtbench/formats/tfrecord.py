"""TFRecord: a file for each shard, with a `tf.train.Example` for each sample."""

import struct
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from fmtbench.core.columns import Array, Columns
from fmtbench.core.index import is_inline
from fmtbench.core.manifest import Part
from fmtbench.core.schema import Field, Fields
from fmtbench.formats.base import Format, Writer
from fmtbench.formats.protobuf import heading, varint
from fmtbench.formats.streams import Cursor, FrameworkReader, Record, framework

# The three lists that a feature can be, by their tags.
BYTES, FLOATS, INTEGERS = 1, 2, 3
_BATCH, _READ_BUFFER = 128, 1 << 20


def checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _list_of(field: Field) -> int:
    if field.dense and field.dtype == "float32":
        return FLOATS
    whole = is_inline(field) and not field.picture and np.can_cast(field.dtype, np.int64)
    return INTEGERS if whole else BYTES


def _feature(name: str, kind: int, content: bytes) -> bytes:
    """An entry of the map of features, less the content that ends it."""
    head = heading(1, len(content))
    for tag in (kind, 2):
        head = heading(tag, len(head) + len(content)) + head
    head = heading(1, len(name.encode())) + name.encode() + head
    return heading(1, len(head) + len(content)) + head


class TfRecordWriter(Writer):
    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self._name = f"{stem}.tfrecord"
        self._file = open(folder / self._name, "wb")  # noqa: SIM115
        self._lists = {name: _list_of(field) for name, field in fields.items()}
        # Raw pixels mean nothing to another reader without these.
        image, sides = fields.get("image"), ("height", "width", "channels")
        described = image and image.kind == "image" and image.dense and not fields.keys() & sides
        shape = image.shape if image and described else None
        sizes = zip(sides, map(varint, shape or ()), strict=False)
        self._sizes = b"".join(_feature(name, INTEGERS, size) + size for name, size in sizes)

    def append(self, columns: Columns) -> None:
        places: dict[str, list[tuple[int, int]]] = {name: [] for name in columns}
        for values in zip(*columns.values(), strict=True):
            features, spans = bytearray(self._sizes), {}
            for name, value in zip(columns, values, strict=True):
                if self._lists[name] == INTEGERS:
                    value = b"".join(map(varint, np.ravel(value).tolist()))
                content = value if isinstance(value, bytes) else value.tobytes()
                features += _feature(name, self._lists[name], content)
                spans[name] = (len(features), len(content))
                features += content
            example = heading(1, len(features)) + features
            length = struct.pack("<Q", len(example))
            self._file.writelines([length, checksum(length), example])
            start = self._file.tell() - len(features)
            self._file.write(checksum(example))
            for name, (offset, size) in spans.items():
                places[name].append((start + offset, size))
        for name, pairs in places.items():
            self.written.place(name, self._name, *np.transpose(pairs))

    def finish(self) -> None:
        self._file.close()
        self.written.parts.append(Part(self._name, self.count))

    def close(self) -> None:
        self._file.close()


def with_tf_data(path: Path, lists: Mapping[str, int], gzip: bool = False) -> Iterator[Record]:
    """These features of each example, read ahead and parsed in parallel by TensorFlow."""
    tf = framework("tensorflow")
    numbers = {FLOATS: tf.float32, INTEGERS: tf.int64}
    features = {
        name: tf.io.RaggedFeature(numbers[kind])
        if kind in numbers
        else tf.io.FixedLenFeature([], tf.string)
        for name, kind in lists.items()
    }

    def parsed(examples: Any) -> dict[str, Any]:
        batch = tf.io.parse_example(examples, features)
        return {n: (v.values, v.row_splits) if lists[n] in numbers else v for n, v in batch.items()}

    # On the CPU, or TensorFlow would claim the memory of the GPU that torch trains on.
    with tf.device("CPU"):
        records = tf.data.TFRecordDataset(str(path), "GZIP" if gzip else "", _READ_BUFFER)
        parse = tf.autograph.experimental.do_not_convert(parsed)
        batches = records.batch(_BATCH).map(parse, tf.data.AUTOTUNE).prefetch(2)
        ready = batches.as_numpy_iterator()
    for batch in ready:
        columns = (
            np.split(v[0], v[1][1:-1]) if lists[n] in numbers else v for n, v in batch.items()
        )
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True))


class TfRecordReader(FrameworkReader):
    package = "tensorflow"

    def open(self, part: str) -> Cursor:
        lists = {name: _list_of(field) for name, field in self.fields.items()}
        return Cursor(partial(with_tf_data, self.path(part), lists))

    def stored(self, field: Field, value: Array) -> Any:
        return value.astype(field.dtype) if _list_of(field) == INTEGERS else value


FORMAT = Format(TfRecordWriter, TfRecordReader, lambda size: size + 40)
