"""The image files behind the samples of a Python dataset, where it still has them."""

import copy
import os
from typing import Any

from PIL import ImageFile

from fmtbench.core.samples import features_of
from fmtbench.images.codec import FILE_TYPES, is_picture
from fmtbench.storage.files import read_whole


def undecoded(dataset: Any) -> Any:
    """A Hugging Face dataset made to give its files, unless it changes their pixels."""
    images = {
        n: f for n, f in features_of(dataset, "Image").items() if not getattr(f, "mode", None)
    }
    # A transform expects pictures, and other formats decide what their arrays look like.
    if not (images and hasattr(dataset, "cast_column")) or getattr(dataset, "format", {}).get(
        "type"
    ):
        return dataset
    plain = dataset
    for name, feature in images.items():
        feature = copy.copy(feature)
        feature.decode = False
        plain = plain.cast_column(name, feature)
    # Only its own library can follow a path into an archive or onto a server.
    first = plain[0]
    return plain if all(file_of(first[name]) for name in images if name in first) else dataset


def file_of(value: Any) -> bytes | None:
    """The image file that this value is, or that it has opened and not yet read or changed."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        is_file = not value["bytes"] and os.path.isfile(value["path"] or "")
        return read_whole(value["path"]) if is_file else value["bytes"]
    if isinstance(value, bytes):
        return value if is_picture(value) else None
    if not (isinstance(value, ImageFile.ImageFile) and value.format in FILE_TYPES):
        return None
    # Pillow drops `tile` once it has pixels, which anything that changes them must have.
    if not (value.tile and value.fp) or value.decoderconfig or getattr(value, "n_frames", 1) > 1:
        return None
    value.fp.seek(0)
    return value.fp.read()
