"""Loose files as torchvision reads them, which is `Image.open(path).convert("RGB")`."""

import warnings
from dataclasses import replace

from fmtbench.core.columns import spread
from fmtbench.core.schema import PILLOW, Fields
from fmtbench.sources.samples.bands import probes_of
from fmtbench.sources.samples.base import image_name
from fmtbench.sources.samples.fields import PEEKED, field_of, fields_of, usual_mode
from fmtbench.sources.samples.table import Table


def as_torchvision_reads(table: Table) -> tuple[Table, Fields]:
    """With no masks or boxes, which would no longer lie on their images."""
    plain = table.without(*(n for n, k in table.kinds.items() if k in ("mask", "boxes", "labels")))
    kinds, name = plain.kinds, image_name(plain.kinds)
    plain.modes = dict.fromkeys(kinds, ("rgb", PILLOW))
    seen = plain.peek(name, spread(len(plain), PEEKED)) if kinds.get(name) == "image" else []
    if not seen:  # They are no pictures for Pillow.
        return table, fields_of(table, None, None)
    deep = any(dtype != "uint8" for _, dtype in seen)
    if deep or usual_mode([sample[name] for _, sample in probes_of(plain)]) != "rgb":
        warnings.warn(
            f"{table.name} has images of more than 8-bit RGB, and their values are clipped or cut "
            "to that, as torchvision's are. To keep them: fmtbench.Loader(fmtbench.open(path)).",
            stacklevel=4,
        )
    fields = {each: field_of(plain, each, kind, "rgb", None) for each, kind in kinds.items()}
    return plain, {each: replace(field, rule=PILLOW) for each, field in fields.items()}
