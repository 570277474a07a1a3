"""Pickled batches: CIFAR's dicts of columns, and lists of samples."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fmtbench.foreign.base import Kind, Rows, Wanted, by_name
from fmtbench.foreign.survey import Gatherer, Piece, Survey
from fmtbench.formats.streams import Record
from fmtbench.formats.unpickle import load_foreign

# The files in which CIFAR-10 and CIFAR-100 name their classes.
META_FILES = ("batches.meta", "meta")


def _records(batch: Any) -> list[Record]:
    if isinstance(batch, list) and len(batch) == 2 and all(map(_is_column, batch)):
        batch = dict(zip(("image", "label"), batch, strict=True))
    if isinstance(batch, np.ndarray):
        batch = {"image": batch}
    if isinstance(batch, list):
        return [*map(_record, batch)]
    if not isinstance(batch, dict):
        raise ValueError(f"it holds a {type(batch).__name__}, and no samples")
    columns = {name: v for name, v in batch.items() if isinstance(v, list) or np.ndim(v) > 0}
    lengths = [len(column) for column in columns.values()]
    # Beside the columns there may be a mean image, or the names of the classes.
    count = (
        len(columns["data"]) if "data" in columns else max(lengths, key=lengths.count, default=0)
    )
    columns = {name: column for name, column in columns.items() if len(column) == count}
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [*map(_with_planes, records)]


def _is_column(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim in (1, 4)


def _record(sample: Any) -> Record:
    if isinstance(sample, dict):
        return sample
    image, *rest = sample if isinstance(sample, list) and sample else [sample]
    names = [f"value{place}" for place in range(1, len(rest) + 1)]
    if rest:
        names[0] = (
            "values" if isinstance(rest[0], list | np.ndarray) and np.size(rest[0]) > 1 else "label"
        )
    return {"image": image} | dict(zip(names, rest, strict=True))


def _with_planes(record: Record) -> Record:
    """CIFAR's `data` is three planes in one row, which are square unless it says otherwise."""
    row = record.get("data")
    if isinstance(row, list) and all(isinstance(n, int) and 0 <= n < 256 for n in row):
        row = np.array(row, np.uint8)
    if isinstance(row, np.ndarray) and (row.ndim, row.dtype) == (1, np.uint8):
        size = record.pop("image_sizes", None) or [math.isqrt(len(row) // 3)] * 2
        if len(row) and 3 * math.prod(size) == len(row):
            record["data"] = row.reshape(3, *size)
    return record


class PickleKind(Kind):
    format = "pickle"

    def files(self, path: Path) -> list[Path]:
        return [path, *(meta for name in META_FILES if (meta := path.parent / name).is_file())]

    def scan(self, path: Path, numbers: Mapping[Path, int]) -> Survey:
        data = path.read_bytes()
        records, gatherers = _records(load_foreign(data)), defaultdict[str, Gatherer](Gatherer)
        for record in records:
            for name, value in record.items():
                gatherers[name].add(value, Piece("", data, numbers[path], 0), parses=False)
        classes = {}
        for meta in self.files(path)[1:]:
            for key, names in load_foreign(meta.read_bytes()).items():
                if key.endswith("label_names"):
                    texts = (n.decode() if isinstance(n, bytes) else str(n) for n in names)
                    classes[key.replace("label_names", "labels")] = [*texts]
        return Survey({n: each.column() for n, each in gatherers.items()}, len(records), classes)

    def open(self, path: Path, wanted: Wanted, library: bool) -> Rows:
        records = _records(load_foreign(path.read_bytes()))
        return lambda rows: by_name([records[row] for row in rows.tolist()], wanted)


KIND = PickleKind()
