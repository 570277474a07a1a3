"""The fields of a source, from a look at some of its samples."""

import numpy as np

from fmtbench.core.errors import SourceError, UsageError, require_choice
from fmtbench.core.schema import MODES, Field, Fields, Resize
from fmtbench.images.geometry import fitted
from fmtbench.sources.base import Source

PEEKED = 1024


def fields_of(source: Source, mode: str, resize: Resize | None) -> Fields:
    """Fields as the source holds them. A shape here is a good guess: few samples were seen."""
    require_choice("mode", mode, MODES)
    if resize is not None:
        require_pictures(source, "resized")
    return {name: _field(source, name, kind, mode, resize) for name, kind in source.kinds.items()}


def require_pictures(source: Source, to_be: str) -> None:
    if set(source.kinds.values()) == {"array"}:
        raise UsageError(
            f"There are only arrays in {source.name}, and they cannot be {to_be}. Leave that "
            "option out, or give images: files, Pillow images, or uint8 with 1 or 3 channels."
        )


def _field(source: Source, name: str, kind: str, mode: str, resize: Resize | None) -> Field:
    fixed = resize is not None and resize.fit != "shorter"
    spread = np.unique(np.linspace(0, len(source) - 1, PEEKED).astype(np.int64))
    seen = [] if kind == "image" and fixed else source.peek(name, spread)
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
    dtype, channels = MODES[mode]
    return Field(name, kind, dtype, shape and (*shape, channels), encoding, mode, resize)
