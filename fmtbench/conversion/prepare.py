"""One sample, from the source to the values that every format stores."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fmtbench.conversion.settings import lossless_encoding
from fmtbench.core.coco import with_extras
from fmtbench.core.errors import Error, ReplacedError, SourceError, blame_machine
from fmtbench.core.schema import MODES, Field, Fields
from fmtbench.images import codec
from fmtbench.images.boxes import stored_values
from fmtbench.images.geometry import TooLargeError
from fmtbench.images.headers import colour_type
from fmtbench.sources.samples.base import Source

_JPEG_SIDE = 65_500


class BadSampleError(SourceError):
    """A sample that cannot be converted."""


class ShapeVariesError(Error):
    """A field that looked uniform is not. The arguments are its name, a split and a key."""


@dataclass
class Prepared:
    values: dict[str, Any] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The colour types of images that had to be brought to another.
    recoloured: list[str] = field(default_factory=list)
    digest: int = 0

    @property
    def nbytes(self) -> int:
        return sum(len(v) if isinstance(v, bytes) else v.nbytes for v in self.values.values())


def prepare(
    source: Source, index: int, found: Fields, stored: Fields, quality: int | None = None
) -> Prepared:
    """Decode each value once. Even bytes that are kept as they are must prove that they decode."""
    try:
        return _prepare(source, index, found, stored, quality)
    except (Error, MemoryError, RuntimeError) as error:
        blame_machine(error, f"convert {source.keys[index]!r} of {source.name}")
        raise


def _prepare(
    source: Source, index: int, found: Fields, stored: Fields, quality: int | None
) -> Prepared:
    prepared = Prepared()
    try:
        sample = source.sample(index)
    except Error as error:
        if isinstance(error, ReplacedError) or not source.blames_sample(error):
            raise
        raise BadSampleError(str(error)) from error
    prepared.digest = digest_of(sample)
    unturned, sample = sample, with_extras(source.aligned(index, sample), stored)
    for name in stored:
        value = sample[name]
        if stored[name].listed:
            prepared.values[name] = b""  # It keeps its place until the image has proved sound.
            continue
        try:
            array = _decoded(value, found[name])
        except codec.DecodeError as error:
            where = source.where(name, index)
            raise BadSampleError(f"Cannot decode {where}: {error}.") from error
        except TooLargeError as error:
            raise BadSampleError(f"Cannot resize {source.where(name, index)}: {error}.") from error
        target = stored[name]
        if target.dense and array.shape != target.shape:
            raise ShapeVariesError(name)
        prepared.shapes[name] = array.shape
        if target.dense:
            prepared.values[name] = array
        elif target.encoding == "original" and value is not unturned[name]:
            ids = codec.decode(value, replace(found[name], resize=None))
            prepared.values[name] = codec.encode(ids, lossless_encoding(target))
        elif target.encoding == "original":
            prepared.values[name] = codec.portable(value, found[name])
        else:
            if target.encoding == "jpeg" and max(array.shape) > _JPEG_SIDE:
                raise BadSampleError(
                    f"Cannot store {source.where(name, index)}: it would be {array.shape[0]}x"
                    f"{array.shape[1]}, and a side of a JPEG may have {_JPEG_SIDE:,} pixels."
                )
            prepared.values[name] = codec.encode(array, target.encoding, quality)
        if target.mode in MODES and isinstance(value, bytes):
            colours = colour_type(value)
            if colours != target.mode:
                prepared.recoloured.append(colours)
    prepared.values |= stored_values(sample, found)
    try:
        source.check_masks(index, sample)
    except SourceError as error:
        raise BadSampleError(str(error)) from error
    return prepared


def digest_of(sample: dict[str, Any]) -> int:
    """64 bits that tell a source's sample from any other, with no decoding."""
    digest = hashlib.sha256()
    for _, value in sorted(sample.items()):
        value = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        data = value if isinstance(value, bytes) else np.asarray(value).tobytes()
        digest.update(b"%d;" % len(data))
        digest.update(data)
    return int.from_bytes(digest.digest()[:8])


def _decoded(value: Any, field: Field) -> Any:
    if isinstance(value, bytes):
        return codec.decode(value, field)
    return codec.adopt(np.asarray(value), field, codec.own_framing(field))
