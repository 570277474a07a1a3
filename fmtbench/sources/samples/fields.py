"""The fields of a source, from a look at some of its samples."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fmtbench.core.columns import spread
from fmtbench.core.errors import SourceError, UsageError, require_choice
from fmtbench.core.schema import (
    BANDS,
    EVERY_MODE,
    LISTED,
    LOSSLESS,
    MODES,
    Field,
    Fields,
    Resize,
    listed_field,
    name_of,
)
from fmtbench.images.boxes import MOST_SHARE
from fmtbench.images.codec import numbers_of
from fmtbench.images.geometry import fitted
from fmtbench.images.headers import mode_of
from fmtbench.sources.roles import names_coordinates, unmoved
from fmtbench.sources.samples.bands import probes_of, unusual_fields
from fmtbench.sources.samples.base import Source

PEEKED = 1024


def fields_of(source: Source, mode: str | None, resize: Resize | None) -> Fields:
    """Fields as the source holds them. A shape here is a good guess: few samples were seen."""
    if mode is not None:
        require_choice("mode", mode, EVERY_MODE)
    probes, kinds = probes_of(source), source.kinds
    own = {
        name: source.modes.get(name) or (usual_mode([s[name] for _, s in probes]), LOSSLESS)
        for name in kinds
        if kinds[name] == "image" and mode is None
    }
    modes = dict.fromkeys(kinds, mode or "rgb") | {name: own[name][0] for name in own}
    unusual = unusual_fields(source, probes, {n for n in kinds if modes[n] == BANDS}, resize)
    fields = {n: unusual.get(n) or field_of(source, n, kinds[n], modes[n], resize) for n in kinds}
    fields |= {name: replace(fields[name], rule=own[name][1]) for name in own}
    fields |= masks_on_image(fields)
    if resize is not None:
        require_pictures(source, fields, "resized")
        _refuse_coordinates(source, probes, resize)
    return fields


def usual_mode(pictures: Sequence[Any]) -> str:
    """The mode that keeps the depth of most. A stray that it does not suit is refused by name."""
    modes = Counter[str]()
    for picture in pictures:
        with suppress(Exception):  # Decoding reports it, with the cause.
            modes[mode_of(picture)] += 1
    return max(("rgb", "gray16", BANDS), key=lambda m: (modes[m], m != "rgb" and modes[m] > 0))


def masks_on_image(fields: Fields) -> Fields:
    """A mask's file may lie on its side, so its size is known only from its image."""
    image = fields.get(name_of("image", fields) or "")
    return {
        name: replace(mask, shape=image.shape and image.shape[:2] + mask.shape[2:])
        for name, mask in fields.items()
        if image and mask.kind == "mask" and mask.shape
    }


def _refuse_coordinates(source: Source, probes: list[tuple[int, Any]], resize: Resize) -> None:
    """Resizing would leave them behind. Shares of an image stay true unless it is cut or padded."""
    most = MOST_SHARE if resize.fit in ("stretch", "shorter") else -np.inf
    for name in (n for n, kind in source.kinds.items() if kind == "array" and names_coordinates(n)):
        own = (sample[name] for _, sample in probes)
        values = (numbers_of(value, name) if isinstance(value, bytes) else value for value in own)
        if name not in source.plain and any((np.asarray(value) > most).any() for value in values):
            raise unmoved(name, source.name)


def has_more_targets(source: Source, fields: Fields) -> bool:
    """Whether it has boxes or masks that a dataset with these fields took for plain columns."""
    targets = ((name, kind) for name, kind in source.kinds.items() if kind in ("boxes", "mask"))
    return any(name not in fields or fields[name].kind != kind for name, kind in targets)


def require_pictures(source: Source, fields: Fields, to_be: str) -> None:
    if not any(field.picture for field in fields.values()):
        raise UsageError(
            f"There are only arrays in {source.name}, and they cannot be {to_be}. Leave that "
            "option out, give images, or pass --mode bands to take H x W x C arrays as images."
        )


def field_of(source: Source, name: str, kind: str, mode: str, resize: Resize | None) -> Field:
    if kind in LISTED:
        return listed_field(name, kind)
    fixed = resize is not None and resize.fit != "shorter"
    seen = [] if kind == "image" and fixed else source.peek(name, spread(len(source), PEEKED))
    shapes = {shape if kind == "array" else shape[:2] for shape, _ in seen}
    if resize is not None and kind != "array":
        fits = {fitted(resize, *shape).size for shape in shapes}
        shapes = {(resize.height, resize.width)} if fixed else {*fits}
    # Empty arrays have no bytes to store densely.
    shape = shapes.pop() if len(shapes) == 1 and all(min(shapes)) else None
    encoding = "original" if source.in_files(name) else "raw"
    dtypes = sorted({dtype for _, dtype in seen})
    if kind == "array":
        if len(dtypes) != 1:
            found = f"mix {' and '.join(dtypes)}" if dtypes else "cannot be read as numbers"
            raise SourceError(
                f"The arrays of {name!r} in {source.name}, such as {source.where(name, 0)}, "
                f"{found}. Save them all with one numeric dtype."
            )
        return Field(name, kind, dtypes[0], shape, encoding)
    if kind == "mask":
        return Field(
            name, kind, np.result_type("uint8", *dtypes).name, shape, encoding, None, resize
        )
    mode = "rgb" if mode == BANDS else mode  # None of the samples that were seen can be read.
    dtype, channels = MODES[mode]
    return Field(name, kind, dtype, shape and (*shape, channels), encoding, mode, resize)
