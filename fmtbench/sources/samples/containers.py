"""A sample's NIfTI or .npz file, which may hold several fields."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fmtbench.core.errors import SourceError, UsageError
from fmtbench.core.schema import Field
from fmtbench.images import arrays, codec


def members_of(data: Any) -> dict[str, arrays.Contents]:
    """Of a .npz file. Any other has none, and decoding reports one that is damaged."""
    with suppress(Exception):
        if isinstance(data, bytes) and data.startswith(arrays.NPZ):
            return arrays.npz_members(data)
    return {}


def makes_a_field(name: str, member: arrays.Contents) -> bool:
    try:
        Field(name, "array", member.dtype.str, None)
    except UsageError:
        return False
    return True


def check_arrays(sample: dict[str, Any], where: Callable[[str], str]) -> None:
    """Whether a NIfTI or .npz file has the arrays that the first had, and a mask that fits it."""
    data, mask = sample.get("image"), sample.get("mask")
    if not (isinstance(data, bytes) and arrays.is_container(data)):
        return
    if members := members_of(data):
        own = {name for name, member in members.items() if makes_a_field(name, member)}
        taken = {n for n, value in sample.items() if isinstance(value, bytes) and value == data}
        for name in sorted((own - sample.keys()) | (taken - own)):
            raise SourceError(
                f"{where('image')} {'has' if name in own else 'lacks'} the array "
                f"{name!r}, unlike the first file."
            )
    if isinstance(mask, bytes):
        ours, theirs = codec.layout_of(mask, "mask")[0], codec.layout_of(data, "image")[0]
        # Either may have channels, and a mask's TIFF has its pages last.
        shorter, longer = sorted(
            (Counter(n for n in s if n > 1) for s in (ours, theirs)), key=Counter.total
        )
        if not shorter <= longer:
            raise SourceError(f"{where('mask')} is {ours}, and its image is {theirs}.")
