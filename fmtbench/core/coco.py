"""What COCO's evaluation needs beside boxes and labels. Other sources of boxes lack it."""

from collections.abc import Iterable, Mapping
from typing import Any
from unicodedata import normalize

import numpy as np

from fmtbench.core.listed import unpack
from fmtbench.core.schema import Fields

# By the name of each class, the id that its annotation file gives it.
CategoryIds = dict[str, int | str]
_EXTRAS = frozenset({"image_id", "area", "iscrowd"})


def extras_among(kinds: Mapping[str, str]) -> frozenset[str]:
    """The fields that need not keep a dataset from being joined with another."""
    return _EXTRAS.intersection(kinds if kinds.get("area") == "areas" else ())


def extras_of(fields: Fields) -> frozenset[str]:
    return extras_among({name: field.kind for name, field in fields.items()})


def with_extras(sample: dict[str, Any], fields: Fields) -> dict[str, Any]:
    """For a sample from another kind of source, which joins a dataset from COCO."""
    if extras_of(fields) <= sample.keys():
        return sample
    boxes = np.asarray(unpack(sample["boxes"], fields["boxes"]))
    usual = {"area": (boxes[:, 2:] - boxes[:, :2]).prod(1), "iscrowd": np.zeros(len(boxes), int)}
    return usual | {"image_id": "" if fields["image_id"].listed else np.int64(-1)} | sample


def merged_ids(each: Iterable[CategoryIds]) -> CategoryIds:
    """Where they disagree, the first decides."""
    merged: CategoryIds = {}
    for ids in each:
        taken = {*merged.values()}
        merged = {normalize("NFC", n): id_ for n, id_ in ids.items() if id_ not in taken} | merged
    return merged
