"""TFRecord files of `tf.train.Example`."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.formats.compression import compression_of, open_stream
from fmtbench.formats.protobuf import message, submessages, varints
from fmtbench.formats.scanning import Record, RecordScanner, Wanted, read_exactly
from fmtbench.formats.survey import Piece
from fmtbench.formats.tfrecord import BYTES, FLOATS, FORMAT, INTEGERS, checksum
from fmtbench.formats.tfrecord.read import with_tf_data
from fmtbench.images import codec
from fmtbench.storage.archives import require_within_growth

_SIDES = ("height", "width", "channels", "depth")


def _feature(data: memoryview) -> Any:
    for kind, items in message(data):
        if isinstance(items, int) or kind not in (BYTES, FLOATS, INTEGERS):
            raise ValueError("a record is not a tf.train.Example")
        values = [value for tag, value in message(items) if tag == 1]
        if kind == INTEGERS:
            unpacked = ([each] if isinstance(each, int) else varints(each) for each in values)
            return np.array([number for each in unpacked for number in each], np.int64)
        contents = [bytes(value) for value in values if not isinstance(value, int)]
        if kind == FLOATS:
            return np.frombuffer(b"".join(contents), "<f4")
        return contents[0] if len(contents) == 1 else None
    return None


def _with_pixels(record: Record) -> Record:
    """Bare bytes are pixels where the example's own height and width say so."""
    sides = {
        name.rpartition("/")[2]: int(value[0])
        for name, value in record.items()
        if name.rpartition("/")[2] in _SIDES and isinstance(value, np.ndarray) and len(value) == 1
    }
    size = (sides.get("height", 0), sides.get("width", 0))
    for name, value in record.items() if min(size) > 0 else ():
        if isinstance(value, bytes) and not codec.is_picture(value):
            channels, rest = divmod(len(value), math.prod(size))
            if not rest and channels in (sides.get("channels") or sides.get("depth") or 1, 3):
                record[name] = np.frombuffer(value, np.uint8).reshape(*size, channels)
    return record


class Scanner(RecordScanner):
    def samples(self, path: Path) -> Iterator[tuple[None, list[Piece]]]:
        compressed, offset = compression_of(path, FORMAT.signature), 0
        with open_stream(path, compressed) as file:
            while head := file.read(12):
                if checksum(head[:8]) != head[8:]:
                    raise ValueError(f"the record at byte {offset:,} is truncated or damaged")
                (size,) = struct.unpack("<Q", head[:8])
                require_within_growth(path, offset + size if compressed else 0)
                data = read_exactly(file, size)
                if checksum(data) != file.read(4):
                    raise ValueError(f"the record at byte {offset:,} fails its checksum")
                yield None, [Piece("", data, offset=None if compressed else offset + 12)]
                offset += len(data) + 16

    def parse(self, piece: str, data: bytes) -> Record:
        record = {}
        for features in submessages(memoryview(data), 1):
            for entry in submessages(features, 1):
                for name, feature in zip(
                    submessages(entry, 1), submessages(entry, 2), strict=False
                ):
                    record[bytes(name).decode(errors="replace")] = _feature(feature)
        return _with_pixels(record)

    def library_records(self, path: Path, wanted: Wanted) -> Iterator[Record]:
        first = next(self.records(path))
        sides = {name: "<i8" for name in first if name.rpartition("/")[2] in _SIDES}
        kinds = {"<i8": INTEGERS, "<f4": FLOATS}
        lists = {name: kinds.get(dtype, BYTES) for name, dtype in (sides | dict(wanted)).items()}
        compression = compression_of(path, FORMAT.signature) or ""
        return map(_with_pixels, with_tf_data(path, lists, compression.upper()))
