"""What people put under a key of an LMDB. Nothing is ever run."""

import json
import math
import re
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np

from fmtbench.formats.caffe import parse_datum
from fmtbench.formats.pickle import FORMAT as PICKLE
from fmtbench.formats.pickle.unpickle import load_foreign, numbers_in
from fmtbench.formats.scanning import Record
from fmtbench.formats.survey import TEXT, as_file, classified
from fmtbench.images import codec
from fmtbench.sources.files.walk import named_as_file

# The bytes of a small int32 or int64, as numpy and struct write them. No text has such zeros.
_BARE_NUMBER = re.compile(rb"(?s).{3}\0(\0{4})?")
# A map or an array.
_MESSAGE_PACK = re.compile(rb"[\x81-\x8f\x91-\x9f\xdc-\xdf]")
_PICKLED_SCALAR = re.compile(rb"[IL]-?\d+L?\n\.|\((I\d+\n)?[SVUT]|\(c_codecs\n")


def datum_in(data: bytes) -> Record | None:
    if not (codec.is_picture(data) or codec.is_array(data)):
        with suppress(ValueError):
            # Caffe takes a label that is left out for 0.
            return {"label": 0} | parse_datum(data)
    return None


def value_of(data: bytes, is_label: bool = False) -> Any:
    """A dict if it is a record of several values. Bytes of no known kind stay as they are."""
    if codec.is_picture(data) or codec.is_array(data):
        return data
    if is_label and _BARE_NUMBER.fullmatch(data):
        return int.from_bytes(data, "little")
    if data.endswith(b".") and (PICKLE.signature(data) or _is_old_pickle(data)):
        return _record(load_foreign(data))
    if record := datum_in(data):
        return record
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if data.startswith((b"{", b"[")):
            return _record(json.loads(data))
        if _MESSAGE_PACK.match(data):
            # Older writers did not tell text from bytes, so both come as bytes.
            return _record(msgpack.unpackb(data, raw=True, object_hook=_unpacked_map))
    return data


def _is_old_pickle(data: bytes) -> bool:
    """Protocols 0 and 1 have no signature, and may begin as text does."""
    return bool(_PICKLED_SCALAR.match(data) and re.search(rb"(\n|tq.)\.\Z", data[-4:], re.DOTALL))


def _unpacked_map(items: dict[bytes, Any]) -> Any:
    """msgpack-numpy writes an array or a scalar as a map with the key `nd`."""
    if b"nd" not in items:
        return {key.decode(): value for key, value in items.items()}
    return numbers_in(items[b"data"], items[b"type"], items.get(b"shape", ()))


def _record(value: Any) -> Any:
    if isinstance(value, dict):
        return _with_pixels({name: as_file(each) for name, each in value.items()})
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list | dict):
        return _record(value[0])  # As a DataLoader's batch of one.
    if not isinstance(value, list) or all(isinstance(each, int | float) for each in value):
        return as_file(value)
    items = dict(enumerate(map(as_file, value)))
    kinds = {place: _kind(item) for place, item in items.items()}
    names = {place: f"value{place}" for place in items}
    for name, kind in (("image", "image"), ("filename", "file")):
        names |= dict.fromkeys([p for p in kinds if kinds[p] == kind][:1], name)
    # Of two numbers, either could be the label, so both keep their places for names.
    labels = [p for p in kinds if kinds[p] == "number"] or [p for p in kinds if kinds[p] == "text"]
    names |= {labels[0]: "label"} if len(labels) == 1 else {}
    return _with_pixels({names[place]: item for place, item in items.items()})


def _with_pixels(record: Record) -> Record:
    """Bare bytes are pixels where a shape beside them says so."""
    sides = [record[name] for name in ("height", "width", "channels") if name in record]
    shapes = [each for each in (*record.values(), sides) if _is_shape(each)]
    for name, value in record.items():
        if isinstance(value, bytes) and not (codec.is_picture(value) or codec.is_array(value)):
            for shape in (shape for shape in shapes if math.prod(shape) == len(value) > 16):
                record[name] = np.frombuffer(value, np.uint8).reshape(shape)
    return record


def _is_shape(value: Any) -> bool:
    sides = value if isinstance(value, list) else []
    return len(sides) in (2, 3) and all(isinstance(side, int) and side > 0 for side in sides)


def _kind(item: Any) -> str:
    item = item[0] if isinstance(item, list) and len(item) == 1 else item
    if isinstance(item, np.ndarray | np.number | int | float):
        return "number" if np.size(item) == 1 else "image" if np.ndim(item) > 1 else "other"
    if isinstance(item, bytes):
        holds, item = classified(item)
        if holds != TEXT:
            return "image"
    return "other" if not isinstance(item, str) else "file" if named_as_file(item) else "text"
