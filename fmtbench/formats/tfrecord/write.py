"""Writes a shard without TensorFlow."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.core.schema import Fields
from fmtbench.formats.base import FileWriter
from fmtbench.formats.protobuf import heading, varint
from fmtbench.formats.tfrecord import INTEGERS, checksum, list_of


def _feature(name: str, kind: int, content: bytes) -> bytes:
    """An entry of the map of features, less the content that ends it."""
    head = heading(1, len(content))
    for tag in (kind, 2):
        head = heading(tag, len(head) + len(content)) + head
    head = heading(1, len(name.encode())) + name.encode() + head
    return heading(1, len(head) + len(content)) + head


class Writer(FileWriter):
    suffix = ".tfrecord"

    def __init__(self, folder: Path, stem: str, fields: Fields) -> None:
        super().__init__(folder, stem, fields)
        self._lists = {name: list_of(field) for name, field in fields.items()}
        # Raw pixels mean nothing to another reader without these.
        image, sides = fields.get("image"), ("height", "width", "channels")
        described = image and image.kind == "image" and image.dense and not fields.keys() & sides
        shape = image.shape if image and described else None
        sizes = zip(sides, map(varint, shape or ()), strict=False)
        self._sizes = b"".join(_feature(name, INTEGERS, size) + size for name, size in sizes)

    def write(self, row: int, sample: dict[str, Any]) -> dict[str, tuple[int, int]]:
        features, spans = bytearray(self._sizes), {}
        for name, value in sample.items():
            if self._lists[name] == INTEGERS:
                value = b"".join(map(varint, np.ravel(value).tolist()))
            content = value if isinstance(value, bytes) else value.tobytes()
            features += _feature(name, self._lists[name], content)
            spans[name] = (len(features), len(content))
            features += content
        example = heading(1, len(features)) + features
        length = struct.pack("<Q", len(example))
        self.file.writelines([length, checksum(length), example])
        start = self.file.tell() - len(features)
        self.file.write(checksum(example))
        return {name: (start + offset, size) for name, (offset, size) in spans.items()}
