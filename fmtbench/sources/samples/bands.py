"""The fields of a source whose files hold more than ordinary pictures: bands, pages or volumes."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fmtbench.core.columns import spread
from fmtbench.core.errors import Error, SourceError, UsageError
from fmtbench.core.schema import BANDS, Field, Fields, Resize
from fmtbench.images import arrays, codec
from fmtbench.images.geometry import fitted
from fmtbench.images.orientation import OrientationError
from fmtbench.sources.samples.base import Source
from fmtbench.sources.samples.containers import makes_a_field, members_of
from fmtbench.sources.samples.table import Table

# These files are read whole, so fewer are looked at than of pictures.
_PROBED = 9

Sample = dict[str, Any]


def probes_of(source: Source) -> list[tuple[int, Sample]]:
    """A few samples from all through the source, with their indices."""
    probes = []
    for index in spread(len(source), _PROBED).tolist():
        try:
            probes.append((index, source.sample(index)))
        except OrientationError:
            raise
        except Error:  # Reading it in earnest reports that.
            continue
    return probes


def _is_image(name: str, kind: str) -> bool:
    return kind == "image" or (kind == "array" and re.fullmatch(r"image\d*", name) is not None)


def unusual_fields(
    source: Source,
    probes: list[tuple[int, Sample]],
    bands: Collection[str],
    resize: Resize | None,
) -> Fields:
    """Those that are not pictures for Pillow or .npy files. Most sources have none.

    `bands` are the fields to read as bands, if they are images.
    """
    kinds, fields = source.kinds, Fields()
    asked = {*source.bands, *(name for name in bands if _is_image(name, kinds[name]))}
    samples, aligned = [sample for _, sample in probes], [source.aligned(*each) for each in probes]
    first = samples[0] if samples else {}
    names = [n for n in first if n in asked or _may_be_unusual(first[n], kinds[n])]
    for name in sorted(names, key=lambda name: kinds[name] == "mask"):
        kind, values = kinds[name], [sample[name] for sample in samples]
        # A stray among pictures does not change what they are. It is refused by name.
        if name not in asked and 2 * sum(_is_unusual(v, kind) for v in values) <= len(values):
            continue
        shapes, dtype = _layouts(source, name, [sample[name] for sample in aligned])
        if kind != "mask":
            kind = "image" if name in asked else kind
        elif isinstance(values[0], bytes) and values[0].startswith(arrays.TIFF):
            shapes = {shape[:2] if shape[2:] == (1,) else shape for shape in shapes}
        elif not (max(map(len, shapes)) <= 3 and _has_images(kinds, fields)):
            kind = "array"  # Like the volume that it belongs to.
        field = Field(name, "array", dtype, None, "original" if source.in_files(name) else "raw")
        if kind != "array":
            if name in asked and kinds[name] == "array":
                _require_channels_last(source, name, shapes)
            deep = kind == "image" or max(map(len, shapes)) == 3
            shapes = {
                _sized(shape, resize) + ((*shape, 1)[2:3] if deep else ()) for shape in shapes
            }
            field = replace(field, kind=kind, mode=BANDS if deep else None, resize=resize)
        shape = shapes.pop() if len(shapes) == 1 and all(min(shapes)) else None
        fields[name] = replace(field, shape=shape)
    return fields


def _has_images(kinds: dict[str, str], fields: Fields) -> bool:
    return "image" in (*kinds.values(), *(field.kind for field in fields.values()))


def _may_be_unusual(value: Any, kind: str) -> bool:
    is_tiff = isinstance(value, bytes) and value.startswith(arrays.TIFF)
    return is_tiff or _is_unusual(value, kind)


def _is_unusual(value: Any, kind: str) -> bool:
    if not isinstance(value, bytes) or kind not in ("image", "mask", "array"):
        return False
    if kind == "image" and value.startswith(arrays.TIFF):
        try:
            codec.decode(value, Field("image", kind, "uint8", None, "original", "rgb"))
        except codec.DecodeError:
            return True
    if kind == "mask" and codec.is_array(value):
        with suppress(Exception):
            return len(codec.layout_of(value, "mask")[0]) > 2
    return codec.is_beyond_pillow(value)


def _layouts(source: Source, name: str, values: list[Any]) -> tuple[set[tuple[int, ...]], str]:
    """Their shapes, and a dtype that holds the values of all."""
    found, reason = [], ""
    for value in values:
        try:
            is_file = isinstance(value, bytes)
            found.append(codec.layout_of(value, name) if is_file else (value.shape, value.dtype))
        except codec.DecodeError as error:
            reason = reason or str(error)
    if not found:
        raise SourceError(f"Cannot decode {source.where(name, 0)}: {reason}. Repair the files.")
    return {shape for shape, _ in found}, np.result_type(*(dtype for _, dtype in found)).name


def _require_channels_last(source: Source, name: str, shapes: set[tuple[int, ...]]) -> None:
    for shape in shapes:
        if len(shape) not in (2, 3) or (len(shape) == 3 and 4 * shape[0] <= min(shape[1:])):
            raise UsageError(
                f"--mode bands takes arrays of H x W or H x W x C, and the {name} of {source.name} "
                f"is {'x'.join(map(str, shape))}. Put the channels last, or leave out --mode."
            )


def _sized(shape: tuple[int, ...], resize: Resize | None) -> tuple[int, ...]:
    if resize is None:
        return shape[:2]
    view = fitted(resize, shape[0], shape[1])
    return view.canvas or view.size


def add_npz_members(table: Table) -> None:
    """The other arrays of each sample's .npz file become fields beside `image`."""
    if "image" not in table.paths or not table.paths["image"][0].lower().endswith(".npz"):
        return
    members = next(
        filter(None, (members_of(sample["image"]) for _, sample in probes_of(table))), {}
    )
    for name in [*members][1:]:
        if name in table.kinds or not makes_a_field(name, members[name]):
            table.left_out[f"array {name!r} of each .npz file"] += len(table)
        else:
            table.kinds = table.kinds | {name: "mask" if name == "mask" else "array"}
            table.paths = table.paths | {name: table.paths["image"]}
